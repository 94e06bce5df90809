"""Published models: one signature, served from a folder or a file."""

import re
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from outboard.errors import InvalidArgumentError, InvalidModelError, OutOfSpaceError
from outboard.tensorflow.v1.devices_pb2 import ConfigureDevicesRequest
from outboard.v1.publish_pb2 import ModelSettings
from outboard.wire.sizes import format_size
from outboard.wire.tensors import Array
from outboard_workers.core.common.inputs import listing
from outboard_workers.core.runtime.handles import LeaseObject
from outboard_workers.core.runtime.servable import Servable, State
from outboard_workers.tensorflow.base import devices, private_api
from outboard_workers.tensorflow.base.arrays import to_numpy, to_tensor
from outboard_workers.tensorflow.model.model import Model, Options
from outboard_workers.tensorflow.model.prepared_graph import EntryPoint

_WRITES_VARIABLE = re.compile(
    "Assign|(Resource)?(Apply|SparseApply|CountUpTo|StridedSliceAssign|Scatter(?!Nd$|NdNonAlias))"
)
_WRITES_OTHER_STATE = ("LookupTableInsert", "LookupTableRemove", "QueueEnqueue", "QueueDequeue")


class _Published:
    def __init__(self, model: Model, signature: str) -> None:
        if not signature and model.default_signature not in model.entry_points:
            raise InvalidModelError(
                f"the model has no signature {model.default_signature!r}; choose one of "
                f"{listing(model.entry_points)} with the setting 'signature'"
            )
        entry = model.entry_point(signature)
        self.inputs = entry.specs
        self.outputs = [port.spec for port in entry.outputs]
        if untyped := [spec.name for spec in (*self.inputs, *self.outputs) if not spec.dtype]:
            raise InvalidModelError(f"the type of {listing(untyped)} cannot be sent")
        self._model = model
        self._function = model.function(entry)
        self._session_runner = model.session_runner(entry)
        names = _state_variables(model, entry)
        # A value that has been read is shared with its variable until that is written.
        self._initial = self._read(names) if names else {}
        self.stateful = bool(names)

    def infer(self, inputs: Sequence[Array], state: State | None = None) -> Sequence[Array]:
        if self._session_runner:
            return self._session_runner(inputs)
        if self.stateful:
            self._model.variables.assign(state or self._initial)
        # Copied, or a variable could come to share the memory of a request.
        outputs = self._function([to_tensor(array.copy()) for array in inputs])
        if self.stateful and state is not None:
            state.update(self._read(list(self._initial)))
        return [to_numpy(output) for output in outputs]

    def _read(self, names: Sequence[str]) -> State:
        return dict(zip(names, self._model.variables.read(names), strict=True))


def _state_variables(model: Model, entry: EntryPoint) -> list[str]:
    """All that the signature uses, if it writes to any."""
    nodes = model.nodes_of(entry)
    if shared := sorted({node.op for node in nodes if node.op.startswith(_WRITES_OTHER_STATE)}):
        raise InvalidModelError(
            f"the signature changes a table or a queue ({listing(shared)}), which could not be "
            "kept apart for each caller; run it on a lease"
        )
    if not any(_WRITES_VARIABLE.match(node.op) for node in nodes):
        return []
    names = {node.name for node in nodes}
    return [name for name in model.variables.specs if name in names]


def open_model(path: Path, settings: ModelSettings) -> Servable:
    if settings.threads and not private_api.devices_are_in_use():
        devices.configure(ConfigureDevicesRequest(intra_op_threads=settings.threads))
    return _Published(Model(path, Options(settings.device), _check_disk), settings.signature)


def save_model(held: LeaseObject, folder: Path) -> str:
    if not isinstance(held, Model):
        raise InvalidArgumentError(f"only a model can be published, and this is {held.noun}")
    held.save(folder)
    return devices.gpu_name(held.device)


def _check_disk(size: int) -> None:
    """No lease's quota applies here."""
    if size > shutil.disk_usage(tempfile.gettempdir()).free:
        raise OutOfSpaceError(f"the worker's temporary folder has no room for {format_size(size)}")
