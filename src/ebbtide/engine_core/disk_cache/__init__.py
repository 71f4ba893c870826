"""Puts a model's prefix cache on disk, under a key that says what its KV was computed by."""
