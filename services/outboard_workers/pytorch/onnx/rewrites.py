"""Changes that make a graph, which was written for inference, fit to train."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from outboard.errors import OutboardError
from outboard.wire.tensors import Array
from outboard_workers.core.runtime.agreement import TOLERANCE, compare
from outboard_workers.core.runtime.sample_inputs import candidate_inputs
from outboard_workers.interchange.graph import Graph, Node, reads
from outboard_workers.interchange.recurrent import RECURRENT
from outboard_workers.interchange.reference import Reference
from outboard_workers.pytorch.onnx.parameters import CAFFE_BLOB, STATISTICS

#: Where these ops take the shape of their result.
SHAPE_INPUTS = {"Reshape": 1, "Resize": 3}
_SHAPE_BUILDING = (
    *("Add", "Cast", "Concat", "Div", "Gather", "Identity", "Mul", "Reshape", "Slice", "Squeeze"),
    *("Sub", "Unsqueeze"),
)
_RESIZE_TAKES_AXES = 18


class Draft:
    """A graph that is being changed. Its nodes are known by their place."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.nodes, self.arrays = list(graph.nodes), dict(graph.arrays)
        self.inputs, self.outputs = list(graph.inputs), list(graph.outputs)
        self.literals, self.trainable = set(graph.literals), dict(graph.trainable)
        self.makers = {name: at for at, node in enumerate(graph.nodes) for name in node.outputs}
        self.uses = Counter(name for node in graph.nodes for name in reads(node.proto))
        self.uses.update(value.name for value in graph.outputs)

    def rewrite(
        self,
        at: int,
        inputs: Sequence[str] | None = None,
        outputs: Sequence[str] | None = None,
        **attributes: Any,
    ) -> None:
        """An attribute of None is removed."""
        old = self.nodes[at].proto
        new = onnx.NodeProto(
            name=old.name,
            op_type=old.op_type,
            metadata_props=old.metadata_props,
            input=old.input if inputs is None else inputs,
            output=old.output if outputs is None else outputs,
            attribute=[each for each in old.attribute if each.name not in attributes],
        )
        new.attribute.extend(
            onnx.helper.make_attribute(*each) for each in attributes.items() if each[1] is not None
        )
        self.nodes[at] = Node.of(new, self._graph.opset)

    def put(self, at: int, position: int, array: Array) -> str:
        """Give one input of a node this array. It keeps its name, unless another reads that too."""
        inputs = list(self.nodes[at].inputs)
        name = old = inputs[position]
        if self.uses[old] > 1:
            self.uses[old] -= 1
            taken = {*self.arrays, *self.makers, *self.uses}
            name = inputs[position] = next(
                each for n in range(2, len(taken) + 2) if (each := f"{old}_{n}") not in taken
            )
            self.rewrite(at, inputs)
            if old in self.literals:
                self.literals.add(name)
            if old in self.trainable:
                self.trainable[name] = self.trainable[old]
        self.arrays[name] = array
        return name

    def forget_sizes(self) -> None:
        """Those that the file declares for its outputs. They are inferred again."""
        self.outputs = [_with_dynamic_axes(value, slice(None)) for value in self.outputs]

    def finish(self) -> Graph:
        return replace(
            self._graph,
            nodes=[node for node in self.nodes if self.arrays.keys().isdisjoint(node.outputs)],
            arrays=self.arrays,
            literals=frozenset(self.literals),
            trainable=self.trainable,
            inputs=self.inputs,
            outputs=self.outputs,
        ).cut()


def in_eval_form(graph: Graph) -> Graph:
    """Without the train mode that an exporter may have built in. The model has both modes.

    A layer that is in eval mode while others are in train mode was pinned, and stays so.
    """
    draft, modes = Draft(graph), [_recorded_mode(node, graph) for node in graph.nodes]
    pinned = [at for at, mode in enumerate(modes) if mode is False] if any(modes) else []
    for at, node in enumerate(graph.nodes):
        if node.op == "Dropout" and node.inputs[2:]:
            draft.rewrite(at, node.inputs[:2])
        elif node.op == "BatchNormalization" and not any(draft.uses[n] for n in node.outputs[1:]):
            draft.rewrite(at, outputs=node.outputs[:1], training_mode=None)
    for at in pinned:
        if graph.nodes[at].op == "BatchNormalization":
            draft.rewrite(at, momentum=1.0)
        elif graph.nodes[at].inputs[1]:
            draft.put(at, 1, np.zeros((), np.float32))
    return draft.finish()


def _recorded_mode(node: Node, graph: Graph) -> bool | None:
    if node.op == "BatchNormalization":
        return bool(node.attributes.get("training_mode"))
    if node.op == "Dropout" and node.inputs[2:] and node.inputs[2] in graph.arrays:
        return bool(graph.arrays[node.inputs[2]].any())
    return None


def untied(graph: Graph) -> Graph:
    """Exporters store equal arrays once, so that a new BatchNorm's variance is also its scale.

    What a Caffe net shares, it means to.
    """
    draft = Draft(graph)

    def is_stored(name: str) -> bool:
        return name in draft.arrays and not (name in graph.literals or CAFFE_BLOB.fullmatch(name))

    for node in graph.nodes:
        if node.op == "Identity" and is_stored(node.inputs[0]):
            draft.arrays[node.outputs[0]] = draft.arrays[node.inputs[0]]
            draft.uses[node.inputs[0]] -= 1
    for at, node in enumerate(graph.nodes):
        inputs = [_own_parameter(node, name, graph) for name in node.inputs]
        for own, name in zip(inputs, node.inputs, strict=True):
            if own != name:
                draft.arrays[own] = draft.arrays[name]
                draft.uses[name] -= 1
                draft.rewrite(at, inputs)
        for position in STATISTICS if node.op == "BatchNormalization" else ():
            if is_stored(name := inputs[position]):
                draft.put(at, position, draft.arrays[name])
    return draft.finish()


