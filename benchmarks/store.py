"""Whether published models cost in proportion: each one's share at ten times as many."""

import tempfile
import time
from collections.abc import Iterator

import flatbuffers
import numpy as np
import psutil
from ai_edge_litert import schema_py_generated as schema

import outboard
from benchmarks.harness import Row, duration, growth, proportional_bytes, tcp_worker

_FEW = 20


def store() -> Iterator[Row]:
    small, large = (np.median([_cost(n) for _ in range(3)], 0) for n in (_FEW, 10 * _FEW))
    work = f"{10 * _FEW} published models over {_FEW}"
    yield from growth(work, small, large)
    yield Row(
        f"A new replica's first answer, with {work}",
        f"{duration(large[2])} against {duration(small[2])}",
        large[2] / small[2],
    )


def _cost(count: int) -> tuple[float, int, float]:
    """The seconds to publish them, the bytes that the worker gained, and the seconds to restart."""
    with tempfile.TemporaryDirectory() as folder:
        flags = ("--store", folder, "--models-memory", "1T")
        with (
            tcp_worker("tflite", *flags) as worker,
            outboard.connect(tflite=worker.address, token=worker.token) as ob,
        ):
            models = [ob.tflite.load(_negation(f"model {number}")) for number in range(count)]
            front = psutil.Process(ob.tflite.status().front_pid)
            before, start = proportional_bytes(front), time.perf_counter()
            for number, model in enumerate(models):
                model.publish(str(number))
            seconds, gained = time.perf_counter() - start, proportional_bytes(front) - before
        start = time.perf_counter()
        with (
            tcp_worker("tflite", *flags) as worker,
            outboard.connect(tflite=worker.address, token=worker.token) as ob,
        ):
            ob.tflite.published(str(count - 1)).run(np.ones(1, np.float32))
            return seconds, gained, time.perf_counter() - start


def _negation(description: str) -> bytes:
    negate = schema.BuiltinOperator.NEG
    graph = schema.SubGraphT(
        tensors=[schema.TensorT(shape=[1]), schema.TensorT(shape=[1])],
        inputs=[0],
        outputs=[1],
        operators=[schema.OperatorT(inputs=[0], outputs=[1])],
    )
    model = schema.ModelT(
        version=3,
        operatorCodes=[schema.OperatorCodeT(deprecatedBuiltinCode=negate, builtinCode=negate)],
        subgraphs=[graph],
        description=description,
        buffers=[schema.BufferT()],
    )
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())
