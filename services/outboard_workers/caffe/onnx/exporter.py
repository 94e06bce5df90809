"""Converts a net to ONNX.

A value has its blob's name. Where layers work in place, the last has the name, and each earlier
one is BLOB@LAYER; an input always keeps its own. The node that makes a layer's top has the layer's
name, and its learned blobs are LAYER.0, LAYER.1 and so on. Where recurrent layers' states are
exposed, each has an input LAYER.h_in and an output LAYER.h_out, and an LSTM those of c too.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from outboard import __version__
from outboard.errors import InvalidArgumentError, LimitExceededError, UnsupportedError
from outboard.wire.tensors import Array
from outboard_workers.caffe.layers.base import LayerError, NotConvertibleError
from outboard_workers.caffe.layers.onnx_builder import Dims, Graph, Value, describe
from outboard_workers.caffe.messages.problems import Severity, summary
from outboard_workers.caffe.messages.reflection import as_text, suggestion
from outboard_workers.caffe.model.net import Net
from outboard_workers.caffe.model.nodes import Layer, Param, Version
from outboard_workers.caffe.onnx.dynamic_shapes import DynamicAxes
from outboard_workers.core.common.inputs import listing
from outboard_workers.interchange import trainable
from outboard_workers.interchange.graph import MAX_FILE_BYTES


class Cut:
    """The part of a net that some blobs depend on. With none named, those are its outputs."""

    def __init__(self, net: Net, blobs: Sequence[str] = (), also: Sequence[Layer] = ()) -> None:
        """``also`` are layers to run though no output depends on them."""
        self.net = net
        for name in blobs:
            if name not in net.blobs:
                raise InvalidArgumentError(
                    f"the net has no blob {name!r}{suggestion(name, net.blobs)}; its outputs are "
                    f"{listing(net.outputs)}"
                )
        self.outputs = [net.blobs[name] for name in dict.fromkeys(blobs or net.outputs)]
        self.steps, self.inputs = net.upstream([*self.outputs, *(e.writes[0] for e in also)])
        #: Each state that lasts from one pass to the next: its layer, and its name there.
        self.states = [(step, name) for step in self.steps for name in step.behaviour.kept_states]

    def check(self) -> None:
        """Refuse, by name, whatever stands in the way of converting it."""
        problems = [*self.net.own_problems, *(p for step in self.steps for p in step.problems)]
        if errors := [p for p in problems if p.severity == Severity.ERROR]:
            raise InvalidArgumentError(
                f"the net does not take these input shapes: {summary(errors)}"
            )
        if blockers := [p for p in problems if p.severity == Severity.BLOCKER]:
            raise UnsupportedError(f"the net cannot be converted or run: {summary(blockers)}")
        if shapeless := [version.blob for version in self.inputs if version.shape is None]:
            raise InvalidArgumentError(f"give input shapes for {listing(shapeless)}")
        if bare := [step.name for step in self.steps if step.arrays is None]:
            raise InvalidArgumentError(
                f"the net has no weights; load a .caffemodel, or set the params of {listing(bare)}"
            )
        if not self.outputs:
            raise InvalidArgumentError("the net has no outputs; name the blobs that you want")


@dataclass
class _Site:
    graph: Graph
    bottoms: Sequence[Value]
    top_shapes: Sequence[Dims]
    arrays: Sequence[Array]
    params: Sequence[Param]
    initializers: dict[tuple[Param, bool], Value]
    states: list[Value]

    def param(self, index: int, array: Array | None = None) -> Value:
        param, stored = self.params[index], self.arrays[index]
        array = stored if array is None else array
        key = param, np.may_share_memory(array, stored)
        if key not in self.initializers:
            self.initializers[key] = self.graph.constant(array, name=param.name)
            self.initializers[key].shape = array.shape
        # A shared blob is stored once, whatever its shapes, so that training keeps it shared.
        value = self.initializers[key]
        return value if value.shape == array.shape else value.reshape(*array.shape)


def convert(
    cut: Cut, axes: DynamicAxes, inputs: Sequence[Version], expose_state: bool
) -> onnx.ModelProto:
    """``cut`` must have passed its check. ``inputs`` are its own, and may be more.

    With ``expose_state``, its states come last among the inputs, and among the outputs.
    """
    net = cut.net
    graph = Graph(reserved=net.blobs)
    values: dict[Version, Value] = {}
    initializers: dict[tuple[Param, bool], Value] = {}
    states_in, states_out = [], []

    def name_of(version: Version) -> str:
        owner = net.inputs.get(version.blob) or net.blobs[version.blob]
        if version is owner and version.blob:
            return version.blob
        return graph.names.fresh(f"{version.blob}@{version.producer.name}")

    for version in inputs:
        values[version] = Value(graph, name_of(version))
        values[version].shape = axes.dims(version)
    for step in cut.steps:
        graph.scope, first_node = step.name, len(graph.nodes)
        bottoms = [values[version] for version in step.reads]
        top_shapes = [() if v.is_input else axes.dims(v) for v in step.writes]
        kept = [f"{step.name}.{name}" for name in step.behaviour.kept_states if expose_state]
        before = [Value(graph, graph.names.fresh(f"{name}_in")) for name in kept]
        after, arrays = before.copy(), step.arrays or []
        tops = _emit(
            step, _Site(graph, bottoms, top_shapes, arrays, step.params, initializers, after)
        )
        for name, first, last in zip(kept, before, after, strict=True):
            last.name, dims = graph.names.fresh(f"{name}_out"), axes.labelled(step.writes[0])[1:]
            states_in.append(describe(first, dims))
            states_out.append(describe(last, dims))
        makers = {value: node for node in graph.nodes[first_node:] for value in node.outputs}
        for version, top, shape in zip(step.writes, tops, top_shapes, strict=True):
            if version.is_input:
                continue
            if not (node := makers.pop(top, None)):  # It has a name already.
                top, node = top.op("Identity"), graph.nodes[-1]
            top.name, top.shape, node.name = name_of(version), shape, step.name or node.name
            values[version] = top

    if graph.constant_bytes > MAX_FILE_BYTES:
        raise LimitExceededError("the net's weights pass the 2 GiB that an ONNX file can hold")
    model = graph.model()
    blobs = {value.name for value in initializers.values()}
    trainable.write(model, {each.name: each.name in blobs for each in model.graph.initializer})
    model.producer_name, model.producer_version = "outboard", __version__
    model.graph.name = as_text(net.source.definition.name) or "net"
    model.graph.input.extend(describe(values[v], axes.labelled(v)) for v in inputs)
    model.graph.output.extend(describe(values[v], axes.labelled(v)) for v in cut.outputs)
    model.graph.input.extend(states_in)
    model.graph.output.extend(states_out)
    return model


def to_onnx(
    net: Net,
    outputs: Sequence[str] = (),
    *,
    batch: bool = True,
    image: bool = True,
    expose_state: bool = False,
) -> onnx.ModelProto:
    """``batch`` and ``image`` leave those sizes dynamic, as far as the net allows."""
    cut = Cut(net, outputs)
    cut.check()
    # The whole net keeps all its inputs, so that it is fed as it would be in Caffe.
    inputs = cut.inputs if outputs else [v for v in net.inputs.values() if v.shape is not None]
    return convert(cut, DynamicAxes(cut.steps, inputs, batch, image), inputs, expose_state)


def _emit(step: Layer, site: _Site) -> Sequence[Value]:
    try:
        tops = step.behaviour.emit(site)
    except (NotConvertibleError, LayerError) as cause:
        problem = step.problem(Severity.BLOCKER, str(cause))
        raise UnsupportedError(f"the net cannot be converted or run: {problem}") from None
    return [tops] if isinstance(tops, Value) else tops
