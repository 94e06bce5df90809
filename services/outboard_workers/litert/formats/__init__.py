"""Reads and edits a .tflite file without the runtime."""
