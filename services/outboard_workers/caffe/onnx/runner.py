"""Runs a net with onnxruntime."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from outboard.errors import ExecutionError, InvalidArgumentError
from outboard.wire.tensors import Array
from outboard_workers.caffe.layers.base import Shape
from outboard_workers.caffe.messages.problems import Severity
from outboard_workers.caffe.model.net import Net
from outboard_workers.caffe.model.nodes import Layer, Version
from outboard_workers.caffe.onnx.dynamic_shapes import DynamicAxes
from outboard_workers.caffe.onnx.exporter import Cut, convert
from outboard_workers.core.common.inputs import listing
from outboard_workers.core.runtime.operations import failing_as
from outboard_workers.interchange.session import open_session

_MAX_SESSIONS = 3  # Each holds its own copy of the weights.
_MAX_REMEMBERED_SHAPES = 256


class _Session:
    def __init__(self, cut: Cut, threads: int) -> None:
        axes = DynamicAxes(cut.steps, cut.inputs, batch=True, image=True)
        model = convert(cut, axes, cut.inputs, expose_state=True)
        #: The graph's inputs: the net's, and then its states.
        self.feeds = [value.name for value in model.graph.input]
        self.inputs = [version.blob for version in cut.inputs]
        self._states = _state_keys(cut)
        self.blobs = [version.blob for version in cut.outputs]
        self.nbytes = sum(array.nbytes for step in cut.steps for array in step.arrays or ())
        self._dims = [axes.dims(version) for version in _versions(cut)]
        self._fixed_size = _is_fixed_size(cut)
        content = model.SerializeToString()
        del model
        self.native = open_session(content, threads=threads)

    def serves(self, cut: Cut) -> bool:
        """Whether every size that the graph takes as fixed is the same in ``cut``."""
        return (
            self.blobs == [version.blob for version in cut.outputs]
            and self.inputs == [version.blob for version in cut.inputs]
            and self._states == _state_keys(cut)
            and self._fixed_size == _is_fixed_size(cut)
            and all(
                len(dims) == len(shape := version.shape or ())
                and all(fixed in (None, size) for fixed, size in zip(dims, shape, strict=True))
                for dims, version in zip(self._dims, _versions(cut), strict=True)
            )
        )


class _Pass(NamedTuple):
    session: _Session
    #: The streams and the width of each state, by its key.
    states: Mapping[str, Shape]


class Runner:
    """Checks each new set of input shapes by Caffe's rules, and converts only when it must."""

    def __init__(self, net: Net, threads: int = 0) -> None:
        self._net, self._threads = net, threads
        self._sessions: list[_Session] = []
        self._chosen: dict[object, _Pass] = {}
        #: What recurrent layers keep between passes. It is replaced, never changed. Empty: zeros.
        self.state: Mapping[str, Array] = {}

    def nbytes(self) -> int:
        weights = sum(session.nbytes for session in self._sessions)
        return weights + sum(array.nbytes for array in self.state.values())

    def run(self, inputs: Mapping[str, Array], outputs: Sequence[str] = ()) -> dict[str, Array]:
        session, shapes = self.prepare({name: a.shape for name, a in inputs.items()}, outputs)
        kept = {key: self._kept(key, shape) for key, shape in shapes.items()}
        arrays = [inputs[blob] for blob in session.inputs]
        arrays += (kept[key][: shape[0]] for key, shape in shapes.items())
        with failing_as(ExecutionError, "the net failed"):
            results = session.native.run(None, dict(zip(session.feeds, arrays, strict=True)))
        if kept:
            last = zip(kept, results[len(session.blobs) :], strict=True)
            self.state = {**self.state, **{k: np.vstack([a, kept[k][len(a) :]]) for k, a in last}}
        return dict(zip(session.blobs, results, strict=False))

    def _kept(self, key: str, shape: Shape) -> Array:
        """As a blob of Caffe's keeps its memory, until it is given more streams than ever."""
        if (kept := self.state.get(key)) is not None and len(kept) >= shape[0]:
            return kept
        declared = self._net.layers[int(key.partition("/")[0])].writes[0].shape
        return np.zeros((max(shape[0], declared[1] if declared else 0), shape[1]), np.float32)

    def prepare(self, shapes: Mapping[str, Shape], outputs: Sequence[str] = ()) -> _Pass:
        key = tuple(shapes.items()), tuple(outputs)
        if key not in self._chosen:
            chosen = self._choose(shapes, outputs)
            if len(self._chosen) >= _MAX_REMEMBERED_SHAPES:
                self._chosen.clear()
            self._chosen[key] = chosen
        return self._chosen[key]

    def _choose(self, shapes: Mapping[str, Shape], outputs: Sequence[str]) -> _Pass:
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
        if bystanders := _bystanders(cut, shapes):
            cut = Cut(cut.net, outputs, bystanders)
        states = ((step.writes[0].shape or ())[1:] for step, _ in cut.states)
        return _Pass(self._session_for(cut), dict(zip(_state_keys(cut), states, strict=True)))

    def _session_for(self, cut: Cut) -> _Session:
        for session in self._sessions:
            if session.serves(cut):
                return session
        if len(self._sessions) == _MAX_SESSIONS:
            del self._sessions[0]
            self._chosen.clear()
        self._sessions.append(_Session(cut, self._threads))
        return self._sessions[-1]


def _bystanders(cut: Cut, fed: Mapping[str, Shape]) -> list[Layer]:
    """The recurrent layers that no output needs. A pass advances those that it can run."""
    known = {version for name, version in cut.net.inputs.items() if name in fed}
    found, running = [], set(cut.steps)
    for step in cut.net.steps:
        is_sound = all(problem.severity == Severity.WARNING for problem in step.problems)
        if is_sound and step.shapes and step.arrays is not None and known.issuperset(step.reads):
            known.update(version for version in step.writes if not version.is_input)
            if step.behaviour.kept_states and step not in running:
                found.append(step)
    return found


def _state_keys(cut: Cut) -> list[str]:
    """By position, since layers' names may repeat."""
    positions = {layer: position for position, layer in enumerate(cut.net.layers)}
    return [f"{positions[step]}/{name}" for step, name in cut.states]


def _versions(cut: Cut) -> list[Version]:
    return [*cut.inputs, *(v for step in cut.steps for v in step.writes if not v.is_input)]


def _is_fixed_size(cut: Cut) -> bool:
    return any(step.shapes.fixed_size for step in cut.steps if step.shapes)
