"""Ops that run a graph of their own, which arrives as a function."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from outboard_workers.pytorch.onnx.ops.registry import Ints, op

Body: TypeAlias = Callable[[Sequence[Tensor]], list[Tensor]]


@op("If")
def branch(condition: bool, *, then_branch: Body, else_branch: Body) -> list[Tensor]:
    return (then_branch if condition else else_branch)(())


@op("Scan")
def scan(
    *inputs: Tensor,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Ints = (),
    scan_output_axes: Ints = (),
) -> list[Tensor]:
    states, sequences = list(inputs[:-num_scan_inputs]), inputs[-num_scan_inputs:]
    axes, steps = scan_input_axes or [0] * num_scan_inputs, []
    for elements in zip(*map(torch.unbind, sequences, axes), strict=True):
        results = body([*states, *elements])
        states = results[: len(states)]
        steps.append(results[len(states) :])
    columns = list(zip(*steps, strict=True))
    return [*states, *map(torch.stack, columns, scan_output_axes or [0] * len(columns))]
