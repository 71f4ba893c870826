"""Encoders on a GPU: embedders, rerankers and vision towers. They run without graphs."""
