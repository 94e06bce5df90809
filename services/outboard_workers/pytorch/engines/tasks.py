"""A published task model. Its network is run by PyTorch, or by onnxruntime."""

import json
from collections.abc import Sequence
from pathlib import Path

from outboard.v1.publish_pb2 import ModelSettings
from outboard.v1.tensor_pb2 import DATA_TYPE_INT32, TensorSpec
from outboard.wire.tensors import Array
from outboard_workers.core.common.optional_inputs import expected_inputs
from outboard_workers.core.runtime.servable import State
from outboard_workers.pytorch.engines import EAGER, ONNXRUNTIME
from outboard_workers.pytorch.tasks.task import Arrays, Network, Task

#: Each row's count, for the protocols that report usage. A reply has it only on request.
_TOKENS = TensorSpec(name="tokens", dtype=DATA_TYPE_INT32, shape=[-1], optional=True)


class PublishedTask:
    stateful = False

    def __init__(self, task: Task, settings: ModelSettings, exported: Path | None = None) -> None:
        self._task, self._tokens = task, settings.max_batch_tokens
        self._network = onnx_network(exported, task, settings) if exported else None
        self.batch_size = task.batch_size
        self.inputs = task.inputs
        self.outputs = [*task.outputs, *([_TOKENS] if task.counts_tokens else [])]
        self.properties = {
            "engine": ONNXRUNTIME if exported else EAGER,
            "task": task.name,
            **task.properties,
        }
        if task.head.labels:
            self.properties["labels"] = json.dumps(task.head.labels, ensure_ascii=False)
        if task.source:
            self.properties["source"] = task.source
        self._required = [spec.name for spec in task.inputs if not spec.optional]

    def warm_up(self) -> None:
        for _ in range(2):
            self.answer(self._task.examples()[0])

    def infer(
        self, inputs: Sequence[Array], state: State | None = None, names: Sequence[str] = ()
    ) -> Sequence[Array]:
        keys = [s.name for s in expected_inputs(self.inputs, names)] if names else self._required
        return self.answer(dict(zip(keys, inputs, strict=True)))

    def answer(self, inputs: Arrays) -> list[Array]:
        self._task.check(inputs)
        values, tokens = self._task.values(inputs, self._tokens, self._network)
        return [*self._task.head.answers(values), *([tokens] if self._task.counts_tokens else [])]


def onnx_network(path: Path, task: Task, settings: ModelSettings) -> Network:
    from outboard_workers.pytorch.engines.onnx_session import open_on

    session = open_on(task.device, path, settings.threads)
    names = [value.name for value in session.get_inputs()]

    def run(encoded: Arrays) -> Array:
        values: Array = session.run(None, {name: encoded[name] for name in names})[0]
        return values

    return run
