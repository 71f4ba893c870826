"""LoRA adapters in PEFT's format: finding and reading them, and matching them to a model."""
