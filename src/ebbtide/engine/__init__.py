"""The engines that programs drive themselves, under vLLM's module names."""
