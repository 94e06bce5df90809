"""The PyTorch worker."""

from outboard.pytorch.v1 import autograd_pb2, modes_pb2, pytorch_pb2, training_pb2
from outboard.wire.model_suffixes import MODEL_SUFFIXES, WEIGHT_SUFFIXES
from outboard_workers import interchange
from outboard_workers.core.spec import WorkerSpec

SPEC = WorkerSpec(
    "pytorch",
    tuple(each.DESCRIPTOR for each in (pytorch_pb2, autograd_pb2, training_pb2, modes_pb2)),
    # The rest of its extra is imported by the calls that need it, so a bare GPU machine will do.
    requires=("torch", "safetensors", "huggingface_hub", "pynvml"),
    model_suffixes=MODEL_SUFFIXES["pytorch"],
    weight_suffixes=WEIGHT_SUFFIXES["pytorch"],
    loads_pretrained=pytorch_pb2.LoadModelRequest,
    trains=True,
    environment={
        **interchange.ENVIRONMENT,
        # By default, idle OpenMP threads spin for milliseconds, on cores that the front needs.
        "GOMP_SPINCOUNT": "10000",
        # Or some products go to Triton, which needs a C compiler as it runs.
        "TORCH_DISABLE_NATIVE_JIT": "1",
    },
)
