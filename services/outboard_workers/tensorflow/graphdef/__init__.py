"""Checks and rewrites of a GraphDef, before any of it runs."""
