"""What a model's owner is told: what to do about the nodes on the CPU, and a page that shows it."""
