"""Through a real worker. What XNNPACK is given depends on a measured time, so these use other
targets, or a model that cannot change."""

import io
import json
import subprocess
import zipfile
from pathlib import Path

import numpy as np
import pytest

from outboard.tflite import Rule, Rules
from outboard_workers.litert.formats import packing
from outboard_workers.litert.formats.model_file import Flatbuffer
from outboard_workers.litert.runner import Runner
from tests.support import cli, fails, tool
from tests.tflite.corpus import model_path
from tests.tflite.graphs import Net, constant, scaled

PLAIN = ("CONV_2D", "RESHAPE", "SLICE", "CONCATENATION", "TRANSPOSE", "ADD", "MUL")
RULES = Rules(ops=[Rule(op=op, max_rank=4) for op in PLAIN])


def shuffling(dynamic=False):
    """Two convolutions, with ShuffleNet's pick of every other channel between them."""
    net = Net()
    x = net.convolution(net.input([1, 8, 8, 8], dynamic=dynamic), 8)
    pairs = net.add("RESHAPE", x, [-1, 8, 8, 4, 2])
    odd = net.add("GATHER", pairs, [1], options=("Gather", {"axis": 4}))
    net.convolution(net.add("RESHAPE", odd, [-1, 8, 8, 4]), 4)
    return net


def assert_same_outputs(net, source, path, times=1):
    inputs = net.sample(times)
    np.testing.assert_equal(Runner(path.read_bytes()).run(inputs), Runner(source).run(inputs))


def test_all_that_describes_the_model_survives(ob, tmp_path):
    model = (net := shuffling(dynamic=True)).model()
    model.metadata["TFLITE_METADATA"] = b"what the model is for"
    whole = io.BytesIO(packing.pack(model))
    with zipfile.ZipFile(whole, "a") as archive:
        archive.writestr("labels.txt", "cat\ndog\n")
    done = ob.tflite.optimize(
        source := whole.getvalue(), out := tmp_path / "out.tflite", rules=RULES
    )
    assert (done.before.partitions, done.after.partitions, done.remaining) == (2, 1, ())
    assert [(each.name, each.op) for each in done.rewrites] == [("gather_as_slices", "GATHER")]
    assert (done.after.size, done.verification.difference) == (out.stat().st_size, 0)
    assert min(done.before.seconds, done.after.seconds) > 0
    old, new = ob.tflite.load(source), ob.tflite.load(out)
    assert (new.signatures, new.inputs, new.outputs) == (old.signatures, old.inputs, old.outputs)
    assert dict(new.inspect().metadata) == model.metadata
    assert zipfile.ZipFile(out).read("labels.txt") == b"cat\ndog\n"
    assert_same_outputs(net, source, out, times=3)
    assert not ob.tflite.optimize(out, tmp_path / "again.tflite", rules=RULES).changed


def test_with_nothing_to_gain_the_bytes_are_the_same(ob, tmp_path):
    net = Net()
    x = net.convolution(net.input([1, 4, 4, 2]), 2)
    net.convolution(net.add("ATAN2", x, x), 2)
    done = ob.tflite.optimize(source := net.file() + bytes(5), out := tmp_path / "out.tflite")
    assert (done.changed, out.read_bytes(), done.after) == (False, source, done.before)
    (left,) = done.remaining
    assert (left.node, left.op, left.obstacle) == (1, "ATAN2", "no rewrite expresses it")
    assert left.reason


def test_a_rewrite_that_would_add_a_partition_is_left_out(ob, tmp_path):
    net = Net()
    x = net.add("SIN", net.convolution(net.input([1, 4, 4, 2]), 2))
    net.add("COS", net.add("SQUARE", x))
    done = ob.tflite.optimize(net.file(), tmp_path / "out.tflite", rules=RULES)
    assert not done.changed
    assert done.remaining[1].obstacle == "as_multiplication gains nothing here"


def test_starting_on_the_cpu_saves_a_partition(ob, tmp_path):
    net = Net()
    x = net.input([1, 4, 4, 2])
    net.add("ADD", net.convolution(x, 2), net.add("SIN", x), options=("Add",))
    done = ob.tflite.optimize(source := net.file(), out := tmp_path / "out.tflite", rules=RULES)
    assert (done.reordered, done.rewrites) == (True, ())
    assert ob.tflite.load(out).partition(rules=RULES).partitions == 1
    assert_same_outputs(net, source, out)


def test_fixed_sizes_fold_shape_arithmetic(ob, tmp_path):
    net = Net()
    x = net.convolution(net.input([1, 4, 4, 2], dynamic=True), 2)
    sizes = net.add("SHAPE", x, options=("Shape", {"outType": 2}), dtype="int32")
    ones = net.add("FILL", sizes, constant(1, "float32"), dtype="float32")
    net.convolution(net.add("ADD", x, ones, options=("Add",)), 2)
    source, out = net.file(), tmp_path / "out.tflite"
    assert "fixed input sizes" in ob.tflite.optimize(source, out, rules=RULES).remaining[0].obstacle
    done = ob.tflite.optimize(source, out, rules=RULES, input_shapes={"port_x0": (3, 4, 4, 2)})
    assert (done.folded_nodes, done.after.partitions, done.remaining) == (2, 1, ())
    assert ob.tflite.load(out).outputs[0].shape == (3, 4, 4, 2)
    assert_same_outputs(net, source, out, times=3)
    with fails("INVALID_ARGUMENT", "x0"):
        ob.tflite.optimize(source, out, input_shapes={"x0": (3, 5, 4, 2)})


