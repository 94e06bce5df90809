"""The TFLite worker."""

from outboard.tflite.v1 import optimize_pb2, partition_pb2, quantize_pb2, tflite_pb2
from outboard.wire.model_suffixes import MODEL_SUFFIXES
from outboard_workers.core.spec import WorkerSpec

SPEC = WorkerSpec(
    "tflite",
    tuple(each.DESCRIPTOR for each in (tflite_pb2, partition_pb2, optimize_pb2, quantize_pb2)),
    requires=("ai_edge_litert or tflite_runtime",),
    model_suffixes=MODEL_SUFFIXES["tflite"],
)
