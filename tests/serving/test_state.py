"""One caller's data never reaches another's answer: through a model's state, or through a batch."""

import io
import warnings

import numpy as np
import pytest
import torch
from torch import nn

from outboard.v1.publish_pb2 import ModelSettings
from outboard.v1.tensor_pb2 import DATA_TYPE_FLOAT32, DATA_TYPE_INT64, TensorSpec
from outboard.wire import tensors
from outboard_workers.pytorch.model.state import ModuleState
from outboard_workers.serving.runtime.batching import why_not_batched
from tests.pytorch.conftest import exported
from tests.serving.conftest import states
from tests.support import fails, shared


class Total(nn.Module):
    """Each kind answers with 100 plus the sum of all its inputs so far."""

    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.full((2,), 100.0))

    def forward(self, x):
        with torch.no_grad():
            self.total[:1] += x.sum()
            return self.total[:1].clone()


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.last, self.earlier = torch.tensor([100.0]), [0.0]

    def forward(self, x):
        self.earlier.append(float(self.last))
        self.last = x
        return x + sum(self.earlier)


def scripted(module):
    with warnings.catch_warnings(action="ignore"):
        torch.jit.save(torch.jit.script(module), saved := io.BytesIO())
    return saved.getvalue()


@pytest.fixture(scope="module")
def saved_model(tmp_path_factory):
    import tensorflow as tf

    module, spec = tf.Module(), tf.TensorSpec([1], tf.float32, "x")
    module.total = tf.Variable([100.0])
    functions = {"add": lambda x: {"y": module.total.assign_add(x)}, "negate": lambda x: {"y": -x}}
    signatures = {k: tf.function(f).get_concrete_function(spec) for k, f in functions.items()}
    tf.saved_model.save(module, str(folder := tmp_path_factory.mktemp("total")), signatures)
    return folder, tf.lite.TFLiteConverter.from_saved_model(str(folder)).convert()


def run(model, x, **step):
    (result,) = model.run(np.float32([x]), **step).values()
    return result.item()


@pytest.mark.parametrize("kind", ["exported", "buffer", "attributes", "tensorflow", "tflite"])
def test_each_sequence_has_its_own_state_and_any_other_call_a_fresh_one(ob, name, kind, request):
    settings = {"inputs": {"x": {"dtype": "float32", "shape": [1]}}, "instances": 2}
    if kind == "exported":
        loaded = ob.pytorch.load(exported(Total(), torch.ones(2)))
    elif kind == "buffer":
        loaded = ob.pytorch.load(scripted(Total()))
    elif kind == "attributes":
        loaded = ob.pytorch.load(scripted(Remembering()))
    else:
        loaded = getattr(ob, kind).load(request.getfixturevalue("saved_model")[kind == "tflite"])
        assert run(loaded.publish(name, signature="negate"), 3, sequence_id=9) == -3  # No state.
        with fails("INVALID_ARGUMENT", "no signature 'other'"):
            loaded.publish(name, signature="other")
        settings = {"signature": "add"}
    model = loaded.publish(name, **settings)
    totals = dict.fromkeys([1, 2, "1", "b"], 100)
    for position, sequence in enumerate([*totals] * 3, 1):
        totals[sequence] += position
        step = {"sequence_start": position <= 4, "sequence_end": position > 8}
        assert run(model, position, sequence_id=sequence, **step) == totals[sequence]
        assert run(model, 5) == 105
    with fails("INVALID_ARGUMENT", "sequence 1 is not open"):
        run(model, 1, sequence_id=1)


def test_a_tflite_lstm_answers_as_on_a_new_lease(ob, name):
    loaded = ob.tflite.load(shared("tflite/models/mnist_lstm_float.tflite"))
    model = loaded.publish(name)
    x = np.random.default_rng(0).random(loaded.inputs[0].shape, "float32")
    first, second = loaded.run(x), loaded.run(x)
    assert str(first) != str(second)
    for step, want in [({"sequence_start": True}, first), ({}, second)]:
        np.testing.assert_equal(model.run(x, sequence_id=1, **step), want)
        np.testing.assert_equal(model.run(x), first)


