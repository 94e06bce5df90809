"""ONNX, the format in which models pass between workers. It knows none of their frameworks."""

#: For the ``SPEC`` of a worker that uses this package.
REQUIRES = ("onnx", "onnxruntime")
#: Otherwise importing onnxruntime starts a thread that reports to its makers.
ENVIRONMENT = {"ORT_DISABLE_TELEMETRY": "1"}
