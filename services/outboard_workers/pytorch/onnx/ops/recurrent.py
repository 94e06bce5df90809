"""LSTM, GRU and RNN, one step after another, so that gradients reach the weights as stored."""

from typing import Unpack

import torch
from torch import Tensor

from outboard_workers.interchange.graph import Node
from outboard_workers.interchange.recurrent import Attributes, Cell, Primitives, cells, obstacle
from outboard_workers.pytorch.onnx.ops.registry import op

_PRIMITIVES = Primitives(
    linear=torch.nn.functional.linear,
    split=lambda x, parts: x.chunk(parts, -1),
    clip=torch.clamp,
    where=torch.where,
    sigmoid=torch.sigmoid,
    tanh=torch.tanh,
    relu=torch.relu,
    exp=torch.exp,
    log=torch.log,
)


@op("LSTM", "GRU", "RNN", check=obstacle)
def recurrent(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    cell_state: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    node: Node,
    **attributes: Unpack[Attributes],
) -> list[Tensor]:
    if x.ndim != 3:
        raise ValueError(f"it takes a tensor of rank 3, not one of shape {list(x.shape)}")
    batch_first = attributes["layout"]
    x = x.transpose(0, 1) if batch_first else x
    given = [hidden, cell_state] if node.op == "LSTM" else [hidden]
    layers = []
    for at, cell in enumerate(cells(node.op, attributes, _PRIMITIVES, [w, r, bias, peepholes])):
        zeros = x.new_zeros(x.shape[1], cell.hidden_size)
        states = [zeros if each is None else each.select(batch_first, at) for each in given]
        layers.append(_run(cell, x, states, lengths))
    y, *last = zip(*layers, strict=True)
    outputs = torch.stack(y, 1)
    return [
        outputs.permute(2, 0, 1, 3) if batch_first else outputs,
        *(torch.stack(each, batch_first) for each in last),
    ]


def _run(cell: Cell, x: Tensor, states: list[Tensor], lengths: Tensor | None) -> list[Tensor]:
    """The output of every step, and the last states."""
    order, outputs = -1 if cell.backward else 1, []
    for index, projected in list(enumerate(cell.project(x).unbind()))[::order]:
        running = None if lengths is None else index < lengths[:, None]
        states, output = cell.step(projected, states, running)
        outputs.append(output)
    if lengths is not None:  # As in onnxruntime, an empty sequence ends in zeros.
        states = [torch.where(lengths[:, None] > 0, each, 0.0) for each in states]
    return [torch.stack(outputs[::order]), *states]
