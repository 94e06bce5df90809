"""TFLite models, published. See ``core.runtime.servable``."""

import shutil
from collections.abc import Sequence
from copy import copy
from pathlib import Path

from outboard.errors import InvalidArgumentError
from outboard.tflite.v1.tflite_pb2 import InterpreterOptions
from outboard.v1.publish_pb2 import ModelSettings
from outboard.wire.tensors import Array
from outboard_workers.core.runtime.handles import LeaseObject
from outboard_workers.core.runtime.servable import Servable, State, only_file
from outboard_workers.litert.formats.model_file import Flatbuffer
from outboard_workers.tflite import SPEC
from outboard_workers.tflite.model.model import Model


class Published:
    """A signature or the main subgraph, with the names that a lease's ``run`` uses."""

    def __init__(self, model: Model, signature: str) -> None:
        self._model = model
        self._signature = signature
        self.inputs = [info.spec for info in model.interface(signature).inputs]
        self.outputs = [info.spec for info in model.interface(signature).outputs]
        self.stateful = _has_state(model.file, signature)

    def infer(self, inputs: Sequence[Array], state: State | None = None) -> Sequence[Array]:
        if not self.stateful:
            return self._model.run(inputs, self._signature)
        state = {} if state is None else state
        if not state:  # The runtime cannot save its resources, so each state is an interpreter.
            state["model"] = copy(self._model)
            state["model"].reset()
        model: Model = state["model"]
        return model.run(inputs, self._signature)


def _has_state(file: Flatbuffer, signature: str) -> bool:
    entries = {each.name: each.subgraph.index for each in file.signatures}
    others = {0, *entries.values()} - {entries.get(signature, 0)}
    return any(
        "ASSIGN_VARIABLE" in each.ops or any(tensor.variable for tensor in each.tensors)
        for each in file.subgraphs
        # One with no inputs or outputs gives variables their first values.
        if each.index not in others and (each.inputs or each.outputs)
    )


def open_model(folder: Path, settings: ModelSettings) -> Servable:
    if (device := settings.device).lower() not in ("", "cpu"):
        raise InvalidArgumentError(f"TFLite models are served on the CPU, not on {device!r}")
    options = InterpreterOptions(threads=settings.threads)
    return Published(Model(only_file(folder, SPEC.model_suffixes), options), settings.signature)


def save_model(held: LeaseObject, folder: Path) -> None:
    if not isinstance(held, Model):
        raise InvalidArgumentError("only a whole TFLite model can be published")
    shutil.copyfile(held.path, folder / "model.tflite")
