"""The operations of outboard.pytorch.v1, one module for each service."""
