"""The server, under vLLM 0.33's path."""
