"""ONNX graphs as trainable models, and any model as an ONNX file.

It is imported on first use, so that a lease which has no need of onnxruntime does not hold it.
"""
