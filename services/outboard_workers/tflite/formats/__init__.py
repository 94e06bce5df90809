"""Reads a .tflite file without the runtime."""
