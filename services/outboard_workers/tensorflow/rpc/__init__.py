"""The operations of outboard.tensorflow.v1."""
