"""Models that embed or classify: encoders, and decoders that are run as encoders."""
