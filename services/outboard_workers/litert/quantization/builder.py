"""Writes a model in which each layer has the precision that a plan gives it."""

import copy
from collections.abc import Collection, Mapping

import numpy as np

from outboard_workers.litert.formats.editable import (
    EditableModel,
    Node,
    Quantization,
    Subgraph,
    Tensor,
    options,
)
from outboard_workers.litert.quantization import rounding
from outboard_workers.litert.quantization.calibration import Calibration, Range
from outboard_workers.litert.quantization.constants import Constants
from outboard_workers.litert.quantization.kernels import KERNELS, WEIGHTED, Scale
from outboard_workers.litert.quantization.layers import Plan, Precision, is_activation

_TYPES = {Precision.INT8: "int8", Precision.INT16: "int16"}
#: Kernels abort, or XNNPACK fails to start, if a step of the input is many more of the result's.
_LARGEST_GAIN = 128
_FUSED_RELU6 = 3


class Builder:
    def __init__(
        self, model: EditableModel, index: int, calibration: Calibration, eligible: Collection[Node]
    ) -> None:
        """Subgraph ``index`` was calibrated, and its ``eligible`` nodes can compute in integers."""
        self._model, self._index = model, index
        self._ranges, self._eligible = calibration.ranges, eligible
        self._constants = Constants(calibration)

    def build(self, plan: Plan, integer_ports: bool = False) -> EditableModel:
        """With ``integer_ports``, inputs and outputs have the type of the nodes next to them."""
        precisions = {layer.node: precision for layer, precision in plan.items()}
        model = self._model.copy()
        for index, (source, graph) in enumerate(
            zip(self._model.subgraphs, model.subgraphs, strict=True)
        ):
            types = self._types(source, precisions) if index == self._index else {}
            writer = _Writer(source, types, self._ranges, self._constants)
            ports = writer.quantize_inputs() if integer_ports and types else {}
            graph.replace(
                {
                    node: writer.write(original, node, precisions.get(original), bool(ports))
                    for original, node in zip(source.nodes, graph.nodes, strict=True)
                }
            )
            if integer_ports:
                _swap_ports(model, index, writer.made)
        return model

    def _types(self, graph: Subgraph, precisions: Mapping[Node, Precision]) -> dict[Node, str]:
        """A node outside the plan follows the last node that it reads from."""
        types: dict[Node, str] = {}
        makers: dict[Tensor, tuple[int, str]] = {}
        for position, node in enumerate(graph.nodes):
            if node in precisions:
                dtype = _TYPES.get(precisions[node], "")
            else:
                read = (makers[t] for t in node.operands if t in makers and is_activation(t))
                dtype = max(read, default=(0, ""))[1]
            if dtype and node in self._eligible:
                types[node] = dtype
            makers |= dict.fromkeys(node.outputs, (position, types.get(node, "")))
        return types


