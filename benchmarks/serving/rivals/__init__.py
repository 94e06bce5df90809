"""Other model servers, each run by the Python of its own environment."""
