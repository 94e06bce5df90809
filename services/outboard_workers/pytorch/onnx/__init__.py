"""ONNX graphs as trainable models, and any model as an ONNX file."""
