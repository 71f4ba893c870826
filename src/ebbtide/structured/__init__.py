"""Structured output: what llguidance needs done to a schema, and what it cannot check itself."""
