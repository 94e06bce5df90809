"""A model split into one file for each subset."""
