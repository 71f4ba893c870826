"""Replicas on Ray Serve, and the front before them."""
