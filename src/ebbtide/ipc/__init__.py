"""What Ebbtide's processes share: starting a child, talking to it, and socket files."""
