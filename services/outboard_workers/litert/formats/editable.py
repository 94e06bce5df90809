"""A .tflite file as objects to edit, read and written with ai-edge-litert's schema.

Nodes refer to tensors, and not to their numbers, so an edit never renumbers anything. ``pack``
writes the tensors, buffers and op codes that are still in use. tflite-runtime has no schema: call
``interpreter.require_current`` before importing this module.
"""

import copy
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from outboard.errors import UnsupportedError
from outboard.wire.tensors import Array

_NAMES_A_SUBGRAPH = re.compile(r"[sS]ubgraph(Index|Indices)?$|^calledComputations$")


@dataclass(frozen=True)
class Quantization:
    """real = scale * (stored - zero point), for the whole tensor or for each index of ``axis``."""

    scales: tuple[float, ...]
    zero_points: tuple[int, ...]
    axis: int = 0

    @classmethod
    def of(cls, scales: Any, zero_points: Any = 0, axis: int = 0) -> Self:
        """From numbers or arrays. Scales are rounded to float32, as the file holds them."""
        scales = np.atleast_1d(np.asarray(scales, np.float32))
        zero_points = np.broadcast_to(zero_points, scales.shape).astype(np.int64)
        return cls(tuple(scales.tolist()), tuple(zero_points.tolist()), axis)

    @property
    def scale(self) -> float:
        return self.scales[0]

    @property
    def zero_point(self) -> int:
        return self.zero_points[0] if self.zero_points else 0


@dataclass(eq=False)
class Tensor:
    name: str
    #: As in ``op_names.TYPES``, such as "float32".
    dtype: str
    #: The sizes that the runtime allocates until an input is resized.
    shape: tuple[int, ...]
    quantization: Quantization | None = None
    #: A constant's bytes.
    data: bytes = field(default=b"", repr=False)
    #: The shape with -1 for each dynamic axis, if there is one.
    signature: tuple[int, ...] | None = None
    variable: bool = False
    #: The schema's own object, for the fields that are not above. Never change it in place.
    table: Any = field(default=None, repr=False)
    #: The tensors that hold a blockwise quantization's scales and zero points, by field.
    blocks: dict[str, "Tensor"] = field(default_factory=dict, repr=False)

    @classmethod
    def constant(cls, name: str, array: Any, quantization: Quantization | None = None) -> Self:
        array = np.asarray(array)
        return cls(name, array.dtype.name, array.shape, quantization, array.tobytes())

    @property
    def is_constant(self) -> bool:
        return bool(self.data) and not self.variable

    @property
    def is_dynamic(self) -> bool:
        return -1 in (self.signature or ())

    @property
    def is_readable(self) -> bool:
        """Whether it is a constant that ``array`` can give: not sparse, packed or text."""
        if not self.is_constant or self.dtype not in np.sctypeDict or self.blocks:
            return False
        dense = not (self.table and self.table.sparsity)
        return dense and len(self.data) == math.prod(self.shape) * np.dtype(self.dtype).itemsize

    @property
    def array(self) -> Array:
        """A constant's stored values, read-only."""
        if not self.is_readable:
            raise UnsupportedError(f"tensor {self.name!r} is not a dense constant of numbers")
        return np.frombuffer(self.data, self.dtype).reshape(self.shape)

    def like(self, name: str, **changes: Any) -> "Tensor":
        """A tensor to compute, of this type, shape and quantization unless ``changes`` say."""
        if "shape" in changes:
            changes = {"signature": None, **changes, "shape": tuple(map(int, changes["shape"]))}
        return replace(self, name=name, data=b"", variable=False, table=None, blocks={}, **changes)


@dataclass(eq=False)
class Node:
    #: Such as "CONV_2D" or "CUSTOM:MyOp".
    op: str
    #: None stands for an operand that was left out.
    inputs: list[Tensor | None]
    outputs: list[Tensor]
    #: One of the schema's objects, as ``options`` makes. Copies of a node share it, so replace it.
    options: Any = None
    version: int = 1
    intermediates: list[Tensor] = field(default_factory=list)
    #: The schema's own object, for the fields that are not above. Never change it in place.
    table: Any = field(default=None, repr=False)

    @property
    def operands(self) -> list[Tensor]:
        """The inputs that are present."""
        return [tensor for tensor in self.inputs if tensor]

    def subgraph_fields(self) -> dict[str, Any]:
        """The options that hold the number of a subgraph, or a list of them."""
        fields = vars(self.options) if self.options else {}
        return {k: v for k, v in fields.items() if v is not None and _NAMES_A_SUBGRAPH.search(k)}

    def called(self) -> list[int]:
        """The subgraphs that it runs."""
        return [int(n) for value in self.subgraph_fields().values() for n in np.ravel(value)]

    def copy(self) -> "Node":
        return replace(self, inputs=list(self.inputs), outputs=list(self.outputs))


def options(kind: str, **fields: Any) -> Any:
    """``options("Conv2D", strideW=1)`` is the schema's Conv2DOptionsT, with that field."""
    return getattr(schema, f"{kind}OptionsT")(**fields)


