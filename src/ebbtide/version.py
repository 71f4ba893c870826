"""The release of Ebbtide."""

__version__ = "0.1.0"
