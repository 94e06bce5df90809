"""Rewrites the ops of quantized files, so that an importer needs only to quantize and dequantize.

Each becomes the float op that it stands for, between DequantizeLinear and QuantizeLinear. That
covers ONNX's own, and those of the ``com.microsoft`` domain that onnxruntime's quantizer writes.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from onnx import TensorProto

from outboard.v1.tensor_pb2 import TensorSpec
from outboard.wire.tensors import Array, dtype_name
from outboard_workers.interchange.graph import Graph, Node, reads
from outboard_workers.interchange.subgraphs import Rewrite, Writer, all_nodes, rewritten

_PACKED = ("int2", "int4", "uint2", "uint4")
_MOVING = ("Flatten", "MaxPool", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze")
_UNSUPPORTED = (*_PACKED, "float4_e2m1fn")


def obstacle(node: Node, specs: Mapping[str, TensorSpec]) -> str | None:
    """For QuantizeLinear and DequantizeLinear: neither framework computes in under 8 bits."""
    types = [dtype_name(specs[name].dtype) for name in (*node.inputs, *node.outputs) if name]
    return next((f"of {name}" for name in types if name in _UNSUPPORTED), None)


def in_qdq_form(graph: Graph) -> Graph:
    """With no op of ``REWRITES``, and with weights of under 8 bits widened."""
    floats: dict[str, str] = {}
    rewrites = dict(REWRITES)
    if any(node.op_type.endswith("Integer") for node in all_nodes(n.proto for n in graph.nodes)):
        rewrites["MatMulInteger"] = partial(_integer_product, floats, "MatMul")
        rewrites["ConvInteger"] = partial(_integer_product, floats, "Conv")
        rewrites["Cast"] = partial(_cast_of_product, floats)
    graph = _moved_as_floats(rewritten(graph, rewrites))
    graph = graph.cut() if floats else graph
    others = {n for node in graph.nodes if node.op != "DequantizeLinear" for n in reads(node.proto)}
    others.update(value.name for value in graph.outputs)
    widened: dict[str, Array] = {
        name: array.astype(np.int8)
        for name, array in graph.arrays.items()
        if array.dtype.name in _PACKED and name not in others
    }
    return replace(graph, arrays={**graph.arrays, **widened}) if widened else graph


def _moved_as_floats(graph: Graph) -> Graph:
    """Between QLinear ops, those that only pick or move elements take the integers as they are."""

    def move(write: Writer, node: Node) -> None:
        if node.inputs[0] in grids and (parameters := grids.get(node.outputs[0])):
            x = write("DequantizeLinear", node.inputs[0], *parameters)
            y = write(node.op, x, *node.inputs[1:], **_given(node))
            write("QuantizeLinear", y, *parameters, outputs=node.outputs)

    #: The scale and the zero point of each value that has one of each.
    grids: dict[str, Sequence[str]] = {}
    for node in graph.nodes:
        if node.op == "QuantizeLinear" and node.inputs[2:] and node.inputs[2] in graph.arrays:
            if graph.arrays[node.inputs[2]].size == 1:
                grids[node.outputs[0]] = node.inputs[1:]
        elif node.op in _MOVING and node.inputs[0] in grids and len(node.outputs) == 1:
            grids[node.outputs[0]] = grids[node.inputs[0]]
    return rewritten(graph, dict.fromkeys(_MOVING, move)) if grids else graph


def _given(node: Node) -> dict[str, Any]:
    return {each.name: node.attributes[each.name] for each in node.proto.attribute}


def _inputs(node: Node, count: int) -> list[str]:
    return [*node.inputs, *[""] * count][:count]


def _float(write: Writer, name: str) -> str:
    return write("Cast", name, to=TensorProto.FLOAT)


def _real(write: Writer, *inputs: str, axis: int = 1) -> str:
    """From the integers, their scale and their zero point."""
    x, scale, *zero = filter(None, inputs)
    return write("DequantizeLinear", x, _float(write, scale), *zero, axis=axis)


def _finish(write: Writer, node: Node, y: str, scale: str, zero: str) -> None:
    write("QuantizeLinear", y, _float(write, scale), *filter(None, [zero]), outputs=node.outputs)


def _bias(write: Writer, bias: str, x_scale: str, weights_scale: str) -> list[str]:
    return [_real(write, bias, write("Mul", x_scale, weights_scale), axis=-1)] if bias else []


def _convolution(write: Writer, node: Node) -> None:
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, bias = _inputs(node, 9)
    operands = _real(write, x, x_scale, x_zero), _real(write, w, w_scale, w_zero, axis=0)
    y = write("Conv", *operands, *_bias(write, bias, x_scale, w_scale), **node.attributes)
    _finish(write, node, y, scale, zero)


def _matmul(write: Writer, node: Node) -> None:
    a, b = _real(write, *node.inputs[:3], axis=-2), _real(write, *node.inputs[3:6], axis=-1)
    _finish(write, node, write("MatMul", a, b), *node.inputs[6:])


def _gemm(write: Writer, node: Node) -> None:
    a, a_scale, a_zero, b, b_scale, b_zero, bias, scale, zero = _inputs(node, 9)
    columns = 0 if node.attributes.get("transB") else 1
    operands = _real(write, a, a_scale, a_zero), _real(write, b, b_scale, b_zero, axis=columns)
    biases, beta = _bias(write, bias, a_scale, b_scale), node.attributes.get("alpha", 1.0)
    y = write("Gemm", *operands, *biases, beta=beta, **node.attributes)
    if scale:
        _finish(write, node, y, scale, zero)
    else:
        write("Identity", y, outputs=node.outputs)


def _plain(op: str, operands: int, write: Writer, node: Node) -> None:
    """An op whose inputs are each operand with its scale and zero point, and then the result's."""
    if not node.attributes.get("channels_last"):
        *inputs, scale, zero = _inputs(node, 3 * operands + 2)
        given = {k: v for k, v in node.attributes.items() if k != "channels_last"}
        _finish(write, node, write(op, *_reals(write, inputs), **given), scale, zero)


