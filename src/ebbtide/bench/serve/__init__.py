"""Benchmarks that put a load on a server."""
