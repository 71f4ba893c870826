"""Shows the settings in effect, and how they differ from saved ones."""
