"""Decides what each step computes, and what its result means for each request."""
