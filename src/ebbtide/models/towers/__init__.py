"""Vision towers, one file a family, and how their results enter a decoder."""
