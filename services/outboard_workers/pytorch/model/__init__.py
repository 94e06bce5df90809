"""A loaded model, and how one is read from a file."""
