"""The Outboard workers: one core, and a folder for each runtime."""
