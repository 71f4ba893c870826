"""Batch jobs: a file of requests in OpenAI's batch format, answered in order and resumable."""
