"""Benchmarks that run in their own process."""