def test_sequences_are_bounded_and_one_that_is_lost_says_so(ob, name):
    loaded = ob.pytorch.load(scripted(Remembering()))
    model = loaded.publish(name, max_sequences=1)
    assert run(model, 1, sequence_id=1, sequence_start=True) == 101
    with fails("LIMIT_EXCEEDED", "max_sequences"):
        run(model, 1, sequence_id=2, sequence_start=True)
    with fails("INVALID_ARGUMENT", "need a sequence_id"):
        run(model, 1, sequence_start=True)
    model.run(np.float32([1, 2]), sequence_id=1)
    for reason in ("EXECUTION_FAILED", "INVALID_ARGUMENT"):
        with fails(reason):
            run(model, 1, sequence_id=1)
    model = loaded.publish(name, max_sequences=1, sequence_idle_seconds=1e-6)
    for sequence in (1, 2):
        assert run(model, 1, sequence_id=sequence, sequence_start=True) == 101
    with fails("INVALID_ARGUMENT", "was idle"):
        run(model, 1, sequence_id=2)


def test_a_rollback_brings_back_no_stale_state(ob, name):
    loaded, live = ob.pytorch.load(scripted(Total())), ob.pytorch.published(name)
    first = loaded.publish(name)
    assert run(live, 1, sequence_id="moves", sequence_start=True) == 101
    assert run(first, 1, sequence_id="stays", sequence_start=True) == 101
    loaded.publish(name)
    assert run(live, 20, sequence_id="moves", sequence_start=True) == 120
    live.rollback()
    with fails("INVALID_ARGUMENT", "is not open"):
        run(live, 1, sequence_id="moves")
    assert run(first, 1, sequence_id="stays") == 102
    assert run(live, 1, sequence_id="moves", sequence_start=True) == 101
    live.remove(2)
    assert run(live, 1, sequence_id="moves") == 102


def test_operators_that_work_in_place_on_activations_are_no_state():
    net = nn.Sequential(nn.Conv2d(1, 2, 1), nn.BatchNorm2d(2), nn.ReLU(inplace=True)).eval()
    x = torch.ones(2, 1, 2, 2)
    with warnings.catch_warnings(action="ignore"):
        modules = [
            torch.jit.script(net),
            torch.jit.trace(net, x),
            torch.export.export(net, (x,)).module(),
        ]
    assert not any(map(ModuleState, modules))


class Function:
    stateful = False
    outputs = (TensorSpec(name="y"),)

    def __init__(self, function):
        self.infer = lambda inputs: [function(*inputs)]


@pytest.mark.parametrize("most", [2, 32])
@pytest.mark.parametrize("dtype", [DATA_TYPE_FLOAT32, DATA_TYPE_INT64], ids=tensors.dtype_name)
@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: np.tanh(x @ np.ones((x.shape[1], 5), "float32")), ""),
        (lambda x: x.argmax(1), ""),
        (lambda x: np.multiply(x, 2, out=x), ""),
        (lambda x: x - x.mean(0), "depends on"),
        (lambda x: x + 1e-4 * x.sum(0), "depends on"),
        (lambda x: x / (1 + x.max()), "depends on"),
        (lambda x: np.sort(x, 0), "depends on"),
        (lambda x: x.cumsum(0), "depends on"),
        (lambda x: x[::-1], "depends on"),
        (lambda x: x * len(x), "depends on"),
        (lambda x: np.c_[np.arange(len(x)), x], "depends on"),
        (lambda x: x[x.max(1) > 0.5], "a row for each row"),
        (lambda x: x.reshape(1, x.shape[1]), "fails on"),
        (lambda x: x[5], "no random inputs"),
    ],
)
def test_only_independent_rows_pass(function, cause, dtype, most):
    specs = [TensorSpec(name="x", dtype=dtype, shape=[-1, -1])]
    why = why_not_batched(Function(function), specs, ModelSettings(max_batch_size=most))
    assert cause in why
    assert bool(why) == bool(cause)


class Centred(nn.Module):
    def forward(self, x):
        return x - x.mean(0)


def test_a_model_whose_rows_mix_is_served_without_batching(ob, name, threads):
    loaded = ob.pytorch.load(exported(Centred(), torch.ones(2)))
    with pytest.warns(match="not batched, because a row of output 'output' depends"):
        model = loaded.publish(name, max_batch_size=2, max_wait_ms=60_000)
    assert list(threads.map(lambda x: run(model, x), (1, 100))) == [0, 0]
    assert "not batched" in states(ob.pytorch)[name, "1"][1]
