"""The HTTP server: its connections, routes and protocols. The engine runs in a child process."""
