"""What can be derived from a net: folded, deploy, diff, drawing and solver."""
