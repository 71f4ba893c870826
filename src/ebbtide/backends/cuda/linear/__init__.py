"""Matrices on a GPU: their formats, how they get there, and their products, with any adapters."""
