"""Reads settings from flags, keywords and config files, and checks them."""
