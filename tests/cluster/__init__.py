"""A package, so that its cluster, which is never quite idle, ends with its last test."""
