"""The TFLite worker."""

from outboard.tflite.v1 import tflite_pb2
from outboard_workers.core.spec import WorkerSpec

SPEC = WorkerSpec("tflite", (tflite_pb2.DESCRIPTOR,), requires=("ai_edge_litert",))
