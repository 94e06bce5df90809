"""The operations of outboard.tflite.v1, one module for each service."""
