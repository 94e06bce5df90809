"""The formats in which models pass between workers, mainly ONNX. It knows no framework."""

#: For the ``SPEC`` of a worker that uses this package.
REQUIRES = ("onnx", "onnxruntime")
#: Otherwise importing onnxruntime starts a thread that reports to its makers.
ENVIRONMENT = {"ORT_DISABLE_TELEMETRY": "1"}
