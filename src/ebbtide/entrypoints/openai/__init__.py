"""The modules that vLLM 0.6 and later start with `python -m`."""
