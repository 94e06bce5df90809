"""Streams, events, and the work that is queued on them."""
