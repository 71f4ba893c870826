"""Formats in which a reply is several messages, each with a header that says what it is for."""
