"""Where vLLM 0.33 keeps the same programs."""
