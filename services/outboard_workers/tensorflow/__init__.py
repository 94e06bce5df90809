"""The TensorFlow worker."""

from outboard.tensorflow.v1 import devices_pb2, streams_pb2, tensorflow_pb2
from outboard.wire.model_suffixes import MODEL_SUFFIXES, WEIGHT_SUFFIXES
from outboard_workers import interchange
from outboard_workers.core.spec import WorkerSpec

SPEC = WorkerSpec(
    "tensorflow",
    (tensorflow_pb2.DESCRIPTOR, devices_pb2.DESCRIPTOR, streams_pb2.DESCRIPTOR),
    requires=("tensorflow", "ai_edge_litert", "pynvml", *interchange.REQUIRES),
    model_suffixes=MODEL_SUFFIXES["tensorflow"],
    weight_suffixes=WEIGHT_SUFFIXES["tensorflow"],
    environment={
        **interchange.ENVIRONMENT,
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",  # CUDA then numbers the cards as NVML does.
        "KERAS_BACKEND": "tensorflow",
        "TF_CPP_MIN_LOG_LEVEL": "2",
        "TF_CPU_ALLOCATOR_USE_BFC": "true",  # The default allocator has no figures and no limit.
        "TF_FORCE_GPU_ALLOW_GROWTH": "true",
    },
)
