"""PyTorch, TensorFlow, TFLite and Caffe, outside your process.

This package imports none of them. It calls workers that do::

    with outboard.local("tflite") as ob:
        outputs = ob.tflite.load("model.tflite").run(x)
"""

from outboard import aio, caffe, errors, pytorch, tensorflow, tflite
from outboard._client.arrays import Spec
from outboard._client.batch import Batch, Step
from outboard._client.client import Client, connect, local
from outboard._client.launch.containers import Docker
from outboard._client.operation import Async, Blocking
from outboard._client.published import Classification, Published
from outboard._client.resource import Resource, Scope
from outboard._client.tensor import Comparison, Tensor
from outboard._client.transport.connection import Tls
from outboard._client.transport.deadlines import deadline
from outboard._client.transport.lease import Options
from outboard._client.transport.progress import transfer_progress
from outboard._client.verification import ConversionWarning, StackedSamples, Verification
from outboard._client.worker import Worker
from outboard._version import __version__
from outboard.errors import OutboardError

__all__ = [
    "Async",
    "Batch",
    "Blocking",
    "Classification",
    "Client",
    "Comparison",
    "ConversionWarning",
    "Docker",
    "Options",
    "OutboardError",
    "Published",
    "Resource",
    "Scope",
    "Spec",
    "StackedSamples",
    "Step",
    "Tensor",
    "Tls",
    "Verification",
    "Worker",
    "__version__",
    "aio",
    "caffe",
    "connect",
    "deadline",
    "errors",
    "local",
    "pytorch",
    "tensorflow",
    "tflite",
    "transfer_progress",
]
