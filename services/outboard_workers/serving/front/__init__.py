"""The side of published models that runs in the front, and imports no framework."""
