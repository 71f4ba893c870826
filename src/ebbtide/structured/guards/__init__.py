"""Enforces, as tokens are drawn, what a grammar cannot say of a schema."""
