"""Runs the float model on samples, to find the range that each activation needs."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from outboard_workers.core.runtime.agreement import Values
from outboard_workers.litert.formats import packing
from outboard_workers.litert.formats.editable import EditableModel, Node, Subgraph, Tensor
from outboard_workers.litert.quantization.kernels import KERNELS, SATURATION, WEIGHTED, Scale
from outboard_workers.litert.quantization.layers import (
    has_weights,
    is_activation,
    is_float_constant,
)
from outboard_workers.litert.quantization.moments import Moments
from outboard_workers.litert.runner import Runner

Range: TypeAlias = tuple[float, float]

_EVERYTHING = (-math.inf, math.inf)
#: Fewer values of each channel than this, as after a pooling, do not show its whole range.
_ENOUGH_VALUES = 4096
#: A larger value stands for infinity.
_UNBOUNDED = 1e30
#: A mask adds this much or more to the scores that it hides. BERT's first one added -10,000.
_MASKING = 1e3
_MASKED_OPS = ("SOFTMAX", "LOG_SOFTMAX", "REDUCE_MAX", "REDUCE_MIN")
_MASKING_OPS = ("ADD", "SUB", "MUL", "DIV", "SELECT", "SELECT_V2", "MAXIMUM", "MINIMUM", "CAST")
#: Clipping the input of one of these clips its result to the same range, and does nothing else.
_ORDER_KEEPING = ("MAX_POOL_2D", "RESHAPE", "TRANSPOSE")


@dataclass
class Calibration:
    ranges: dict[Tensor, Range] = field(default_factory=dict)
    moments: dict[Node, Moments] = field(default_factory=dict)
    #: The nodes that no integer scale can serve, such as those that apply an attention mask.
    unbounded: set[Node] = field(default_factory=set)
    #: Inputs that held one value throughout, such as a state that was always zero.
    idle: list[str] = field(default_factory=list)


def calibrate(
    model: EditableModel,
    index: int,
    signature: str,
    samples: Sequence[Values],
    between: Callable[[], None],
) -> Calibration:
    """Of subgraph ``index``, which the signature runs."""
    graph, observed = model.subgraphs[index], model.copy()
    activations = list(filter(is_activation, dict.fromkeys((*graph.inputs, *graph.producers()))))
    # As outputs, since the interpreter's own way to keep tensors turns its fast kernels off.
    shown = {*graph.inputs, *graph.outputs}
    observed.subgraphs[index].outputs += (each for each in activations if each not in shown)
    runner = Runner(packing.pack(observed), signature)
    order = {tensor: number for number, tensor in enumerate(observed.subgraphs[index].tensors())}
    numbers = {tensor: order[tensor] for tensor in activations}
    moments = {n: Moments(n) for n in graph.nodes if has_weights(n) and n.op != "TRANSPOSE_CONV"}
    extremes: defaultdict[Tensor, list[Range]] = defaultdict(list)
    readers, counts = graph.readers(), Counter[Tensor]()
    for sample in samples:
        between()
        runner.run_real(sample)
        for tensor, number in numbers.items():
            if (values := runner.tensor(number)).size:
                extremes[tensor].append((values.min(), values.max()))
                counts[tensor] += math.prod(values.shape[:-1])
                for node in filter(moments.__contains__, readers[tensor]):
                    with np.errstate(all="ignore"):
                        moments[node].add(values)
    seen = dict.fromkeys(filter(is_activation, graph.tensors()), _EVERYTHING)  # Variables stay so.
    seen |= {tensor: _hull(extremes[tensor]) for tensor in numbers}
    for tensor in filter(is_float_constant, graph.tensors()):
        seen[tensor] = _hull([(tensor.array.min(), tensor.array.max())])
    rare = (tensor for tensor, count in counts.items() if count < _ENOUGH_VALUES)
    ranges = _needed(graph, seen | {tensor: _with_headroom(extremes[tensor]) for tensor in rare})
    unbounded = {*_masking(graph, seen), *(n for n in graph.nodes if _is_unbounded(n, ranges))}
    idle = [
        tensor.name
        for tensor in filter(is_activation, graph.inputs)
        if seen[tensor][0] == seen[tensor][1] and not unbounded.issuperset(readers[tensor])
    ]
    return Calibration(ranges, moments, unbounded, idle)


def _hull(ranges: Sequence[Range]) -> Range:
    lows, highs = np.array(ranges or [(0, 0)], np.float64).T
    low, high = float(lows.min()), float(highs.max())
    return _EVERYTHING if math.isnan(low + high) else (low, high)


def _with_headroom(extremes: Sequence[Range]) -> Range:
    """The further the samples' extremes are from each other, the further the next may be."""
    low, high = _hull(extremes)
    if math.isinf(high - low):
        return low, high
    usual_low, usual_high = map(float, np.median(np.array(extremes, np.float64), 0))
    floor = 0 if low >= 0 else -math.inf
    return max(low - (usual_low - low), floor), high + (high - usual_high)


