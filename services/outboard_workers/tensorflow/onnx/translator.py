"""Walks a graph's nodes, and adds the ops of each to TensorFlow's default graph."""

import logging
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any

import numpy as np
import onnx
import tensorflow as tf

from outboard.errors import UnsupportedError
from outboard.wire.tensors import Array
from outboard_workers.core.runtime.operations import failing_as
from outboard_workers.interchange.graph import Graph, Node, captured, reads
from outboard_workers.interchange.precision import COMPUTED_IN_FLOAT32
from outboard_workers.interchange.reading import subgraph
from outboard_workers.interchange.translation import TranslationError
from outboard_workers.tensorflow.base import private_api
from outboard_workers.tensorflow.base.arrays import to_numpy
from outboard_workers.tensorflow.onnx.ops import TRANSLATIONS
from outboard_workers.tensorflow.onnx.ops.control import Body, RanksDifferError, branch
from outboard_workers.tensorflow.onnx.ops.registry import MOVES, combined
from outboard_workers.tensorflow.onnx.sizes import Size, Tensor
from outboard_workers.tensorflow.onnx.values import Computed, Constant, Sizes, Value

log = logging.getLogger(__name__)

_MAX_MOVED_SIZES = 64
#: Each may double what is left to translate.
_MAX_FORKS = 16


def op_name(name: str) -> str:
    """The nearest that TensorFlow allows."""
    return re.sub(r"[^\w.\-/]", "_", name, flags=re.ASCII).lstrip("_-/").rstrip("/") or "unnamed"


@dataclass(frozen=True)
class Translator:
    #: Makes a variable, from its name and its value.
    store: Callable[[str, Array], Tensor]
    #: Is called before each node.
    check_cancelled: Callable[[], None]
    #: The ONNX name that each of TensorFlow's scopes stands for.
    layers: dict[str, str] = field(default_factory=dict)
    _forks: Iterator[int] = field(default_factory=count)

    @contextmanager
    def scope(self, layer: str) -> Iterator[None]:
        with tf.name_scope(op_name(layer)) as scope:
            self.layers[scope] = layer
            yield

    def translate(self, graph: Graph, inputs: Sequence[Value], weights: bool = True) -> list[Value]:
        """The graph's outputs. With ``weights``, its initializers become variables."""
        values = dict(zip((each.name for each in graph.inputs), inputs, strict=True))
        for name, array in graph.arrays.items():
            values[name] = self._constant(name, array, weights and name not in graph.literals)
        return self._onward(graph, 0, values)

    def _onward(self, graph: Graph, start: int, values: dict[str, Value]) -> list[Value]:
        for at, node in enumerate(graph.nodes[start:], start):
            self.check_cancelled()
            try:
                with _explained(node, values), self.scope(node.name):
                    results = self._node(node, values, graph.opset)
            except RanksDifferError:
                with _explained(node, values):
                    return self._forked(graph, at, values)
            values.update(zip(node.outputs, results, strict=False))
        return [values[each.name] for each in graph.outputs]

    def _forked(self, graph: Graph, at: int, values: dict[str, Value]) -> list[Value]:
        """A tensor has one rank, so where an If gives two, all that follows goes in each branch."""

        def to_the_end(body: Body, outer: Mapping[str, Value], _: object) -> list[Value]:
            results = dict(zip(node.outputs, body.translate(outer, ()), strict=True))
            return self._onward(graph, at + 1, {**outer, **results})

        node, wanted = graph.nodes[at], {value.name for value in graph.outputs}
        wanted.update(name for later in graph.nodes[at:] for name in reads(later.proto))
        live = {name: value for name, value in values.items() if name in wanted}
        bodies = self._bodies(node, values, graph.opset)
        if next(self._forks) < _MAX_FORKS:
            with suppress(RanksDifferError):
                longer = {name: Body(partial(to_the_end, b), live) for name, b in bodies.items()}
                return list(branch(values[node.inputs[0]], **longer))
        raise TranslationError(
            "its branches give tensors of different ranks, and which one runs is not known; "
            "give input_shapes if that depends on them"
        )

    def _bodies(self, node: Node, values: Mapping[str, Value], opset: int) -> dict[str, Body]:
        def run(body: Graph, outer: Mapping[str, Value], inputs: Sequence[Value]) -> list[Value]:
            others = (outer[value.name] for value in body.inputs[len(inputs) :])
            return self.translate(body, [*inputs, *others], weights=False)

        return {
            name: Body(partial(run, subgraph(body, opset)), {n: values[n] for n in captured(body)})
            for name, body in node.attributes.items()
            if isinstance(body, onnx.GraphProto)
        }

    def _node(self, node: Node, values: Mapping[str, Value], opset: int) -> Sequence[Value]:
        inputs = [values[name] if name else None for name in node.inputs]
        given = [each for each in inputs if each]
        if bodies := self._bodies(node, values, opset):
            return _apply(node, inputs, **bodies)
        if "Sequence" in node.op or "Optional" in node.op:  # These hold values, and compute none.
            return _apply(node, inputs)
        if all(isinstance(each, Constant) for each in given):
            weight = any(each.store for each in given)
            arrays = zip(node.outputs, _folded(node, inputs), strict=False)
            return [self._constant(name, array, weight) for name, array in arrays]
        return _moved_sizes(node, inputs) or _apply(node, inputs)

    def _constant(self, name: str, array: Array, weight: bool) -> Constant:
        weight = weight and array.dtype.kind == "f" and array.size > 1
        return Constant(array, partial(self.store, name) if weight else None)


