"""Saves benchmarks' results, compares them and plots them."""
