"""Finds the layers of a float model: the parts that each get a precision of their own."""

import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from weakref import WeakKeyDictionary

import numpy as np

from outboard.tflite.v1 import quantize_pb2 as pb
from outboard_workers.litert.formats.editable import EditableModel, Node, Subgraph, Tensor
from outboard_workers.litert.quantization.kernels import WEIGHTED

#: A smaller constant costs less than the node that would widen it again.
FEWEST_WEIGHTS = 128
#: A channel's scale and zero point take 12 bytes, so int8 saves little on a shorter one.
_SHORTEST_CHANNEL = 16
#: Ops beside those of WEIGHTED whose large constants are weights, and not positions or masks.
_HOLD_WEIGHTS = re.compile("BATCH_MATMUL|GATHER|EMBEDDING_LOOKUP|CONV_3D.*|.*LSTM|.*RNN|SVDF")
#: Each trial asks again, and weights are large.
_FINITE: WeakKeyDictionary[Tensor, bool] = WeakKeyDictionary()
_MULTIPLIES = re.compile("conv|matmul|einsum|gather", re.IGNORECASE)
_CALLERS = re.compile(r"^((Stateful)?PartitionedCall(_\d+)?/)+")


class Precision(IntEnum):
    """From the widest to the narrowest."""

    FLOAT32 = 0
    #: Weights are stored in float16, and widened when the model loads.
    FLOAT16_WEIGHTS = 1
    #: The same, from int8.
    INT8_WEIGHTS = 2
    #: int8 weights, and an input that is quantized as the model runs.
    DYNAMIC = 3
    #: int8 weights and int16 activations.
    INT16 = 4
    INT8 = 5


@dataclass(eq=False)
class Layer:
    """A node with weights. The nodes without that follow it compute in its precision."""

    node: Node
    name: str
    #: The precisions that it can be narrowed to.
    choices: Collection[Precision]
    weights: int
    #: Multiplications in one call, at the sizes in the file.
    work: int

    def narrowest(self, steps: Collection[Precision]) -> Precision | None:
        return max((step for step in steps if step in self.choices), default=None)


Plan = Mapping[Layer, Precision]


def is_activation(tensor: Tensor | None) -> bool:
    return bool(tensor and tensor.dtype == "float32" and not tensor.is_constant)


def is_float_constant(tensor: Tensor | None) -> bool:
    return bool(tensor and tensor.dtype == "float32" and tensor.is_readable)


def operand(node: Node, position: int) -> Tensor | None:
    return node.inputs[position] if position < len(node.inputs) else None


def has_weights(node: Node) -> bool:
    """Whether it is one of WEIGHTED on a float input, with its weights and bias in the file."""
    if node.op not in WEIGHTED or not is_activation(node.outputs[0]):
        return False
    position, _, bias_position = WEIGHTED[node.op]
    bias = operand(node, bias_position)
    return _is_finite_constant(operand(node, position)) and (not bias or _is_finite_constant(bias))


def widen_constants(model: EditableModel) -> None:
    """Turns weights that are stored in float16 into plain float32 constants."""
    for graph in model.subgraphs:
        folded: dict[Node, Sequence[Node]] = {}
        for node in graph.nodes:
            if node.op == "DEQUANTIZE" and node.outputs[0] not in graph.outputs:
                (stored,), (wide,) = node.operands, node.outputs
                if stored.dtype == "float16" and stored.is_readable:
                    wide.data, folded[node] = stored.array.astype(np.float32).tobytes(), []
        graph.replace(folded)


def find(
    graph: Subgraph, eligible: Collection[Node], mode: int, scopes: Mapping[str, str]
) -> list[Layer]:
    """Only ``eligible`` nodes can have quantized activations."""
    found, made = [], graph.producers()
    for node in graph.nodes:
        size = sum(math.prod(each.shape) for each in weights_of(node))
        # With no float to fall back on, a node that follows no other needs a precision too.
        is_first = not any(tensor in made for tensor in filter(is_activation, node.operands))
        if size or (mode == pb.QUANTIZE_MODE_INTEGER and is_first and node in eligible):
            choices = {*_stored_forms(node, mode), *([Precision.INT8] if node in eligible else [])}
            found.append(Layer(node, name_of(node, scopes), choices, size, _work(node, size)))
    return found


def channel_axis(node: Node, weights: Tensor) -> int:
    """The axis whose indices each get a scale."""
    if node.op in WEIGHTED:
        return WEIGHTED[node.op][1]
    if node.op == "BATCH_MATMUL":
        is_second = weights is node.inputs[1]
        transposed = node.options and (node.options.adjY if is_second else node.options.adjX)
        return len(weights.shape) - (1 if is_second != bool(transposed) else 2)
    return len(weights.shape) - 1 if node.op == "CONV_3D" else 0


def weights_of(node: Node) -> Iterator[Tensor]:
    if has_weights(node):
        yield node.operands[WEIGHTED[node.op][0]]
    elif _HOLD_WEIGHTS.fullmatch(node.op):
        for tensor in filter(_is_finite_constant, dict.fromkeys(node.operands)):
            if len(tensor.shape) > 1 and math.prod(tensor.shape) >= FEWEST_WEIGHTS:
                yield tensor


def name_of(node: Node, scopes: Mapping[str, str]) -> str:
    """A converter names a result after all that it fused, such as "r/Relu;c/BiasAdd;c/Conv2D".

    ``scopes`` has the source's own name for the nodes under each prefix.
    """
    named = (node.outputs[0], *weights_of(node))  # An output of the model has been renamed.
    parts = [_CALLERS.sub("", part) for tensor in named for part in tensor.name.split(";")]
    own = (part for part in parts if _MULTIPLIES.search(part.rpartition("/")[2]))
    name = next(own, parts[0])
    if scope := max(filter(name.startswith, scopes), key=len, default=""):
        return scopes[scope]
    return name.rpartition("/")[0] or name or node.op


def _stored_forms(node: Node, mode: int) -> Iterator[Precision]:
    """Those that make the file smaller, of the precisions that leave the node's tensors float."""
    tensors = list(weights_of(node))
    size = sum(math.prod(each.shape) for each in tensors)
    if size < FEWEST_WEIGHTS:
        return
    if all(np.abs(each.array).max() <= np.finfo(np.float16).max for each in tensors):
        yield Precision.FLOAT16_WEIGHTS
    channels = sum(each.shape[channel_axis(node, each)] for each in tensors)
    is_convolution = node.op == "CONV_2D"
    # The GPU accelerator gives wrong results if a DEQUANTIZE widens such a node's int8 weights.
    has_groups = is_convolution and node.operands[0].shape[-1:] != tensors[0].shape[-1:]
    if size >= _SHORTEST_CHANNEL * channels and not has_groups:
        yield Precision.INT8_WEIGHTS
        # A dynamic convolution is often slower than a float one.
        if node.op == "FULLY_CONNECTED" or (is_convolution and mode == pb.QUANTIZE_MODE_DYNAMIC):
            yield Precision.DYNAMIC


def _is_finite_constant(tensor: Tensor | None) -> bool:
    if tensor and tensor not in _FINITE:
        _FINITE[tensor] = is_float_constant(tensor) and bool(np.isfinite(tensor.array).all())
    return bool(tensor and _FINITE[tensor])


def _work(node: Node, weights: int) -> int:
    shape = node.outputs[0].shape
    return weights * math.prod(shape[:-1]) if node.op in WEIGHTED else math.prod(shape)
