"""Runs a net with onnxruntime."""

from collections.abc import Mapping, Sequence

from outboard.errors import ExecutionError, InvalidArgumentError
from outboard.wire.tensors import Array
from outboard_workers.caffe.layers.base import Shape
from outboard_workers.caffe.model.net import Net
from outboard_workers.caffe.model.nodes import Version
from outboard_workers.caffe.onnx.dynamic_shapes import Freedom
from outboard_workers.caffe.onnx.exporter import Cut, convert
from outboard_workers.core.common.inputs import listing
from outboard_workers.core.runtime.operations import failing_as
from outboard_workers.interchange.reference import open_session

_MAX_SESSIONS = 3  # Each holds its own copy of the weights.
_MAX_REMEMBERED_SHAPES = 256


class _Session:
    def __init__(self, cut: Cut, threads: int) -> None:
        freedom = Freedom(cut.steps, cut.inputs, batch=True, image=True)
        model = convert(cut, freedom, cut.inputs)
        self.feeds = {v.blob: i.name for v, i in zip(cut.inputs, model.graph.input, strict=True)}
        self.blobs = [version.blob for version in cut.outputs]
        self.nbytes = sum(array.nbytes for step in cut.steps for array in step.arrays or ())
        self._dims = [freedom.dims(version) for version in _versions(cut)]
        self._fixed_size = _is_fixed_size(cut)
        content = model.SerializeToString()
        del model
        self.native = open_session(content, threads=threads)

    def serves(self, cut: Cut) -> bool:
        """Whether every size that the graph takes as fixed is the same in ``cut``."""
        return (
            self.blobs == [version.blob for version in cut.outputs]
            and list(self.feeds) == [version.blob for version in cut.inputs]
            and self._fixed_size == _is_fixed_size(cut)
            and all(
                len(dims) == len(shape := version.shape or ())
                and all(fixed in (None, size) for fixed, size in zip(dims, shape, strict=True))
                for dims, version in zip(self._dims, _versions(cut), strict=True)
            )
        )


class Runner:
    """Checks each new set of input shapes by Caffe's rules, and converts only when it must."""

    def __init__(self, net: Net, threads: int = 0) -> None:
        self._net, self._threads = net, threads
        self._sessions: list[_Session] = []
        self._chosen: dict[object, _Session] = {}

    def nbytes(self) -> int:
        return sum(session.nbytes for session in self._sessions)

    def run(self, inputs: Mapping[str, Array], outputs: Sequence[str] = ()) -> dict[str, Array]:
        session = self.prepare({name: array.shape for name, array in inputs.items()}, outputs)
        feeds = {name: inputs[blob] for blob, name in session.feeds.items()}
        with failing_as(ExecutionError, "the net failed"):
            return dict(zip(session.blobs, session.native.run(None, feeds), strict=True))

    def prepare(self, shapes: Mapping[str, Shape], outputs: Sequence[str] = ()) -> _Session:
        key = tuple(shapes.items()), tuple(outputs)
        if key not in self._chosen:
            session = self._choose(shapes, outputs)
            if len(self._chosen) >= _MAX_REMEMBERED_SHAPES:
                self._chosen.clear()
            self._chosen[key] = session
        return self._chosen[key]

    def _choose(self, shapes: Mapping[str, Shape], outputs: Sequence[str]) -> _Session:
        if empty := [name for name, shape in shapes.items() if 0 in shape]:
            raise InvalidArgumentError(f"input {empty[0]!r} has no elements")
        cut = Cut(self._net.resized(shapes), outputs)
        missing = [version.blob for version in cut.inputs if version.blob not in shapes]
        if missing and not any(step.in_doubt for step in cut.steps):
            raise InvalidArgumentError(
                f"no tensor is given for {listing(missing)}; the inputs are "
                f"{listing(cut.net.inputs)}"
            )
        cut.check()
        for session in self._sessions:
            if session.serves(cut):
                return session
        if len(self._sessions) == _MAX_SESSIONS:
            del self._sessions[0]
            self._chosen.clear()
        self._sessions.append(_Session(cut, self._threads))
        return self._sessions[-1]


def _versions(cut: Cut) -> list[Version]:
    return [*cut.inputs, *(v for step in cut.steps for v in step.writes if not v.is_input)]


def _is_fixed_size(cut: Cut) -> bool:
    return any(step.shapes.fixed_size for step in cut.steps if step.shapes)
