"""A SavedModel on one device."""

import shutil
import tempfile
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from outboard.errors import ExecutionError, InvalidModelError, UnsupportedError
from outboard.tensorflow.v1.tensorflow_pb2 import Signature
from outboard.v1.tensor_pb2 import TensorSpec
from outboard.wire.tensors import Array, dtype_named
from outboard_workers.core.runtime.handles import Held
from outboard_workers.core.runtime.inputs import choose
from outboard_workers.core.runtime.operations import failing_as
from outboard_workers.tensorflow.archive import unpack

_DEFAULT_SIGNATURE = "serving_default"


class Model(Held):
    noun = "a model"

    def __init__(self, archive: Path, device: str, make_room: Callable[[int], None]) -> None:
        self.device = device
        # The folder lasts as long as the model, whose ops may read its assets at any time.
        folder = Path(tempfile.mkdtemp(prefix="saved-model-"))
        self._delete = weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        root = unpack(archive, folder, make_room)
        self._size = sum(path.stat().st_size for path in root.rglob("*") if path.is_file())
        with failing_as(InvalidModelError, "TensorFlow cannot load this model"), tf.device(device):
            self._loaded = tf.saved_model.load(str(root))
        self.signatures = {
            name: Signature(
                name=name,
                inputs=_specs(function.structured_input_signature[1]),
                outputs=_specs(function.structured_outputs),
            )
            for name, function in sorted(self._loaded.signatures.items())
        }
        if not self.signatures:
            raise InvalidModelError(
                "the SavedModel has no signatures; pass signatures= to tf.saved_model.save"
            )
        only = len(self.signatures) == 1
        self.default_signature = next(iter(self.signatures)) if only else _DEFAULT_SIGNATURE

    def nbytes(self) -> int:
        return self._size

    def close(self) -> None:
        self._delete()

    def signature(self, name: str) -> Signature:
        return choose(self.signatures, name or self.default_signature, "signature")

    def run(self, signature: Signature, inputs: Sequence[Array]) -> list[tuple[str, Array]]:
        function = self._loaded.signatures[signature.name]
        with failing_as(ExecutionError, "the model failed"), tf.device(self.device):
            # Copied, or a variable could come to share memory with a resident tensor.
            arguments = {
                spec.name: tf.constant(array.copy(), tf.as_dtype(array.dtype))
                for spec, array in zip(signature.inputs, inputs, strict=True)
            }
            results = function(**arguments)
            return [(spec.name, _to_numpy(results[spec.name])) for spec in signature.outputs]


def _to_numpy(tensor: Any) -> Array:
    if isinstance(tensor, tf.SparseTensor):
        tensor = tf.sparse.to_dense(tf.sparse.reorder(tensor))
    return np.asarray(tensor.numpy(), object if tensor.dtype == tf.string else None)


def _specs(tensors: Mapping[str, Any]) -> list[TensorSpec]:
    specs = []
    for name, tensor in sorted(tensors.items()):
        spec = TensorSpec(name=name, unknown_rank=tensor.shape.rank is None)
        if not spec.unknown_rank:
            spec.shape.extend(-1 if size is None else size for size in tensor.shape.as_list())
        with suppress(UnsupportedError):  # Other signatures may still be usable.
            spec.dtype = dtype_named(tensor.dtype.name)
        specs.append(spec)
    return specs
