"""The target ``gpu``, on the real accelerator with Mesa's software driver."""

import numpy as np
import pytest

from outboard import ConversionWarning
from outboard_workers.litert.formats.editable import Quantization
from outboard_workers.tflite.partition import gpu_probe
from tests.support import Served, fails, installed
from tests.tflite.graphs import STEP, Net, constant
from tests.tflite.optimize.test_optimize import shuffling

pytestmark = [pytest.mark.large, pytest.mark.filterwarnings("error::outboard.ConversionWarning")]


@pytest.fixture(scope="module")
def software():
    (driver,) = installed("conda/share/vulkan/icd.d").glob("lvp*.json")
    return {"LD_LIBRARY_PATH": str(installed("conda/lib")), "VK_DRIVER_FILES": str(driver)}


@pytest.fixture(scope="module")
def tflite(software):
    worker = Served("tflite", env=software)
    with worker.connect() as ob:
        yield ob.tflite
    worker.stop()


@pytest.fixture
def optimize(tflite, tmp_path):
    return lambda source: tflite.optimize(source, tmp_path / "out.tflite", target="gpu")


def test_it_takes_all_once_no_tensor_has_five_dimensions(optimize, software, tmp_path, monkeypatch):
    done = optimize(shuffling().file())
    assert done.before.delegated_nodes == 1
    assert (done.after.delegated_nodes, done.remaining) == (done.after.nodes, ())
    assert any("on the GPU, in float16" in note for note in done.notes)
    for name, value in software.items():
        monkeypatch.setenv(name, value)
    compiled = gpu_probe.compile_model(tmp_path / "out.tflite", timed=True)
    assert compiled.fully_accelerated
    assert compiled.seconds > 0


def test_it_takes_a_transposed_convolution_with_an_activation(optimize):
    net = Net()
    x, weights = net.convolution(net.input([1, 4, 4, 4]), 4), net.values([4, 2, 2, 4]) / 8
    fields = {"strideH": 2, "strideW": 2, "fusedActivationFunction": 1}
    operands = [1, 8, 8, 4], constant(weights, "float32"), x, constant(np.ones(4), "float32")
    net.add("TRANSPOSE_CONV", *operands, options=("TransposeConv", fields))
    net.nodes[-1].version = 4
    done = optimize(net.file())
    assert (done.before.delegated_nodes, done.after.delegated_nodes, done.remaining) == (1, 3, ())


def test_a_rewrite_that_the_gpu_gets_wrong_is_left_out(optimize):
    """In float, an ARG_MAX takes factors that float16 cannot hold."""
    net = Net()
    x = net.add("RESHAPE", net.convolution(net.input([1, 8, 8, 4]), 4), [64, 4])
    best = net.add("ARG_MAX", x, 0, options=("ArgMax", {"outputType": 2}), dtype="int32")
    net.add("GATHER_ND", x, net.add("RESHAPE", best, [4, 1]))
    done = optimize(net.file())
    assert "the GPU gave other answers" in {e.op: e.obstacle for e in done.remaining}["GATHER_ND"]


def test_a_model_that_overflows_float16_gets_a_warning(optimize):
    net = Net()
    x = net.add("MUL", net.input([1, 4, 4, 4]), constant(1e3, "float32"), options=("Mul",))
    net.add("SQRT", net.add("MUL", x, x, options=("Mul",)))
    with pytest.warns(ConversionWarning, match="float16.*enforce_f32"):
        optimize(net.file())


def grouped(net, weights):
    x, bias = net.input([1, 8, 8, 32]), constant(np.zeros(64), "float32")
    y = net.add("CONV_2D", x, weights(), bias, options=("Conv2D", STEP))
    net.nodes[-1].version = 6
    return y


def test_a_model_that_the_gpu_gets_wrong_gets_a_warning(optimize):
    net = Net()
    scales = Quantization.of(np.linspace(0.001, 0.002, 64))
    stored = constant(net.values([64, 3, 3, 8], "int8"), "int8", scales)
    grouped(net, lambda: net.add("DEQUANTIZE", stored, dtype="float32", quantization=None))
    with pytest.warns(ConversionWarning, match="even in float32"):
        optimize(net.file())


def test_it_runs_what_the_quantizer_writes(tflite, optimize, tmp_path):
    """Neither a grouped convolution nor a dense layer that flattens its input may trip it."""
    net = Net()
    y = grouped(net, lambda: constant(net.values([64, 3, 3, 8]) / 100, "float32"))
    dense = constant(net.values([64, 64]) / 100, "float32")
    net.add("FULLY_CONNECTED", y, dense, None, options=("FullyConnected",))
    result = tflite.load(net.file()).quantize(path := tmp_path / "small.tflite", mode="dynamic")
    assert [each.precision for each in result.layers] == ["float16_weights", "dynamic"]
    done = optimize(path)
    assert done.after.delegated_nodes == done.after.nodes
    assert any("on the GPU, in float16" in note for note in done.notes)


def test_a_size_that_is_not_fixed_is_named_as_the_cause(optimize):
    net = Net()
    x = net.convolution(net.input([1, 4, 4, 4], dynamic=True), 4)
    sizes = net.input([2], "int32")
    net.given[sizes] = lambda *_: np.int32([-1, 4])
    net.add("RESHAPE", x, sizes)
    with fails("EXECUTION_FAILED", "known only as it runs.*--input-shape"):
        optimize(net.file())
