"""What the engine's process and the ranks share: starting a child, and talking to it."""
