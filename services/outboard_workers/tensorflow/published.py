"""Published models: one signature, served from a folder or a file."""

import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from outboard.errors import InvalidArgumentError, InvalidModelError, OutOfSpaceError
from outboard.tensorflow.v1.devices_pb2 import ConfigureDevicesRequest
from outboard.wire.sizes import format_size
from outboard.wire.tensors import Array
from outboard_workers.core.common.inputs import listing
from outboard_workers.core.runtime.handles import LeaseObject
from outboard_workers.core.runtime.servable import Servable
from outboard_workers.tensorflow.base import devices, private_api
from outboard_workers.tensorflow.base.arrays import to_numpy, to_tensor
from outboard_workers.tensorflow.model.model import Model, Options


class _Published:
    def __init__(self, model: Model) -> None:
        if model.default_signature not in model.entry_points:
            raise InvalidModelError(
                f"a published model needs a signature {model.default_signature!r}, or only one; "
                f"this has {listing(model.entry_points)}"
            )
        entry = model.entry_point("")
        self.inputs = entry.specs
        self.outputs = [port.spec for port in entry.outputs]
        if untyped := [spec.name for spec in (*self.inputs, *self.outputs) if not spec.dtype]:
            raise InvalidModelError(f"the type of {listing(untyped)} cannot be sent")
        self._model = model
        self._function = model.function(entry)
        self._session_runner = model.session_runner(entry)

    def infer(self, inputs: Sequence[Array]) -> Sequence[Array]:
        if self._session_runner:
            return self._session_runner(inputs)
        # Copied, or a variable could come to share the memory of a request.
        outputs = self._function([to_tensor(array.copy()) for array in inputs])
        return [to_numpy(output) for output in outputs]


def open_model(path: Path, device: str, threads: int) -> Servable:
    if threads and not private_api.devices_are_in_use():
        devices.configure(ConfigureDevicesRequest(intra_op_threads=threads))
    return _Published(Model(path, Options(device), _check_disk))


def save_model(held: LeaseObject, folder: Path) -> None:
    if not isinstance(held, Model):
        raise InvalidArgumentError(f"only a model can be published, and this is {held.noun}")
    held.save(folder)


def _check_disk(size: int) -> None:
    """No lease's quota applies here."""
    if size > shutil.disk_usage(tempfile.gettempdir()).free:
        raise OutOfSpaceError(f"the worker's temporary folder has no room for {format_size(size)}")
