"""The Caffe worker."""

from outboard.caffe.v1 import caffe_pb2, messages_pb2
from outboard.wire.model_suffixes import MODEL_SUFFIXES
from outboard_workers import interchange
from outboard_workers.core.spec import WorkerSpec

SPEC = WorkerSpec(
    "caffe",
    (caffe_pb2.DESCRIPTOR, messages_pb2.DESCRIPTOR),
    requires=("safetensors", *interchange.REQUIRES),
    model_suffixes=MODEL_SUFFIXES["caffe"],
    environment=interchange.ENVIRONMENT,
)
