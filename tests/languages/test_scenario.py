"""Each language's example does the same six jobs as Python, and must print the same numbers."""

import os
import subprocess

import numpy as np
import pytest

import outboard
from outboard.caffe import schema
from outboard.pytorch import SGD, layers
from tests.languages.conftest import TOKEN
from tests.languages.puppet import program
from tests.support import shared

MODEL = "tflite/models/deeplabv3_dm05_uint8.tflite"
X = np.float32([[0.5, -1, 2, 0.25], [1.5, 0, -0.75, 1], [-2, 0.5, 1, -0.5]])
Y = np.int64([0, 2, 1])


def train(torch, model):
    optimizer = torch.optimizer(model, SGD(lr=0.1, momentum=0.9))

    def two_steps():
        for _ in range(2):
            yield "step", optimizer.get_lr(), optimizer.train_step(X, Y, loss="cross_entropy").loss

    yield from two_steps()
    clone = optimizer.options().clone()
    clone.set_lr(0.05)
    clone.nesterov = True
    yield "clone", clone.get_lr(), clone.momentum
    yield from two_steps()
    optimizer.set_options(clone)
    yield from two_steps()
    optimizer.set_lr(0.01)
    yield from two_steps()


def stash_mode(torch, model):
    with torch.mode("trace") as trace:
        model.run(X)
        with torch.stash_mode() as guard:
            yield "stashed", f"MODE_KIND_{guard.mode.kind.upper()}"
            model.run(X)
        yield "output", *model.run(X)["output"].flat
    yield "traced", *(op.name for op in trace.report().ops)


def wait_for_event(tensorflow):
    for device in tensorflow.devices():
        yield "device", device.name, device.gpu_id
    stream = tensorflow.stream("CPU:0")
    pending = stream.op("Softmax", X)
    event = stream.record()
    event.wait()
    yield "event", event.query().done
    yield "softmax", *pending.numpy().flat


def partition(tflite):
    subsets = tflite.load(shared(MODEL)).partition(delegate="xnnpack").subsets
    assert {subset.type for subset in subsets} == {1, 2}
    for subset in subsets:
        yield "subset", int(subset.type), "nodes", *subset.nodes
        yield "inputs", *subset.input_tensors, "outputs", *subset.output_tensors


def edit_batch_norm(caffe):
    text = "use_global_stats: true moving_average_fraction: 0.9"
    edited = caffe.message("BatchNormParameter", text)
    edited.set({"eps": 0.001})
    edited.clear("moving_average_fraction")
    message = schema.BatchNormParameter.FromString(edited.serialize())
    for label, field in (("eps", "eps"), ("fraction", "moving_average_fraction")):
        yield label, message.HasField(field), np.float32(getattr(message, field))
    yield "bytes", message.ByteSize()


@pytest.fixture(scope="session")
def pythons_lines(served):
    with connect(served) as ob:
        ob.pytorch.seed(7)
        hidden = [layers.Linear(out_features=8), layers.Activation(name="relu")]
        model = ob.pytorch.build(4, [*hidden, layers.Linear(out_features=3)])
        return [
            *train(ob.pytorch, model),
            *stash_mode(ob.pytorch, model),
            *wait_for_event(ob.tensorflow),
            *partition(ob.tflite),
            *edit_batch_norm(ob.caffe),
        ]


def read_like(value, word):
    """Languages print one number with different digits, which parse to the same bits."""
    return {"true": True, "false": False}[word] if isinstance(value, bool) else type(value)(word)


def connect(served):
    return outboard.connect(**{name: each.address for name, each in served.items()}, token=TOKEN)


def open_leases(served):
    with connect(served) as ob:
        return [getattr(ob, name).status().leases for name in served]


def test_the_scenario_gets_pythons_numbers_exactly(language, served, variables, pythons_lines):
    before = open_leases(served)
    printed = subprocess.check_output(
        [*program(language, "scenario"), shared(MODEL)], env=os.environ | variables, text=True
    )
    lines = [line.split() for line in printed.translate(str.maketrans("[],", "   ")).splitlines()]
    for words, expected in zip(lines, pythons_lines, strict=True):
        assert tuple(read_like(*pair) for pair in zip(expected, words, strict=True)) == expected
    assert open_leases(served) == before
