"""The setting `engine`, against eager PyTorch."""

import io
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

from outboard.errors import UnsupportedError
from outboard.v1.publish_pb2 import ModelSettings
from outboard.v1.tensor_pb2 import TensorSpec
from outboard_workers.pytorch.engines.sizes import varied_shapes
from tests.pytorch.conftest import exported
from tests.pytorch.onnx_models import assert_close, noise
from tests.serving.conftest import instances
from tests.support import eventually, fails, shared

pytestmark = [pytest.mark.large, pytest.mark.filterwarnings("ignore:`torch.jit")]
X = noise("x", 5, 4)
TYPED = 'inputs.x = { dtype = "float32", shape = [-1, -1] }\n'


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.mix = nn.Embedding(10, 4), nn.Linear(4, 3)

    def forward(self, ids, mask):
        states = self.mix(self.table(ids)) * mask[..., None]
        return {"mask": mask.sum(1), "states": states}


class Foldable(nn.Module):
    """Eager PyTorch takes a thousand times as long, so that no clock could choose otherwise."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(400, 400) / 200)

    def forward(self, x):
        return x * (self.weight @ self.weight @ self.weight).mean()


class Noisy(nn.Module):
    def forward(self, x):
        return x + torch.rand_like(x)


class NoisyWhenLong(nn.Module):
    def forward(self, x):
        return x + torch.rand_like(x) * float(x.size(1) > 4)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        return x + self.calls.add_(1)


class Eigenvalues(nn.Module):
    def forward(self, x):
        return torch.linalg.eigvalsh(x[:, None] * x[..., None])


def scripted(module):
    torch.jit.save(torch.jit.script(module.eval()), saved := io.BytesIO())
    return saved.getvalue()


def engine_of(model):
    properties = model.info().properties
    return properties["engine"], properties["engine_reason"]


@pytest.fixture(scope="module")
def encoder():
    torch.manual_seed(0)
    axes = {0: torch.export.Dim("batch"), 1: torch.export.Dim("tokens", max=40)}
    example = torch.ones(2, 3, dtype=torch.int64), torch.ones(2, 3)
    program = torch.export.export(module := Encoder().eval(), example, dynamic_shapes=[axes] * 2)
    torch.export.save(program, saved := io.BytesIO())
    return module, saved.getvalue()


def test_onnxruntime_takes_and_refuses_what_the_model_does(load, encoder):
    module, file = encoder
    model = load("named", {"named.pt2": file, "named.toml": 'engine = "onnxruntime"'})
    engine, reason = engine_of(model)
    assert engine == "onnxruntime"
    assert "at 4 input sizes" in reason

    def inputs(*shape, first=0):
        ids = np.arange(np.prod(shape)).reshape(shape) % 10 + first
        return {"ids": ids, "mask": noise("mask", *shape)}

    for given in (inputs(1, 1), inputs(7, 40), inputs(2, 5)):
        got, wanted = model.run(given), module(*map(torch.from_numpy, given.values()))
        assert list(got) == list(wanted)
        assert_close(got.values(), wanted.values())
    with fails("EXECUTION_FAILED", "<= 40"):
        model.run(inputs(1, 41))
    for first in (-1, 10):  # To ONNX, -1 is the last row.
        with fails("EXECUTION_FAILED", "out of"):
            model.run(inputs(1, 1, first=first))


def test_every_instance_and_restart_keeps_the_faster_engine(load, worker):
    module, others = Foldable().eval(), set(instances(worker))
    settings = f'engine = "auto"\ninstances = 2\n{TYPED}'
    model = load("fast", {"fast.pt": scripted(module), "fast.toml": settings})
    engine, reason = engine_of(model)
    assert engine == "onnxruntime"
    assert "faster" in reason

    trials = worker.log.count("chose the engine")
    first = eventually(lambda: len(own := set(instances(worker)) - others) == 2 and own)
    for each in first:
        each.send_signal(signal.SIGKILL)
    eventually(lambda: len(set(instances(worker)) - others - first) == 2 and model.is_ready())
    for x in (X, X[:1, :3]):
        assert_close(model.run(x).values(), [module(torch.from_numpy(x))])
    assert worker.log.count("chose the engine") == trials > 0


def test_publishing_exports_the_weights_that_the_model_has_now(ob):
    model = ob.pytorch.load(scripted(module := Foldable()))
    module.weight.data *= 2
    model.load_state_dict({"weight": module.weight.detach().numpy()})
    typed = {"x": {"dtype": "float32", "shape": [-1, 4]}}
    for engine, wanted in (("auto", "onnxruntime"), ("eager", "eager")):
        served = model.publish("engines-choice", engine=engine, inputs=typed)
        assert engine_of(served)[0] == wanted
        assert_close(served.run(X).values(), [module(torch.from_numpy(X))])
    served.unload()


@pytest.mark.large
def test_a_replica_takes_the_choice_from_the_store(serve, tmp_path):
    module, typed = Foldable(), {"x": {"dtype": "float32", "shape": [-1, 4]}}
    with serve("pytorch", "--store", tmp_path).connect() as ob:
        model = ob.pytorch.load(scripted(module))
        chosen = engine_of(model.publish("stored", engine="auto", inputs=typed))
    replica = serve("pytorch", "--store", tmp_path)
    with replica.connect() as ob:
        served = ob.pytorch.published("stored")
        assert_close(served.run(X).values(), [module(torch.from_numpy(X))])
        assert engine_of(served) == chosen
    assert chosen[0] == "onnxruntime"
    assert "chose the engine" not in replica.log


@pytest.mark.parametrize(
    ("module", "settings", "cause"),
    [
        (Noisy, TYPED, "differs from eager"),
        (NoisyWhenLong, TYPED.replace(" }", ", warm_up_shape = [2, 4] }"), r"of [2, 6], the"),
        (Eigenvalues, TYPED, "no translation to ONNX for aten::linalg_eigvalsh"),
        (Noisy, "", "no type or shape for 'x'"),
    ],
)
def test_auto_keeps_eager_and_naming_onnxruntime_fails(load, module, settings, cause):
    files = {"kept.pt": scripted(module()), "kept.toml": f'engine = "auto"\n{settings}'}
    engine, reason = engine_of(model := load("kept", files))
    assert engine == "eager"
    assert cause in reason
    assert model.run(X)["output"].shape == X.shape
    with fails("UNSUPPORTED", cause.replace("[", r"\[")):
        load("kept", {"kept.toml": f'engine = "onnxruntime"\n{settings}'})


def test_a_model_with_state_stays_eager(load):
    file = exported(Counting().eval(), torch.from_numpy(X))
    engine, reason = engine_of(load("state", {"state.pt2": file, "state.toml": 'engine = "auto"'}))
    assert engine == "eager"
    assert "keeps state" in reason


def test_a_trial_that_dies_keeps_eager(load, worker, encoder):
    others = set(instances(worker))
    with ThreadPoolExecutor(1) as thread:
        loading = thread.submit(
            load, "dies", {"dies.pt2": encoder[1], "dies.toml": 'engine = "auto"'}
        )
        (trial,) = eventually(lambda: set(instances(worker)) - others)
        eventually(lambda: sum(trial.cpu_times()[:2]) > 0.1)
        trial.kill()
        engine, reason = engine_of(loading.result())
    assert engine == "eager"
    assert "ended" in reason


def test_another_worker_refuses_the_setting(ob):
    model = ob.tflite.load(shared("tflite/models/hello_world_float.tflite"))
    with fails("INVALID_ARGUMENT", "tflite worker has no engines"):
        model.publish("engines-refused", engine="auto")


@pytest.mark.parametrize(
    ("shapes", "rule"),
    [
        ([[-1, 3, -1, -1]], lambda x: x[2] % 32 == x[3] % 32 == 0),
        ([[-1, -1], [-1, -1]], lambda ids, mask: ids == mask and ids[1] <= 32),
        ([[-1, -1, 8], [2, -1, 8]], lambda x, state: x[0] == state[1]),
        ([[-1, -1, -1]], lambda x: x[1] == x[2] and x[0] > 1),
    ],
)
def test_each_dynamic_axis_gets_two_sizes(shapes, rule):
    specs = [TensorSpec(shape=shape) for shape in shapes]
    found = varied_shapes(specs, ModelSettings(), lambda each: rule(*each))
    assert all(rule(*each) for each in found)
    for at, shape in enumerate(shapes):
        for axis, size in enumerate(shape):
            assert (len({each[at][axis] for each in found}) > 1) == (size < 0)


def test_an_axis_with_one_size_is_named():
    with pytest.raises(UnsupportedError, match="axis 1 of 'x'"):
        varied_shapes(
            [TensorSpec(name="x", shape=[-1, -1])], ModelSettings(), lambda s: s[0][1] == 32
        )
