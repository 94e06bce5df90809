"""The client of the TensorFlow worker."""

from dataclasses import dataclass
from typing import Any

from outboard._client.arrays import Spec, specs
from outboard._client.files import FileSource
from outboard._client.operands import Operands
from outboard._client.operation import Driver, M, Steps, operation
from outboard._client.tensor import Tensor, checked_arguments
from outboard._client.worker import Runnable, Worker
from outboard.tensorflow.v1 import tensorflow_pb2 as pb
from outboard.tensorflow.v1.tensorflow_pb2 import Device
from outboard.wire.tensors import Array

__all__ = ["Device", "Model", "Signature", "TensorFlow"]


@dataclass(frozen=True)
class Signature:
    inputs: tuple[Spec, ...]
    outputs: tuple[Spec, ...]


class Model(Runnable[M]):
    def __init__(self, driver: Driver, loaded: pb.LoadModelResponse) -> None:
        super().__init__(driver, loaded.model)
        self.device = loaded.device
        self.default_signature = loaded.default_signature
        self.signatures = {
            each.name: Signature(specs(each.inputs), specs(each.outputs))
            for each in loaded.signatures
        }

    @operation
    def run(self, inputs: Any, *, signature: str = "") -> Steps[dict[str, Array]]:
        """Run on an array, or a dict of arrays by input name. Returns the outputs by name.

        The default signature is "serving_default", or else the model's only one.
        """
        return self._run(pb.RunModelRequest, inputs, signature=signature)

    @operation
    def run_resident(self, inputs: Any, *, signature: str = "") -> Steps[dict[str, Tensor[M]]]:
        """Like ``run``, but the outputs stay in the worker."""
        return self._run_resident(pb.RunModelRequest, inputs, signature=signature)


class TensorFlow(Worker[M]):
    @operation
    def devices(self) -> Steps[list[Device]]:
        reply: pb.ListDevicesResponse = yield pb.ListDevicesRequest()
        return list(reply.devices)

    @operation
    def load(self, saved_model: FileSource, *, device: str | Device = "") -> Steps[Model[M]]:
        """Load a SavedModel's folder, or a zip archive of it, onto a device such as "GPU:0"."""
        with Operands(self._driver) as operands, checked_arguments():
            reply: pb.LoadModelResponse = yield pb.LoadModelRequest(
                archive=operands.file(saved_model),
                device=device.name if isinstance(device, Device) else device,
            )
        return Model(self._driver, reply)
