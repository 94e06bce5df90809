"""The Caffe worker."""

from outboard.caffe.v1 import caffe_pb2, messages_pb2
from outboard_workers.core.spec import WorkerSpec

SPEC = WorkerSpec(
    "caffe",
    (caffe_pb2.DESCRIPTOR, messages_pb2.DESCRIPTOR),
    requires=("onnx", "onnxruntime"),
    model_suffixes=(".prototxt", ".caffemodel"),
    # Otherwise importing onnxruntime starts a thread that reports to its makers.
    environment={"ORT_DISABLE_TELEMETRY": "1"},
)
