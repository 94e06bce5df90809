"""A module for each kind of file that a data set comes from."""