@contextmanager
def _explained(node: Node, values: Mapping[str, Value]) -> Iterator[None]:
    """Only our own reasons are fit for a user. For any other, the inputs show what is unusual."""
    what = f"the {node.op} node {node.name!r} cannot be translated to TensorFlow"
    try:
        with failing_as(UnsupportedError, what):
            yield
    except UnsupportedError as error:
        cause = error.__cause__
        if cause is None or isinstance(cause, TranslationError | UnsupportedError):
            raise
        if error.message.startswith(what):
            log.warning("%s", what, exc_info=cause)
            given = ", ".join(_described(values[name]) for name in node.inputs if name)
            raise UnsupportedError(
                f"{what} with the inputs {given}; check that they fit the op", {"ops": node.op}
            ) from None
        raise


def _described(value: Value) -> str:
    if not isinstance(value, Computed | Constant | Sizes):
        return type(value).__name__.lower()
    kind = value.array.dtype.name if isinstance(value, Constant) else value.dtype.name
    return f"{kind}[{', '.join('any' if size is None else str(size) for size in value.shape)}]"


def _apply(node: Node, inputs: Sequence[Value | None], **bodies: Body) -> Sequence[Value]:
    narrow = _narrow_type(inputs[0]) if node.op in COMPUTED_IN_FLOAT32 else None
    if narrow:
        inputs = [_cast(each, tf.float32) if _narrow_type(each) else each for each in inputs]
    translation = TRANSLATIONS[node.op]
    given = (
        read(value.array) if value and (read := translation.settings.get(position)) else value
        for position, value in enumerate(inputs)
    )
    results = translation.function(*given, **translation.arguments(node, **bodies))
    first, *others = [results] if isinstance(results, Value) else results
    return [_cast(first, narrow) if narrow else first, *others]


def _narrow_type(value: Value | None) -> tf.DType | None:
    if not isinstance(value, Constant | Computed):
        return None
    dtype = tf.as_dtype((value.array if isinstance(value, Constant) else value.tensor).dtype)
    return dtype if dtype in (tf.float16, tf.bfloat16) else None


def _cast(value: Any, dtype: tf.DType) -> Value:
    if isinstance(value, Constant):
        return Constant(value.array.astype(dtype.as_numpy_dtype), value.store)
    return combined(partial(tf.cast, dtype=dtype), value)


def _folded(node: Node, inputs: Sequence[Value | None]) -> list[Array]:
    """The same translation, run at once."""
    with private_api.eagerly():
        results = _apply(node, inputs)
        return [v.array if isinstance(v, Constant) else to_numpy(v.plain) for v in results]


def _moved_sizes(node: Node, inputs: Sequence[Value | None]) -> list[Value]:
    """For an op that only moves sizes about, moves their places, and looks them up afterwards."""
    if not (dtype := next((each.dtype for each in inputs if isinstance(each, Sizes)), None)):
        return []
    moves, stand_ins = MOVES.get(node.op), list(inputs)
    pool: list[Size] = []
    moved = range(len(inputs))[moves] if moves else ()
    for index, value in enumerate(inputs):
        if isinstance(value, Computed) or (isinstance(value, Sizes) and index not in moved):
            return []
        if value and index in moved:
            if (size := math.prod(value.sizes())) > _MAX_MOVED_SIZES:
                return []
            stand_ins[index] = Constant(len(pool) + np.arange(size).reshape(value.sizes()))
            pool += value.integers()
    return [
        Sizes.of([pool[place] for place in places.ravel()], places.shape, dtype)
        for places in _folded(node, stand_ins)
    ]