def _needed(graph: Subgraph, seen: dict[Tensor, Range]) -> dict[Tensor, Range]:
    """The part of each range that some reader can tell apart, which leaves finer steps for it."""
    needed, producers = dict(seen), graph.producers()
    wanted: defaultdict[Tensor, list[Range]] = defaultdict(list)
    for tensor in graph.outputs:
        wanted[tensor].append(_EVERYTHING)
    for node in reversed(graph.nodes):
        for tensor in filter(seen.__contains__, node.outputs):
            needed[tensor] = _clipped(seen[tensor], wanted[tensor])
        for tensor in filter(seen.__contains__, node.operands):
            if node.op in _ORDER_KEEPING or node.op == "PADV2":
                wanted[tensor].append(needed[node.outputs[0]])
            elif node.op == "MUL" and _is_silu(node, tensor, producers):
                wanted[tensor].append((SATURATION["LOGISTIC"][0], math.inf))
            elif node.op != "SHAPE":
                wanted[tensor].append(SATURATION.get(node.op, _EVERYTHING))
    for tensor in filter(is_float_constant, seen):
        needed[tensor] = _clipped(seen[tensor], wanted[tensor])
    return needed


def _clipped(seen: Range, wanted: Sequence[Range]) -> Range:
    low = min((each[0] for each in wanted), default=-math.inf)
    high = max((each[1] for each in wanted), default=math.inf)
    return min(max(seen[0], low), high), min(max(seen[1], low), high)


def _is_silu(product: Node, factor: Tensor, producers: dict[Tensor, Node]) -> bool:
    gates = (producers.get(each) for each in product.operands)
    return any(gate and gate.op == "LOGISTIC" and gate.inputs == [factor] for gate in gates)


def _is_unbounded(node: Node, ranges: dict[Tensor, Range]) -> bool:
    ends = (end for tensor in (*node.operands, *node.outputs) for end in ranges.get(tensor, ()))
    return any(abs(end) > _UNBOUNDED for end in ends)


def _masking(graph: Subgraph, seen: dict[Tensor, Range]) -> Iterator[Node]:
    """The nodes from a mask to its softmax. A scale that spans the mask rounds all scores to one.

    The graph tells, and not only the ranges, since samples with no padding show no mask.
    """
    producers = graph.producers()

    def masks(tensor: Tensor) -> bool:
        low, high = seen.get(tensor, (0, 1))
        is_idle_input = tensor in graph.inputs and low == high
        return is_idle_input or low <= -_MASKING or (tensor.is_constant and high >= _MASKING)

    for last in graph.nodes:
        if last.op in _MASKED_OPS:
            region = [last]
            for node in region:  # The list grows as it is walked.
                makers = dict.fromkeys(map(producers.get, filter(is_activation, node.operands)))
                region += (n for n in makers if n and n not in region and _can_mask(n))
            if len(region) > 1 and any(masks(t) for node in region for t in node.operands):
                yield from region


def _can_mask(node: Node) -> bool:
    moves = node.op in KERNELS and KERNELS[node.op].scale != Scale.OWN
    return node.op in _MASKING_OPS or (moves and node.op not in WEIGHTED)
