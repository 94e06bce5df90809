"""A net as an ONNX graph, which is also how it runs."""
