"""Ops that run a graph of their own, which arrives as a function."""

from collections.abc import Callable, Sequence
from itertools import count
from typing import TypeAlias

import numpy as np
import onnx
import torch
from torch import Tensor

from outboard.wire.tensors import numpy_dtype
from outboard_workers.interchange.graph import Node
from outboard_workers.interchange.values import spec_of
from outboard_workers.pytorch.base.arrays import to_torch
from outboard_workers.pytorch.onnx.ops.registry import Ints, op

Body: TypeAlias = Callable[[Sequence[Tensor]], list[Tensor]]


@op("If")
def branch(condition: bool, *, then_branch: Body, else_branch: Body) -> list[Tensor]:
    return (then_branch if condition else else_branch)(())


@op("Loop")
def loop(
    most: int | None = None,
    condition: bool | None = None,
    *initial: Tensor,
    body: Body,
    node: Node,
    device: torch.device,
) -> list[Tensor]:
    going, states, steps = torch.tensor(condition is not False, device=device), list(initial), []
    for index in count() if most is None else range(most):
        if not going:
            break
        going, *results = body([torch.tensor(index, device=device), going, *states])
        states = results[: len(states)]
        steps.append(results[len(states) :])
    declared = node.attributes["body"].output[1 + len(states) :]
    if not (steps or all(spec_of(each).dtype for each in declared)):  # Then a trial shows them.
        rows = body([torch.tensor(0, device=device), going, *states])[1 + len(states) :]
        return [*states, *(row.new_zeros(0, *row.shape) for row in rows)]
    return [*states, *_stacked(steps, declared, device)]


@op("Scan")
def scan(
    *inputs: Tensor,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Ints = (),
    scan_input_directions: Ints = (),
    scan_output_axes: Ints = (),
    scan_output_directions: Ints = (),
    node: Node,
    device: torch.device,
) -> list[Tensor]:
    states, sequences, steps = list(inputs[:-num_scan_inputs]), list(inputs[-num_scan_inputs:]), []
    for at, axis in enumerate(scan_input_axes):
        sequences[at] = sequences[at].movedim(axis, 0)
    for elements in zip(*_directed(sequences, scan_input_directions), strict=True):
        results = body([*states, *elements])
        states = results[: len(states)]
        steps.append(results[len(states) :])
    declared = node.attributes["body"].output[len(states) :]
    stacks = _directed(_stacked(steps, declared, device), scan_output_directions)
    for at, axis in enumerate(scan_output_axes):
        stacks[at] = stacks[at].movedim(0, axis)
    return [*states, *stacks]


def _directed(sequences: Sequence[Tensor], backward: Ints) -> list[Tensor]:
    return [x.flip(0) if backward and backward[at] else x for at, x in enumerate(sequences)]


def _stacked(
    steps: Sequence[Sequence[Tensor]], declared: Sequence[onnx.ValueInfoProto], device: torch.device
) -> list[Tensor]:
    """After no steps, the body's declarations tell the results' types and shapes."""
    if steps:
        return [torch.stack(column) for column in zip(*steps, strict=True)]
    return [
        to_torch(np.zeros([0, *(max(n, 0) for n in spec.shape)], dtype)).to(device)
        for spec in map(spec_of, declared)
        for dtype in [numpy_dtype(spec.dtype) if spec.dtype else np.float32]
    ]
