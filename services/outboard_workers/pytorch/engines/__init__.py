"""What runs a published model: PyTorch itself, or onnxruntime."""

EAGER, ONNXRUNTIME, AUTO = "eager", "onnxruntime", "auto"
