"""A loaded model: running it, its variables and its placement."""
