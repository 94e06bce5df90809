"""The client of the TensorFlow worker."""

from outboard._client.quantization import Conversion
from outboard.tensorflow._model import (
    QUANTIZATIONS,
    Model,
    PlacedOp,
    Placement,
    Signature,
)
from outboard.tensorflow._streams import DeviceContext, Event, Stream, Watch
from outboard.tensorflow._tensors import DeviceTensor, Pending
from outboard.tensorflow._worker import TensorFlow
from outboard.tensorflow.v1.streams_pb2 import EventStatus
from outboard.v1.device_pb2 import Device

__all__ = [
    "QUANTIZATIONS",
    "Conversion",
    "Device",
    "DeviceContext",
    "DeviceTensor",
    "Event",
    "EventStatus",
    "Model",
    "Pending",
    "PlacedOp",
    "Placement",
    "Signature",
    "Stream",
    "TensorFlow",
    "Watch",
]
