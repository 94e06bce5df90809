"""SELECT, as attention masks use it, with no booleans in the middle of the model."""

import numpy as np

from outboard_workers.litert.formats.editable import Node, Tensor, options
from outboard_workers.tflite.rewrites.builder import Builder, broadcast, require, sizes
from outboard_workers.tflite.rewrites.registry import rewrite

_LARGEST = float(np.finfo(np.float32).max)


@rewrite("SELECT", "SELECT_V2")
def softmax_without_nan(node: Node, b: Builder) -> Tensor:
    """PyTorch's attention turns a softmax's NaNs into zeros. They come from rows that are wholly
    masked with -inf, so those rows are raised to 0 before it, and multiplied by 0 after it."""
    is_nan, zero, x = node.operands
    require(b.producer(is_nan, "NOT_EQUAL").operands == [x, x] and not b.values(zero).any())
    softmax = b.producer(x, "SOFTMAX")
    (scores,) = softmax.operands
    require(scores.dtype == "float32")
    top = b.reduce("REDUCE_MAX", scores, len(scores.shape) - 1)
    # Halved first, so that the lowest finite score still comes out above 1.
    lifted = b.binary("ADD", b.binary("MUL", top, 0.5), _LARGEST * 0.75)
    unmasked = b.binary("MINIMUM", b.binary("MAXIMUM", lifted, 0), 1)
    floor = b.add("LOG", [b.binary("SUB", b.constant(1, "float32"), unmasked)])  # -inf, or 0.
    result = b.add("SOFTMAX", [b.binary("MAXIMUM", scores, floor)], None, softmax.options)
    return b.binary("MUL", result, unmasked)


@rewrite("SELECT", "SELECT_V2")
def select_as_clamp(node: Node, b: Builder) -> Tensor:
    """Bounds that meet at a constant, or are infinite, replace a value or let it through. They
    depend on the mask alone, so the CPU can make them before the delegate starts."""
    mask, chosen, other = node.operands
    require(chosen.dtype == "float32" and not (chosen.is_constant and other.is_constant))
    require(node.op == "SELECT_V2" or mask.shape == chosen.shape)
    # A SELECT often guards a division or a logarithm, whose NaN a MAXIMUM may let through.
    require(not (b.may_be_nan(chosen) or b.may_be_nan(other)))
    if chosen.is_constant:
        return _filled(b, other, mask, chosen, where=True)
    if other.is_constant:
        return _filled(b, chosen, mask, other, where=False)
    lowest = b.constant(-np.inf, "float32")
    first = _filled(b, chosen, mask, lowest, where=False)
    return b.binary("MAXIMUM", first, _filled(b, other, mask, lowest, where=True))


def _filled(b: Builder, x: Tensor, mask: Tensor, fill: Tensor, where: bool) -> Tensor:
    for op, infinity in (("MAXIMUM", -np.inf), ("MINIMUM", np.inf)):
        branches = [fill, b.constant(infinity, "float32")][:: 1 if where else -1]
        if mask.is_constant:
            bound = b.constant(np.where(*map(b.values, (mask, *branches))), "float32")
        else:
            dims = broadcast(sizes(mask), sizes(fill))
            bound = b.add(
                "SELECT_V2", [mask, *branches], dims, options("SelectV2"), dtype="float32"
            )
            b.for_cpu.append(b.nodes[-1])
        x = b.binary(op, x, bound)
    return x
