"""Benchmarks' prompts: data sets, traces and random text."""
