"""The Python API: `LLM` and `AsyncLLMEngine`."""
