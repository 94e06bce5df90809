"""The side of published models that runs in their own processes."""
