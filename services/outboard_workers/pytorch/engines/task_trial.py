"""Exports a task model's network for onnxruntime, checks that on real inputs, and times both."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch

from outboard.errors import ConversionDivergedError, OutboardError
from outboard.v1.publish_pb2 import ModelSettings
from outboard_workers.core.runtime.agreement import TOLERANCE, compare
from outboard_workers.core.runtime.operations import failing_as
from outboard_workers.pytorch.base.arrays import to_value
from outboard_workers.pytorch.base.devices import GPUS
from outboard_workers.pytorch.engines import shared_weights, trial
from outboard_workers.pytorch.engines.choice import Choice
from outboard_workers.pytorch.engines.tasks import onnx_network
from outboard_workers.pytorch.model.modules import Exported
from outboard_workers.pytorch.onnx import exporter
from outboard_workers.pytorch.tasks.task import Arrays, Network, Task

#: For each answer. With eager PyTorch's own rounding, it stays within 1e-4 of the pipelines'.
_ABSOLUTE, _RELATIVE = 5e-5, 2e-6
#: It has Attention and Gelu as single ops, which saves MiniLM a tenth of its time on long text.
_FUSED_OPSET = 23


class _Network(torch.nn.Module):
    def __init__(self, task: Task) -> None:
        super().__init__()
        self.module, self._forward = task.module, task.forward

    def forward(self, encoded: Mapping[str, torch.Tensor]) -> torch.Tensor:
        return self._forward(encoded)


def run(task: Task, settings: ModelSettings, path: Path) -> Choice:
    """Leaves the exported file at ``path``. Raises unless that gives the model's answers."""
    examples = task.examples()
    graph, tokens = _traced(task, list(map(task.encode, examples))), settings.max_batch_tokens

    def checked(opset: int) -> tuple[Network, float]:
        exporter.write(graph, task.device, (), path, opset=opset)
        network = onnx_network(path, task, settings)
        with GPUS.full_precision():
            return network, max(_difference(task, network, each) for each in examples)

    try:
        network, worst = checked(_FUSED_OPSET)
    except OutboardError:  # onnxruntime's Attention does not take every kind of mask.
        network, worst = checked(exporter.OPSET)
    shared_weights.remove(path, task.module)
    return trial.decide(
        settings,
        f"its outputs are within {worst:.1g} of eager PyTorch's at {len(examples)} input sizes",
        [partial(task.values, examples[0], tokens, each) for each in (None, network)],
        f"{len(next(iter(examples[0].values())))} rows",
    )


def _traced(task: Task, samples: Sequence[Arrays]) -> Exported:
    """An axis is dynamic if the samples differ in it."""
    encoded = {name: to_value(x, task.device) for name, x in samples[0].items()}
    dynamic = {
        name: {
            axis: torch.export.Dim.DYNAMIC
            for axis in range(x.ndim)
            if len({each[name].shape[axis] for each in samples}) > 1
        }
        for name, x in encoded.items()
    }
    program = torch.export.export(_Network(task), (encoded,), dynamic_shapes=(dynamic,))
    graph = Exported(program, under_autocast=False)
    for spec, name in zip(graph.inputs, encoded, strict=True):
        spec.name = name
    return graph


def _difference(task: Task, network: Network, inputs: Arrays) -> float:
    wanted = task.values(inputs).values
    with failing_as(ConversionDivergedError, "the exported model failed"):
        got = task.values(inputs, network=network).values
    worst = compare(task.head.raw, [wanted], [got]).difference
    answers = zip(task.head.answers(got), task.head.answers(wanted), strict=True)
    if not worst <= TOLERANCE or not all(
        np.allclose(*pair, _RELATIVE, _ABSOLUTE) for pair in answers if pair[0].dtype.kind == "f"
    ):
        raise ConversionDivergedError(
            f"the exported model's {task.head.raw!r} differs from eager PyTorch's by {worst:.3g} "
            "of its largest value, which would change its answers"
        )
    return worst
