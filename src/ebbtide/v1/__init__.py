"""The paths under which vLLM's newer scripts import its engines."""
