"""Batch jobs on Ray Data."""
