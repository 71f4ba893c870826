"""Readers of the values in a call, which hand them on as JSON while they are being written."""
