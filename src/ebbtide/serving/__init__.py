"""Takes requests to the engine and its outputs back, within the memory limit, in no protocol."""
