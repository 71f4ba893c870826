"""Ray: the connection to it, replicas on Ray Serve and batch jobs on Ray Data."""
