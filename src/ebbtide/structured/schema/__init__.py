"""Rewrites JSON schemas for llguidance."""
