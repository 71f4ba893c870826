"""vLLM's `v1.engine`: other names for the classes in `ebbtide.engine`."""
