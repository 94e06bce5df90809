"""Data sets in the store, and the service that clients reach them through."""
