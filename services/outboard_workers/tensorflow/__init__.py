"""The TensorFlow worker."""

from outboard.tensorflow.v1 import tensorflow_pb2
from outboard_workers.core.spec import WorkerSpec

SPEC = WorkerSpec(
    "tensorflow",
    (tensorflow_pb2.DESCRIPTOR,),
    requires=("tensorflow",),
    environment={"TF_CPP_MIN_LOG_LEVEL": "2", "TF_FORCE_GPU_ALLOW_GROWTH": "true"},
)
