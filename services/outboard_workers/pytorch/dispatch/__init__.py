"""Dispatch modes, and operators called by name."""
