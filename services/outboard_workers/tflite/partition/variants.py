"""Nodes that differ from a given one in one way. The one that a delegate takes shows what it minds.

A variant is only shown to the delegate and never run, so it need not compute anything sensible, and
many are not even valid.
"""

import copy
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from outboard_workers.litert.formats.editable import Node, Quantization, Tensor

_USUAL_RANK = 4
#: A constant of at most this many integers is a parameter, such as strides, and not data.
_PARAMETER_SIZE = 16
_PLAIN_SCALE = 1 / 256
_OPERANDS = {
    **dict.fromkeys(("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED"), ("weights", "bias")),
    **dict.fromkeys(("GATHER", "GATHER_ND"), ("indices",)),
    **dict.fromkeys(("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN"), ("axes",)),
    **dict.fromkeys(("MIRROR_PAD", "PAD", "PADV2"), ("paddings",)),
    "PRELU": ("slope",),
    "RESHAPE": ("shape",),
    "RESIZE_BILINEAR": ("size",),
    "SLICE": ("begin", "size"),
    "STRIDED_SLICE": ("begin", "end", "strides"),
    "TRANSPOSE": ("permutation",),
}


class Variant(NamedTuple):
    #: What the change is of. Two changes of one thing are seldom both worth telling.
    subject: str
    #: It completes "the delegate would take it ...".
    change: str
    node: Node


def of_types(node: Node) -> Iterator[Variant]:
    data = [each for each in (*node.operands, *node.outputs) if not each.is_constant]
    for old in dict.fromkeys(each.dtype for each in data):
        for new in (each for each in ("int8", "float32") if each != old):
            # Constants of that type may be operands like the others, or parameters.
            for constants in (False, True):
                if new == "float32" or old in ("float32", "uint8", "int16"):
                    changed = mapped(node, retyping(old, new, constants))
                    yield Variant("type", f"in {new}, not {old}", changed)
    if (old := node.outputs[0].dtype) != (new := data[0].dtype):
        results = [
            replace(each, dtype=new, quantization=data[0].quantization) for each in node.outputs
        ]
        yield Variant("type", f"with a result in {new}, not {old}", replace(node, outputs=results))
        floats = mapped(mapped(node, retyping(old, "float32")), retyping(new, "float32"))
        yield Variant("type", f"in float32, not from {new} to {old}", floats)
    for place, each in enumerate(node.inputs):
        narrow = {"int64": "int32", "float16": "float32"}.get(each.dtype) if each else None
        if each and each.quantization and each.is_constant and data[0].dtype == "float32":
            narrow = "float32"
        if each and narrow:
            change = f"with {_operand(node, place)} in {narrow}, not {each.dtype}"
            yield Variant("type", change, _with_input(node, place, _retyped(each, narrow)))


def of_the_rest(node: Node) -> Iterator[Variant]:
    for kind in (_sizes, _constants, _parameters, _options, _ranks, _scales):
        yield from kind(node)


def retyping(old: str, new: str, constants: bool = False) -> Callable[[Tensor], Tensor]:
    """For ``mapped``. Weights follow their activations, and a quantized bias is int32."""

    @cache
    def change(tensor: Tensor) -> Tensor:
        is_weight = tensor.is_constant and (tensor.quantization or "float" in tensor.dtype)
        if tensor.dtype == old and (is_weight or constants or not tensor.is_constant):
            is_bias = new == "int8" and tensor.is_constant and len(tensor.shape) == 1
            return _retyped(tensor, "int32" if is_bias and not constants else new, new == "int8")
        return _retyped(tensor, new) if is_weight and new == "float32" else tensor

    return change


def mapped(node: Node, change: Callable[[Tensor], Tensor]) -> Node:
    change = cache(change)  # A tensor that is read twice stays one.
    inputs = [each and change(each) for each in node.inputs]
    return replace(node, inputs=inputs, outputs=list(map(change, node.outputs)))


def constant_like(tensor: Tensor, values: object = 1) -> Tensor:
    filled = np.broadcast_to(np.asarray(values).astype(tensor.dtype), tensor.shape)
    return Tensor.constant(tensor.name, filled, tensor.quantization)


def _sizes(node: Node) -> Iterator[Variant]:
    if any(each.is_dynamic for each in (*node.operands, *node.outputs)):
        yield Variant(
            "size", "with fixed sizes", mapped(node, lambda t: replace(t, signature=None))
        )
    result = node.outputs[0]
    data = [each for each in node.operands if not _is_parameter(each)]
    if len(data) == len(node.operands) == 2 and any(each.shape != result.shape for each in data):
        alike = mapped(node, lambda each: _reshaped(each, result.shape))
        yield Variant("size", "if its inputs had the same shape", alike)


