"""Embedding, classifying and scoring, whatever the protocol: inputs, and their results."""
