"""The engine of a model that embeds or classifies."""
