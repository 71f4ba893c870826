"""Reads replies as a checkpoint's `response_template` says, which is a format of transformers."""
