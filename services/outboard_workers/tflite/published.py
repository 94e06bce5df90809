"""TFLite models, published. See ``core.runtime.servable``."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from outboard.errors import InvalidArgumentError
from outboard.tflite.v1.tflite_pb2 import InterpreterOptions
from outboard.wire.tensors import Array
from outboard_workers.core.runtime.handles import LeaseObject
from outboard_workers.core.runtime.servable import Servable, only_file
from outboard_workers.tflite import SPEC
from outboard_workers.tflite.model.model import Model


class Published:
    """The main subgraph, with the names that a lease's ``run`` uses."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self.inputs = [info.spec for info in model.interface("").inputs]
        self.outputs = [info.spec for info in model.interface("").outputs]

    def infer(self, inputs: Sequence[Array]) -> Sequence[Array]:
        return self._model.run(inputs)


def open_model(folder: Path, device: str, threads: int) -> Servable:
    if device.lower() not in ("", "cpu"):
        raise InvalidArgumentError(f"TFLite models are served on the CPU, not on {device!r}")
    return Published(
        Model(only_file(folder, SPEC.model_suffixes), InterpreterOptions(threads=threads))
    )


def save_model(held: LeaseObject, folder: Path) -> None:
    if not isinstance(held, Model):
        raise InvalidArgumentError("only a whole TFLite model can be published")
    shutil.copyfile(held.path, folder / "model.tflite")
