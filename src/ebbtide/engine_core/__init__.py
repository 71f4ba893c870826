"""The step loop of one model, and the host that runs many under one budget."""
