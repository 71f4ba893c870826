"""The model hub, and its cache on disk."""
