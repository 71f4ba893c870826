"""Keeps what open requests hold within the memory limit."""
