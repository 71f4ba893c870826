"""Tool calls: what a request offers, and the formats in which models write calls."""