def swishing():
    net = Net()
    x = net.input([1, 32, 32, 16], "int8", scaled(0.05))
    x = net.add(
        "HARD_SWISH", net.add("ADD", x, x, options=("Add",)), quantization=scaled(0.03, -100)
    )
    net.add("ADD", x, x, options=("Add",), quantization=scaled(0.06, -100))
    return net


def test_rounding_is_stated_and_a_tolerance_can_forbid_it(ob, tmp_path):
    source, out = (net := swishing()).file(), tmp_path / "out.tflite"
    real = np.linspace(-6, 6, 16384, dtype="f").reshape(1, 32, 32, 16)
    done = ob.tflite.optimize(source, out, rules=RULES, samples=[real, net.sample()])
    assert [(each.name, each.steps) for each in done.rewrites] == [("hard_swish_in_integers", 1)]
    assert 0 < done.verification.difference < done.verification.tolerance == 0.05
    assert done.verification.samples == 2
    strict = ob.tflite.optimize(source, out, rules=RULES, tolerance=0)
    assert not strict.changed
    assert "past the tolerance" in strict.remaining[0].obstacle


def test_a_mistake_is_named_and_writes_nothing(ob, tmp_path):
    source, out = shuffling().file(), tmp_path / "out.tflite"
    for reason, cause, file, arguments in (
        ("INVALID_MODEL", "TFL3", b"not a model", {}),
        ("INVALID_MODEL", "damaged", source[:300], {}),
        ("INVALID_ARGUMENT", "xnnpack", source, {"target": "xnpack"}),
        ("INVALID_ARGUMENT", "only one", source, {"target": "gpu", "rules": RULES}),
        ("INVALID_ARGUMENT", "x0", source, {"samples": [np.zeros(3, "f")]}),
    ):
        with fails(reason, cause):
            ob.tflite.optimize(file, out, **arguments)
    assert not out.exists()


def test_the_command_line(cli_workers, tmp_path):
    (tmp_path / "in.tflite").write_bytes(shuffling().file())
    (tmp_path / "npu.toml").write_text("".join(f'[[ops]]\nop = "{op}"\n' for op in PLAIN[1:]))
    command = ("tflite", "optimize", "in.tflite", "out.tflite", "--target", "npu.toml")
    shown = cli(*command, cwd=tmp_path).stdout
    for sign in ("gather_as_slices", "Partitions", "2 of 5", " ms", "the rules have no CONV_2D"):
        assert sign in shown


@pytest.mark.large
def test_it_is_the_last_step_of_a_conversion(cli_workers, tmp_path):
    from onnx import parser, save

    text = """<ir_version: 9, opset_import: ["" : 17]>
        g (float[1, 8] x) => (float[1, 8] y) <int64 axis = {1}> { y = CumSum(x, axis) }"""
    save(parser.parse_model(text), tmp_path / "in.onnx")
    (tmp_path / "npu.toml").write_text('[[ops]]\nop = "FULLY_CONNECTED"\n')
    command = ("convert", "in.onnx", "out.tflite", "--json", "--target")
    assert "xnnpack" in cli(*command, "xnpack", cwd=tmp_path, status=1).stderr
    assert not (tmp_path / "out.tflite").exists()
    answer = json.loads(cli(*command, "npu.toml", cwd=tmp_path).stdout)
    assert answer["steps"][-1]["step"] == "Optimizing for the rules"
    assert answer["optimization"]["remaining"] == []
    assert Flatbuffer(tmp_path / "out.tflite").subgraphs[0].ops == ["FULLY_CONNECTED"]


@pytest.mark.large
def test_an_operators_delegate(serve, tmp_path):
    library, source = tmp_path / "delegate.so", Path(__file__).parents[1] / "partition/delegate.c"
    subprocess.run([tool("cc"), "-shared", "-fPIC", "-o", library, source], check=True)
    net = Net()
    net.add("SQUARE", net.input([4]))
    with serve("tflite", "--delegates", f"multiplier={library}?op=18").connect() as ob:
        done = ob.tflite.optimize(net.file(), tmp_path / "out.tflite", target="multiplier")
    assert (done.before.delegated_nodes, done.after.delegated_nodes) == (0, 1)
    assert any("could not be timed on multiplier" in note for note in done.notes)


@pytest.mark.large
def test_vela_judges_for_an_ethos_u(ob, tmp_path):
    net = Net()
    x = net.input([1, 4, 4, 8], "int8", scaled(0.05))
    x = net.add("REVERSE_V2", net.add("ADD", x, x, options=("Add",)), [1])
    x = net.add("GATHER", x, [2, 3], options=("Gather", {"axis": 2}))
    net.add(
        "DEQUANTIZE", net.add("ADD", x, x, options=("Add",)), dtype="float32", quantization=None
    )
    done = ob.tflite.optimize(net.file(), out := tmp_path / "out.tflite", target="ethos-u")
    assert (done.before.partitions, done.after.partitions) == (2, 1)
    assert [(each.op, each.reason) for each in done.remaining] == [
        ("DEQUANTIZE", "Unsupported opType")
    ]
    assert any("KiB of SRAM on an ethos-u55-256" in note for note in done.notes)
    with fails("UNSUPPORTED", "already compiled"):
        ob.tflite.optimize(model_path("person_detect_vela"), out, target="ethos-u85-512")
