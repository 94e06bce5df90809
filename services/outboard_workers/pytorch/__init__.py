"""The PyTorch worker."""

from outboard.pytorch.v1 import pytorch_pb2
from outboard_workers.core.spec import WorkerSpec

SPEC = WorkerSpec("pytorch", pytorch_pb2.DESCRIPTOR, requires=("torch",))
