"""Checks, renders and tokenises what a caller sends."""
