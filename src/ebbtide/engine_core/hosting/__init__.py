"""Many models under one memory budget: whose turn it is, what is loaded, and what goes back."""
