"""What only the operating system knows or does: limits, cores, child processes and sockets."""
