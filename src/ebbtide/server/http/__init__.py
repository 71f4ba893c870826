"""HTTP itself: sockets, connections, and one request with its reply."""
