"""Optimizers, losses, steps, runs and checkpoints."""