class _Writer:
    """Rewrites one subgraph's nodes in order, and converts each tensor where types meet."""

    def __init__(
        self,
        graph: Subgraph,
        types: Mapping[Node, str],
        ranges: Mapping[Tensor, Range],
        constants: Constants,
    ) -> None:
        self._graph, self._types, self._constants = graph, types, constants
        self._ranges = _share_ranges(graph, types, ranges)
        #: What holds the value of each of the source's tensors that is now made in integers.
        self.made: dict[Tensor, Tensor] = {}
        self._converted: dict[tuple[Tensor, str, Quantization | None], Tensor] = {}
        self._steps: list[Node] = []

    def quantize_inputs(self) -> dict[Tensor, Tensor]:
        readers = self._graph.readers()
        for tensor in filter(is_activation, self._graph.inputs):
            is_wide = any(self._types.get(node) == "int16" for node in readers[tensor])
            dtype = "int16" if is_wide else "int8"
            self._make(tensor, dtype, rounding.for_range(self._ranges[tensor], dtype))
        return self.made

    def write(
        self, source: Node, node: Node, precision: Precision | None, integer_ports: bool
    ) -> list[Node]:
        """The nodes that take the place of ``node``, which is a copy of ``source``."""
        self._steps = []
        if not (dtype := self._types.get(source)):
            node.inputs = [tensor and self._as_float(tensor) for tensor in node.inputs]
            steps = self._constants.for_floats(source, node, precision or Precision.FLOAT32)
            return [*self._steps, *steps]
        if node.op == "HARD_SWISH" and dtype == "int16":
            self._hard_swish(node)
        else:
            self._in_integers(source, node, dtype if KERNELS[node.op].int16 else "int8")
        for tensor in source.outputs:
            if tensor in self._graph.outputs and tensor in self.made and not integer_ports:
                self.made[tensor].name += f"_{self.made[tensor].dtype}"
                self._as_float(tensor)
        return self._steps

    def _in_integers(self, source: Node, node: Node, dtype: str) -> None:
        kernel, first = KERNELS[node.op], node.outputs[0]
        result = None
        if kernel.scale == Scale.SHARED:
            result = rounding.for_range(self._ranges[first], dtype)
        for position, tensor in enumerate(source.inputs):
            is_data = node.op not in WEIGHTED or position == _data(node)
            if tensor and tensor.dtype == "float32" and is_data:
                node.inputs[position] = self._as_integers(tensor, dtype, result)
        if node.op in WEIGHTED:
            self._add_weights(source, node, dtype)
        given = [each.quantization for each in node.operands if each.quantization]
        if kernel.fixed:
            result = rounding.for_fixed_range(kernel.fixed, dtype)
        elif kernel.scale == Scale.INPUT:
            result = given[0]
        elif not result and is_activation(first):
            result = rounding.for_range(self._ranges[first], dtype, _finest(node, given))
        if result:
            node.outputs = [self._make(tensor, dtype, result) for tensor in node.outputs]
        node.version = max(node.version, getattr(kernel, dtype))
        if dtype == "int16" and hasattr(node.options, "potScaleInt16"):
            node.options = copy.copy(node.options)
            node.options.potScaleInt16 = False
        self._steps.append(node)

    def _add_weights(self, source: Node, node: Node, dtype: str) -> None:
        position, _, bias_position = WEIGHTED[node.op]
        given = node.operands[_data(node)].quantization
        assert given
        weights, bias = self._constants.for_integers(source, given.scale, dtype)
        node.inputs[position], node.inputs[bias_position:] = weights, [bias]

    def _hard_swish(self, node: Node) -> None:
        """As x * relu6(x + 3) / 6, since it has no int16 kernel."""
        (x,), (result,) = node.operands, node.outputs
        shifted, gate = (x.like(f"{result.name}_{part}") for part in ("relu6", "gate"))
        three, sixth = (
            Tensor.constant(f"{result.name}_{n:.2f}", np.float32(n)) for n in (3, 1 / 6)
        )
        self._ranges |= {shifted: (0, 6), gate: (0, 1), three: (0, 3), sixth: (0, 1 / 6)}
        for step in (
            Node(
                "ADD", [x, three], [shifted], options("Add", fusedActivationFunction=_FUSED_RELU6)
            ),
            Node("MUL", [shifted, sixth], [gate], options("Mul")),
            Node("MUL", [x, gate], [result], options("Mul")),
        ):
            self._in_integers(step, step.copy(), "int16")

    def _make(self, tensor: Tensor, dtype: str, quantization: Quantization) -> Tensor:
        self.made[tensor] = tensor.like(tensor.name, dtype=dtype, quantization=quantization)
        return self.made[tensor]

    def _as_float(self, tensor: Tensor) -> Tensor:
        if tensor not in self.made:
            return tensor
        if (key := (tensor, "float32", None)) not in self._converted:
            is_output = tensor in self._graph.outputs
            self._converted[key] = tensor if is_output else tensor.like(f"{tensor.name}_float")
            version = 3 if self.made[tensor].dtype == "int16" else 2
            self._steps.append(
                Node("DEQUANTIZE", [self.made[tensor]], [self._converted[key]], version=version)
            )
        return self._converted[key]

    def _as_integers(self, tensor: Tensor, dtype: str, wanted: Quantization | None) -> Tensor:
        held = self.made.get(tensor, tensor)
        if held.dtype == dtype and wanted in (None, held.quantization):
            return held
        wanted = wanted or rounding.for_range(self._ranges[tensor], dtype)
        if (key := (tensor, dtype, wanted)) not in self._converted:
            if tensor.is_constant:
                self._converted[key] = rounding.rounded(tensor, dtype, wanted)
            else:
                name = f"{tensor.name}_{dtype}_{len(self._converted)}"
                self._converted[key] = tensor.like(name, dtype=dtype, quantization=wanted)
                version = 2 if "int16" in (dtype, held.dtype) else 1
                self._steps.append(
                    Node("QUANTIZE", [held], [self._converted[key]], version=version)
                )
        return self._converted[key]


def _data(node: Node) -> int:
    """The position of the input that one of WEIGHTED multiplies."""
    return 2 if node.op == "TRANSPOSE_CONV" else 0


def _finest(node: Node, inputs: list[Quantization]) -> float:
    """The least scale that the node's result may have."""
    scales = [max(each.scales) for each in inputs[:2]]
    multiplies = node.op in WEIGHTED or node.op in ("MUL", "BATCH_MATMUL")
    return float(np.prod(scales) if multiplies else max(scales)) / _LARGEST_GAIN


def _share_ranges(
    graph: Subgraph, types: Mapping[Node, str], ranges: Mapping[Tensor, Range]
) -> dict[Tensor, Range]:
    """A tensor that only goes into a concatenation is made in its range, and rounded only once."""
    shared, readers, joined = dict(ranges), graph.readers(), set[Tensor]()
    for node in filter(types.__contains__, reversed(graph.nodes)):
        scale, result = KERNELS[node.op].scale, node.outputs[0]
        if scale == Scale.SHARED or (scale == Scale.INPUT and {*node.outputs} == {result} & joined):
            for tensor in filter(is_activation, node.operands):
                if readers[tensor] == [node] and tensor not in graph.outputs:
                    shared[tensor] = shared[result]
                    joined.add(tensor)
    return shared


def _swap_ports(model: EditableModel, index: int, made: Mapping[Tensor, Tensor]) -> None:
    graph = model.subgraphs[index]
    graph.inputs = [made.get(tensor, tensor) for tensor in graph.inputs]
    graph.outputs = [made.get(tensor, tensor) for tensor in graph.outputs]
    for signature in model.signatures:
        for side in (signature.inputs, signature.outputs):
            side.update({name: made.get(tensor, tensor) for name, tensor in side.items()})
