"""Fuzzers for the parsers that Ebbtide has of its own. `python -m fuzz --help` runs them."""
