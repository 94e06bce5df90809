"""Rewrites a model until its target takes all that it can."""