def _reals(write: Writer, triples: Sequence[str]) -> list[str]:
    return [_real(write, *triples[at : at + 3]) for at in range(0, len(triples), 3)]


def _concat(write: Writer, node: Node) -> None:
    y = write("Concat", *_reals(write, node.inputs[2:]), **node.attributes)
    _finish(write, node, y, *node.inputs[:2])


def _where(write: Writer, node: Node) -> None:
    y = write("Where", node.inputs[0], *_reals(write, node.inputs[1:7]))
    _finish(write, node, y, *node.inputs[7:])


def _softmax(write: Writer, node: Node) -> None:
    x, axis = _real(write, *node.inputs[:3]), node.attributes.get("axis", -1)
    if node.attributes["opset"] < 13:  # It then took all axes from that one on, together.
        y = write("Reshape", write("Softmax", write("Flatten", x, axis=axis)), write("Shape", x))
    else:
        y = write("Softmax", x, axis=axis)
    _finish(write, node, y, *_inputs(node, 5)[3:])


def _integer_product(floats: dict[str, str], op: str, write: Writer, node: Node) -> None:
    """In float32, which every runtime has, and which holds whole numbers up to 2**24.

    ``floats`` is given the name of the same product before any cast, which most files want.
    """

    def centred(x: str, zero: str, axis: int) -> str:
        one = write.constant(np.float32(1))
        return _real(
            write, x, write("Expand", one, write("Shape", zero)) if zero else one, zero, axis=axis
        )

    def product(x: str) -> str:
        return write("Round", write(op, x, b, **node.attributes))

    a, b, a_zero, b_zero = _inputs(node, 4)
    a, b = centred(a, a_zero, -2), centred(b, b_zero, 0 if op == "Conv" else -1)
    whole: Callable[..., str] = partial(write, "Cast", to=TensorProto.INT32)
    floats[node.outputs[0]] = write(op, a, b, **node.attributes)
    # Each half of its bits in turn, so that long sums stay exact.
    base = write.constant(np.float32(16))
    high = write("Floor", write("Div", a, base))
    low = write("Sub", a, write("Mul", high, base))
    shifted = write("Mul", whole(product(high)), write.constant(np.int32(16)))
    write("Add", shifted, whole(product(low)), outputs=node.outputs)


def _cast_of_product(floats: dict[str, str], write: Writer, node: Node) -> None:
    if node.inputs[0] in floats and node.attributes["to"] == TensorProto.FLOAT:
        write("Identity", floats[node.inputs[0]], outputs=node.outputs)


def _rounded(write: Writer, x: str) -> str:
    parts = [write.name(role) for role in ("integers", "scale", "zero")]
    write("DynamicQuantizeLinear", x, outputs=parts)
    return _real(write, *parts)


def _float_product(write: Writer, node: Node, a: str, b: Sequence[str], bias: str) -> None:
    y = write("MatMul", a, _real(write, *b, axis=-1))
    write("Add" if bias else "Identity", y, *filter(None, [bias]), outputs=node.outputs)


def _dynamic_matmul(write: Writer, node: Node) -> None:
    a, *b, bias = _inputs(node, 5)
    _float_product(write, node, _rounded(write, a), b, bias)


def _matmul_to_float(write: Writer, node: Node) -> None:
    a, b, a_scale, b_scale, a_zero, b_zero, bias = _inputs(node, 7)
    _float_product(
        write, node, _real(write, a, a_scale, a_zero, axis=-2), [b, b_scale, b_zero], bias
    )


def _dynamic_lstm(write: Writer, node: Node) -> None:
    """Its weights are transposed, with a scale for each direction, or for each gate's row too."""

    def weights(integers: str, scale: str, zero: str) -> str:
        shape = write.constant(np.array([0, -1, 1]))
        rows = _float(write, write("Transpose", integers, perm=[0, 2, 1]))
        centred = write("Sub", rows, write("Reshape", _float(write, zero), shape))
        return write("Mul", centred, write("Reshape", scale, shape))

    x, w, r, *others = node.inputs
    w, r = weights(w, *others[5:7]), weights(r, *others[7:9])
    write("LSTM", _rounded(write, x), w, r, *others[:5], outputs=node.outputs, **node.attributes)


def _standard(write: Writer, node: Node) -> None:
    write(node.proto.op_type, *node.inputs, outputs=node.outputs, **node.attributes)


_UNARY = ("AveragePool", "GlobalAveragePool", "LeakyRelu", "Sigmoid")
_ONNXRUNTIME: dict[str, Rewrite] = {
    **{f"QLinear{op}": partial(_plain, op, 1) for op in _UNARY},
    **{f"QLinear{op}": partial(_plain, op, 2) for op in ("Add", "Mul")},
    "DequantizeLinear": _standard,
    "DynamicQuantizeLSTM": _dynamic_lstm,
    "DynamicQuantizeMatMul": _dynamic_matmul,
    "MatMulIntegerToFloat": _matmul_to_float,
    "QGemm": _gemm,
    "QLinearConcat": _concat,
    "QLinearSoftmax": _softmax,
    "QLinearWhere": _where,
    "QuantizeLinear": _standard,
}
REWRITES: dict[str, Rewrite] = {
    "QLinearConv": _convolution,
    "QLinearMatMul": _matmul,
    **{f"com.microsoft.{op}": rewrite for op, rewrite in _ONNXRUNTIME.items()},
}
