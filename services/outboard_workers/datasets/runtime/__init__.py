"""Turns files into data sets, and reads their rows."""