def _constants(node: Node) -> Iterator[Variant]:
    result = node.outputs[0].shape
    for place, each in enumerate(node.inputs):
        if each and not each.is_constant and len(node.operands) > 1 and each.dtype in np.sctypeDict:
            guesses: list[object] = [1]
            if each.dtype in ("int32", "int64"):  # A shape, a size, a permutation or an offset.
                lists = (result, result[1:3], range(len(result)))
                guesses += [0, *(list(one) for one in lists if (len(one),) == each.shape)]
            for values in guesses:
                change = f"if {_operand(node, place)} were constant"
                yield Variant(change, change, _with_input(node, place, constant_like(each, values)))


def _parameters(node: Node) -> Iterator[Variant]:
    for place, each in enumerate(node.inputs):
        if each and _is_parameter(each):
            name, was = _operand(node, place), each.array.tolist()
            shape = [np.array(node.outputs[0].shape)] * (node.op == "RESHAPE")
            for values in shape or (np.ones_like(was), np.zeros_like(was), np.abs(was)):
                if values.shape == each.shape and (new := values.tolist()) != was:
                    changed = _with_input(node, place, constant_like(each, values))
                    yield Variant(name, f"with {name} {new}, not {was}", changed)


def _options(node: Node) -> Iterator[Variant]:
    for field, was in vars(node.options).items() if node.options else ():
        name = re.sub("(?=[A-Z])", "_", field).lower()
        plain = (
            (not was,) if isinstance(was, bool) else (1.0,) if isinstance(was, float) else (0, 1)
        )
        for new in plain if isinstance(was, int | float) else ():
            if new != was:
                setattr(options := copy.copy(node.options), field, new)
                change = f"with {name} {_shown(new)}, not {_shown(was)}"
                if field == "fusedActivationFunction":
                    change = "without its fused activation"
                yield Variant(name, change, replace(node, options=options))


def _ranks(node: Node) -> Iterator[Variant]:
    rank = max(len(each.shape) for each in (*node.operands, *node.outputs))

    def usual(tensor: Tensor) -> Tensor:
        if _is_parameter(tensor) and tensor.shape[:1] == (rank,) and rank > _USUAL_RANK:
            kept = tensor.array[-_USUAL_RANK:]
            values = kept.argsort().argsort().astype(kept.dtype) if node.op == "TRANSPOSE" else kept
            return Tensor.constant(tensor.name, values)
        if tensor.is_constant and len(tensor.shape) < rank:
            return tensor
        return _reshaped(tensor, (*[1] * _USUAL_RANK, *tensor.shape)[-_USUAL_RANK:])

    if rank != _USUAL_RANK:
        yield Variant("rank", f"with {_USUAL_RANK} dimensions, not {rank}", mapped(node, usual))


def _scales(node: Node) -> Iterator[Variant]:
    first = next((t.quantization for t in node.operands if not t.is_constant), None)
    if not first:
        return

    def shared(tensor: Tensor) -> Tensor:
        is_data = tensor.quantization and tensor.dtype == node.outputs[0].dtype
        return replace(tensor, quantization=first) if is_data else tensor

    def whole(tensor: Tensor) -> Tensor:
        old = tensor.quantization
        return replace(tensor, quantization=old and Quantization.of(old.scale, old.zero_point))

    if any(each.quantization and each.quantization.scales[1:] for each in node.operands):
        yield Variant("scale", "with one scale for all channels", mapped(node, whole))
    data = (each for each in (*node.operands, *node.outputs) if shared(each) is not each)
    scales = dict.fromkeys(f"{t.quantization.scale:.2g}" for t in data if t.quantization)
    told = f", not {' and '.join(list(scales)[:3])}" * (len(scales) > 1)
    change = f"with one scale and zero point for its inputs and result{told}"
    yield Variant("scale", change, mapped(node, shared))


def _retyped(tensor: Tensor, dtype: str, quantized: bool = False) -> Tensor:
    scale = _PLAIN_SCALE**2 if dtype == "int32" else _PLAIN_SCALE
    quantization = Quantization.of(scale) if quantized else None
    if quantized and tensor.dtype == "uint8" and (old := tensor.quantization):
        quantization = Quantization.of(old.scales, np.subtract(old.zero_points, 128), old.axis)
    changed = tensor.like(tensor.name, dtype=dtype, quantization=quantization)
    if not tensor.is_constant:
        return changed
    return constant_like(changed, tensor.array if _is_parameter(tensor) else 1)


def _reshaped(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    changed = tensor.like(tensor.name, shape=shape)
    return constant_like(changed) if tensor.is_readable else changed


def _is_parameter(tensor: Tensor) -> bool:
    is_index = tensor.dtype in ("int32", "int64") and not tensor.quantization
    return is_index and tensor.is_readable and math.prod(tensor.shape) <= _PARAMETER_SIZE


def _with_input(node: Node, place: int, tensor: Tensor) -> Node:
    return replace(node, inputs=[*node.inputs[:place], tensor, *node.inputs[place + 1 :]])


def _operand(node: Node, place: int) -> str:
    names = _OPERANDS.get(node.op, ())
    return f"its {names[place - 1]}" if 0 < place <= len(names) else f"input {place}"


def _shown(value: float) -> str:
    return str(value).lower() if isinstance(value, bool) else f"{value:g}"
