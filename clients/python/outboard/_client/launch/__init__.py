"""Starts workers, and finds those that are running."""
