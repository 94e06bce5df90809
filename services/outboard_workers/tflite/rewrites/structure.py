"""Nodes that compute the right thing, but are written in a way that delegates do not read."""

import math
from dataclasses import replace

from outboard_workers.litert.formats.editable import Node, Tensor
from outboard_workers.tflite.rewrites import folding
from outboard_workers.tflite.rewrites.builder import (
    ACTIVATIONS,
    Builder,
    Dynamic,
    Inapplicable,
    fixed,
    require,
    sizes,
)
from outboard_workers.tflite.rewrites.registry import rewrite

_SHAPE_OPS = ("SHAPE", "PACK", "CONCATENATION", "STRIDED_SLICE", "GATHER", "CAST", "RESHAPE", "MUL")
_MAX_NODES = 200
#: The last version of TRANSPOSE_CONV that has no fused activation.
_PLAIN_TRANSPOSE_CONV = 3


@rewrite("RESHAPE")
def reshape_with_constant_shape(node: Node, b: Builder) -> Tensor:
    """A shape that is computed at each call, with one dynamic size, is a constant with a -1."""
    require(len(node.operands) == 2)
    x, shape = node.operands
    wanted = _sizes_in(b, shape)
    if wanted == [-1] and not x.is_dynamic:  # XNNPACK refuses a -1 alone.
        return b.reshape(x, [math.prod(x.shape)])
    require(not shape.is_constant)
    if -1 in wanted:
        # Beside a dynamic size, the -1 is fixed if that size is the data's only dynamic one.
        free, own = ([n for n in each if isinstance(n, Dynamic)] for each in (wanted, sizes(x)))
        rest = math.prod(x.shape) // -math.prod(map(int, wanted))
        is_batch = len(own) == 1 and free == own and isinstance(sizes(x)[0], Dynamic)
        wanted[wanted.index(-1)] = rest if is_batch else Dynamic(rest)
    return b.reshape(x, wanted)


@rewrite("DEPTHWISE_CONV_2D")
def correct_depth_multiplier(node: Node, b: Builder) -> Tensor:
    """Some converters write 0. The stock kernel goes by the shapes, and delegates do not."""
    x, weights, _ = node.operands
    multiplier = weights.shape[3] // fixed(sizes(x)[3])
    require(node.options.depthMultiplier != multiplier)
    return b.again(node.operands, depthMultiplier=multiplier)


@rewrite("TRANSPOSE_CONV")
def activation_after_transpose_conv(node: Node, b: Builder) -> Tensor:
    """If one has a fused activation, a converter declares all in a version that the GPU refuses."""
    fused = node.options.fusedActivationFunction
    ops = {code: op for op, code in ACTIVATIONS.items()}
    require(node.version > _PLAIN_TRANSPOSE_CONV and fused in (0, *ops))
    require(node.outputs[0].dtype != "int16")  # Its bias takes a later version still.
    y = b.again(node.operands, fusedActivationFunction=0)
    b.nodes[-1].version = _PLAIN_TRANSPOSE_CONV
    return b.add(ops[fused], [y]) if fused else y


@rewrite("DENSIFY")
def dense_weights(node: Node, b: Builder) -> Tensor:
    """The file grows by the zeros."""
    values = folding.evaluate(b.model, node)
    if not values:
        raise Inapplicable
    return b.constant(values[0], node.outputs[0].dtype, node.outputs[0].quantization)


@rewrite("STABLEHLO_COMPOSITE")
def inline_composite(node: Node, b: Builder) -> list[Tensor]:
    """Its decomposition, which the CPU would run in its place."""
    body = b.model.subgraphs[node.options.decompositionSubgraphIndex]
    require(not body.control_edges and not any(each.variable for each in body.tensors()))
    own = {each: each if each.is_constant else replace(each) for each in body.tensors()}
    own.update(zip(body.inputs, node.operands, strict=True))
    for inner in body.nodes:
        inputs = [own[each] if each else None for each in inner.inputs]
        b.nodes.append(replace(inner, inputs=inputs, outputs=[own[t] for t in inner.outputs]))
    return [own[each] for each in body.outputs]


def _sizes_in(b: Builder, shape: Tensor) -> list[int]:
    """What a tensor of sizes holds, with each dynamic size marked."""
    if shape.is_constant:
        return b.integers(shape)
    require(len(b.consulted) < _MAX_NODES and len(shape.shape) < 2 and "int" in shape.dtype)
    node = b.producer(shape, *_SHAPE_OPS)
    if node.op == "SHAPE":
        return sizes(node.operands[0])
    first = _sizes_in(b, node.operands[0])
    if node.op in ("PACK", "CONCATENATION"):
        return first + [size for each in node.operands[1:] for size in _sizes_in(b, each)]
    if node.op == "MUL":
        second = _sizes_in(b, node.operands[1])
        require(len(first) == len(second))
        return [one * other for one, other in zip(first, second, strict=True)]
    if node.op == "GATHER":
        return [first[index] for index in b.integers(node.operands[1])]
    if node.op == "STRIDED_SLICE":
        (begin,), (end,), (step,) = map(b.integers, node.operands[1:])
        masks = node.options
        require(not (masks.ellipsisMask or masks.newAxisMask or masks.offset))
        start, stop = None if masks.beginMask else begin, None if masks.endMask else end
        return first[start:][:1] if masks.shrinkAxisMask else first[start:stop:step]
    return first