@dataclass(eq=False)
class Subgraph:
    inputs: list[Tensor]
    outputs: list[Tensor]
    #: In the order that they run.
    nodes: list[Node]
    name: str = ""
    #: (before, after) pairs. None leaves the order of side effects to the runtime.
    control_edges: list[tuple[Node, Node]] | None = None
    #: The tensors by their numbers in the file that was read. Edits need not keep it up.
    numbered: Sequence[Tensor] = field(default=(), repr=False)
    table: Any = field(default=None, repr=False)

    def tensors(self) -> list[Tensor]:
        """Those in use, in the order that ``pack`` numbers them."""
        used = [*self.inputs]
        for node in self.nodes:
            used += (*node.operands, *node.intermediates, *node.outputs)
        used += self.outputs
        used += [other for tensor in used for other in tensor.blocks.values()]
        return list(dict.fromkeys(used))

    def producers(self) -> dict[Tensor, Node]:
        return {tensor: node for node in self.nodes for tensor in node.outputs}

    def readers(self) -> defaultdict[Tensor, list[Node]]:
        found = defaultdict(list)
        for node in self.nodes:
            for tensor in dict.fromkeys(node.operands):
                found[tensor].append(node)
        return found

    def replace(self, replacements: dict[Node, Sequence[Node]]) -> None:
        """Put other nodes, or none, in the place of each of these. They inherit control edges."""
        self.nodes = [new for old in self.nodes for new in replacements.get(old, [old])]
        for old, new in replacements.items() if self.control_edges else ():
            edges = self.control_edges or []
            before = [first for first, second in edges if second is old]
            after = [second for first, second in edges if first is old]
            self.control_edges = [
                *(edge for edge in edges if old not in edge),
                *((first, second) for first in before for second in new or after),
                *((first, second) for first in new for second in after),
            ]

    def copy(self) -> "Subgraph":
        """With nodes of its own, which share their tensors with these."""
        nodes = {node: node.copy() for node in self.nodes}
        edges = self.control_edges and [(nodes[a], nodes[b]) for a, b in self.control_edges]
        return replace(
            self,
            inputs=list(self.inputs),
            outputs=list(self.outputs),
            nodes=list(nodes.values()),
            control_edges=edges,
        )


@dataclass
class Signature:
    name: str
    subgraph: int
    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]


@dataclass(eq=False)
class EditableModel:
    """``packing.unpack`` makes one from a file, and ``packing.pack`` makes the file."""

    subgraphs: list[Subgraph]
    signatures: list[Signature] = field(default_factory=list)
    metadata: dict[str, bytes] = field(default_factory=dict, repr=False)
    #: A zip archive of the files that follow the flatbuffer, such as labels.
    attached: bytes = field(default=b"", repr=False)
    table: Any = field(default=None, repr=False)

    def copy(self) -> "EditableModel":
        """A cheap copy whose nodes can change. It shares the tensors, so replace those."""
        return replace(
            self,
            subgraphs=[each.copy() for each in self.subgraphs],
            signatures=[
                replace(each, inputs=dict(each.inputs), outputs=dict(each.outputs))
                for each in self.signatures
            ],
            metadata=dict(self.metadata),
        )

    def reached(self, nodes: Iterable[Node]) -> list[int]:
        """The subgraphs that these nodes run, at any depth."""
        found = list(dict.fromkeys(index for node in nodes for index in node.called()))
        for index in found:  # The list grows as it is walked.
            for node in self.subgraphs[index].nodes:
                found += (each for each in node.called() if each not in found)
        return found

    def extract(
        self,
        nodes: Sequence[Node],
        inputs: Sequence[Tensor] | None = None,
        outputs: Sequence[Tensor] | None = None,
    ) -> "EditableModel":
        """These nodes, and the subgraphs that they run, as a model with no signature or metadata.

        By default its inputs are what they read from other nodes, and its outputs what they make
        and do not read.
        """
        made = dict.fromkeys(tensor for node in nodes for tensor in node.outputs)
        read = dict.fromkeys(tensor for node in nodes for tensor in node.operands)
        if inputs is None:
            inputs = [t for t in read if t not in made and not (t.is_constant or t.variable)]
        if outputs is None:
            outputs = [tensor for tensor in made if tensor not in read]
        numbers = {old: new for new, old in enumerate(self.reached(nodes), 1)}
        main = Subgraph(list(inputs), list(outputs), list(nodes))
        parts = [each.copy() for each in (main, *(self.subgraphs[old] for old in numbers))]
        for node in (node for part in parts for node in part.nodes):
            if node.table:  # The metadata that it points into stays behind.
                node.table = copy.copy(node.table)
                node.table.debugMetadataIndex = -1
            fields, node.options = node.subgraph_fields(), copy.copy(node.options)
            for name, old in fields.items():
                new = [numbers[int(each)] for each in old] if np.ndim(old) else numbers[old]
                setattr(node.options, name, new)
        return EditableModel(parts, table=self.table)
