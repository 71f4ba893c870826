"""OpenAI's protocol, with vLLM's additions."""
