"""The whole command line, under vLLM's path."""