def _own_parameter(node: Node, name: str, graph: Graph) -> str:
    """torch.onnx.export's note of the original call shows where it merged two equal parameters."""
    notes = {entry.key: entry.value for entry in node.proto.metadata_props}
    scopes = re.findall("'(.*?)'", notes.get("pkg.torch.onnx.name_scopes", ""))
    if not (scopes[1:] and name in graph.arrays):
        return name
    own = f"{scopes[-2]}.{name.rpartition('.')[2]}"
    placeholder = rf"%p_{re.sub('[^a-z0-9]', '_', own.lower())}\b"
    was_read = re.search(placeholder, notes.get("pkg.torch.onnx.fx_node", ""))
    return own if was_read and own in graph.trainable and own not in graph.arrays else name


def with_stored_shapes(graph: Graph) -> Graph:
    """Each shape that is computed from constants alone becomes one, so that it can be changed."""
    known = {name for name, array in graph.arrays.items() if array.dtype.kind == "i"}
    wanted: list[str] = []
    for node in graph.nodes:
        if node.op in _SHAPE_BUILDING and known.issuperset(filter(None, node.inputs)):
            known.update(node.outputs)
        elif node.op in ("Concat", *SHAPE_INPUTS):
            wanted += [name for name in node.inputs if name in known and name not in graph.arrays]
    if not wanted:
        return graph
    draft, shapes = Draft(graph), Reference(graph.cut(wanted)).run({})
    draft.arrays.update(shapes)
    draft.literals.update(shapes)
    return draft.finish()


def with_dynamic_batch(graph: Graph) -> Graph:
    """A graph that takes any batch size, if a trial shows that it then treats each item alike."""
    specs = graph.input_specs
    sizes = {spec.shape[0] if len(spec.shape) > 1 else -1 for spec in specs}
    if len(sizes) != 1 or (batch := sizes.pop()) < 1:
        return graph
    draft, batched = Draft(graph), {spec.name for spec in specs}
    draft.inputs = [_with_dynamic_axes(value, slice(1), "batch") for value in graph.inputs]
    draft.forget_sizes()
    for at, node in enumerate(graph.nodes):
        if not batched.isdisjoint(node.inputs):
            batched.update(node.outputs)
            _make_first_size_dynamic(draft, at, graph.opset)
            _free_recurrent_batch(draft, at)
    with suppress(OutboardError):
        freed, original = draft.finish(), Reference(graph)
        for more in candidate_inputs(freed.input_specs, batch + 1):
            try:
                wanted = original.run({name: rows[1:] for name, rows in more.items()})
            except OutboardError:
                continue
            alike = all(
                got.ndim and compare(name, [wanted[name]], [got[1:]]).difference <= TOLERANCE
                for name, got in Reference(freed).run(more).items()
            )
            return freed if alike else graph
    return graph


def _make_first_size_dynamic(draft: Draft, at: int, opset: int) -> None:
    """If the node has a stored shape."""
    node = draft.nodes[at]
    position = SHAPE_INPUTS.get(node.op, len(node.inputs))
    shape = draft.arrays.get(node.inputs[position]) if node.inputs[position:] else None
    if shape is None or shape.ndim != 1 or not shape.size or shape[0] < 1:
        return
    if node.op == "Reshape":
        # -1 takes what is left. Where that is spoken for, 0 keeps the input's size.
        draft.put(at, position, np.array([0 if -1 in shape else -1, *shape[1:]], shape.dtype))
        draft.rewrite(at, allowzero=None)
    elif opset >= _RESIZE_TAKES_AXES and "axes" not in node.attributes:
        draft.put(at, position, shape[1:])
        draft.rewrite(at, axes=list(range(1, len(shape))))


def _free_recurrent_batch(draft: Draft, at: int) -> None:
    """A recurrent layer's batch is its second axis, which exporters store in two more places."""

    def maker(node: Node) -> Node:
        return draft.nodes[draft.makers.get(node.inputs[0], at)]

    if (node := draft.nodes[at]).op in RECURRENT:  # It starts from zeros by default.
        zeros = {n for n in node.inputs[5:7] if n in draft.arrays and not draft.arrays[n].any()}
        states = ["" if name in zeros else name for name in node.inputs[5:7]]
        draft.rewrite(at, [*node.inputs[:5], *states, *node.inputs[7:]])
    elif node.op == "Reshape" and maker(node).op == "Transpose":  # It joins the two directions.
        shape = draft.arrays.get(node.inputs[1])
        if maker(maker(node)).op in RECURRENT and shape is not None and shape.size == 3:
            draft.put(at, 1, np.array([0, 0, -1], shape.dtype))
            draft.rewrite(at, allowzero=None)


def _with_dynamic_axes(
    value: onnx.ValueInfoProto, axes: slice, label: str = ""
) -> onnx.ValueInfoProto:
    dynamic = onnx.ValueInfoProto.FromString(value.SerializeToString())
    for dim in dynamic.type.tensor_type.shape.dim[axes]:
        dim.Clear()
        if label:
            dim.dim_param = label
    return dynamic
