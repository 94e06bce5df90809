"""Who supports what, and the explanations."""

import json
import subprocess
from pathlib import Path

import pytest

from outboard.tflite import Rule, Rules
from tests.support import cli, fails, installed, shared, tool
from tests.tflite.corpus import MODELS, expected, loadable, model_path

RULES = """\
# An accelerator for quantized convolutions.
[[ops]]
op = "CONV_2D"
dtypes = ["int8"]
constant_inputs = [1, 2]

[[ops]]
op = "DEPTHWISE_CONV_2D"
max_version = 2
"""


def delegated(plan):
    return sorted(node for subset in plan.subsets if subset.type == 1 for node in subset.nodes)


def reasons(plan):
    return {each.op: each.reason for each in plan.explain().cpu_nodes}


@pytest.mark.parametrize("name", loadable(MODELS))
def test_xnnpack_plans_equal_the_recorded_ones(ob, name):
    model, recorded = ob.tflite.load(model_path(name)), expected(name)["xnnpack"]
    for index, steps in enumerate(recorded["plans"]):
        plan = model.partition(delegate="xnnpack", subgraph=index)
        ours = []
        for subset in plan.subsets:
            ours += [subset.nodes] if subset.type == 1 else subset.nodes
        assert ours == [step["nodes"] if isinstance(step, dict) else step for step in steps]
        assert plan.evidence == "measured"
        assert any("cannot run" in note for note in plan.notes) == bool(recorded["allocate_error"])


def test_fewest_finds_what_xnnpack_misses(ob):
    model = ob.tflite.load(model_path("conformer"))
    assert [
        model.partition(delegate="xnnpack", mode=m).partitions for m in ("greedy", "fewest")
    ] == [2, 1]


def test_ops_by_name(ob):
    model = ob.tflite.load(model_path("made_flex_op"))
    ops = model.subgraphs[0].ops
    assert delegated(model.partition([1], ops="fully_connected")) == [
        node for node, op in enumerate(ops) if op == "FULLY_CONNECTED" or node == 1
    ]
    plan = model.partition(exclude_ops=["CUSTOM:FlexErf"])
    assert (reasons(plan), plan.evidence) == (
        {"CUSTOM:FlexErf": "CUSTOM:FlexErf is excluded"},
        "given",
    )
    with fails("INVALID_ARGUMENT", "nearest are.*CONV_2D"):
        model.partition(ops=["Conv2D"])
    with fails("INVALID_ARGUMENT", "only one of"):
        model.partition([0], delegate="xnnpack")
    with fails("INVALID_ARGUMENT", "'xnnpack', 'gpu'"):
        model.partition(delegate="/usr/lib/libc.so")


@pytest.mark.parametrize(
    "content",
    [
        RULES.encode(),
        RULES.replace("\n", "\r\n").encode("utf-8-sig"),
        RULES.encode("utf-16"),
        b'{"ops": [{"op": "CONV_2D"}, {"op": "DEPTHWISE_CONV_2D", "max_version": 2}]}',
    ],
)
def test_a_rules_file(ob, content):
    plan = ob.tflite.load(model_path("kws_int8")).partition(rules=content)
    assert (delegated(plan), plan.evidence) == ([0, 2, 4, 6, 8], "rules")
    assert reasons(plan)["DEPTHWISE_CONV_2D"] == "version 3 is outside the rule's range"
    assert reasons(plan)["SOFTMAX"] == "the rules have no SOFTMAX"


@pytest.mark.parametrize(
    ("condition", "reason"),
    [
        ({"dtypes": ["float32"]}, "input 0 is int8, not float32"),
        ({"constant_dtypes": ["int8"]}, "input 2 is int32, not int8"),
        ({"max_rank": 3}, "input 0 has rank 4"),
        ({"min_rank": 5}, "input 0 has rank 4"),
        ({"min_version": 9}, "version 3"),
        ({"constant_inputs": [0]}, "input 0 is not constant"),
        ({"static_shapes": True}, "dynamic shape [-1, "),
    ],
)
def test_each_condition_gives_its_reason(ob, condition, reason):
    model, strict = ob.tflite.load(model_path("kws_int8")), Rule(op="CONV_2D", **condition)
    assert reason in reasons(model.partition(rules=Rules(ops=[strict])))["CONV_2D"]
    assert 0 in delegated(model.partition(rules=Rules(ops=[strict, Rule(op="CONV_2D")])))


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("dtypes", "dtype", 'no field named "dtype"'),
        ('"int8"', '"i8"', "unknown type 'i8'"),
        ("= 2", "2", "line 9"),
        (RULES, "# nothing", "no op"),
    ],
)
def test_a_mistake_in_the_rules_is_named(ob, old, new, cause):
    with fails("INVALID_ARGUMENT", cause):
        ob.tflite.load(model_path("kws_int8")).partition(rules=RULES.replace(old, new).encode())


@pytest.mark.large
def test_an_external_delegate_by_the_operators_name(serve, tmp_path):
    library, source = tmp_path / "delegate.so", Path(__file__).with_name("delegate.c")
    subprocess.run([tool("cc"), "-shared", "-fPIC", "-o", library, source], check=True)
    configured = f"static={library}?op=3,dynamic={library}?op=4&flags=1,lost={tmp_path}/lost.so"
    with serve("tflite", "--delegates", configured).connect() as ob:
        model = ob.tflite.load(model_path("kws_int8"))
        for name, nodes in (("static", [0, 2, 4, 6, 8]), ("dynamic", [1, 3, 5, 7])):
            plan = model.partition(delegate=name)
            assert (delegated(plan), plan.evidence) == (nodes, "measured")
        with fails("EXECUTION_FAILED", "lost.so"):
            model.partition(delegate="lost")


@pytest.mark.large
def test_the_gpu_accelerators_report(serve):
    recorded = json.loads(shared("tflite/gpu.json").read_text())
    (driver,) = installed("conda/share/vulkan/icd.d").glob("lvp*.json")
    software = {"LD_LIBRARY_PATH": str(installed("conda/lib")), "VK_DRIVER_FILES": str(driver)}
    with serve("tflite", env=software).connect() as ob:

        def ask(name, subgraph=0):
            return ob.tflite.load(model_path(name)).partition(delegate="gpu", subgraph=subgraph)

        plan = ask("hello_world_float")
        assert (delegated(plan), plan.evidence) == ([0, 1, 2], "measured")
        for name, subgraph, place in (
            ("dtln_1_hybrid", 0, 0),
            ("made_lstm_while", 2, 1),
            ("l2_norm_composite", 0, 0),
        ):
            plan, report = (
                ask(name, subgraph),
                recorded[f"{name}.tflite"]["webgpu"]["reports"][place],
            )
            op, _, reason = report["unsupported"][0].partition(": ")
            assert (plan.evidence, reasons(plan)[op]) == ("reported", reason)
            assert f"runs {report['gpu_nodes']} nodes on the GPU" in plan.notes[1]
        for name in ("made_flex_op", "keyword_scrambled_svdf"):
            with fails("EXECUTION_FAILED", "cannot compile"):
                ask(name)


@pytest.mark.large
def test_the_gpu_without_a_driver_is_an_error(serve, tmp_path):
    with serve("tflite", env={"VK_DRIVER_FILES": str(tmp_path / "none")}).connect() as ob:
        for name in ("hello_world_float", "made_flex_op"):
            with fails("DEVICE_NOT_FOUND", "no Vulkan driver"):
                ob.tflite.load(model_path(name)).partition(delegate="gpu")


def test_boundaries_and_savings(ob):
    model = ob.tflite.load(model_path("kws_int8"))
    plan = model.partition(exclude_ops=["DEPTHWISE_CONV_2D", "RESHAPE", "SOFTMAX"])
    explanation, feature_map = plan.explain(), 25 * 5 * 64
    crossing = [(b.source, b.destination, b.activation_bytes) for b in explanation.boundaries]
    assert crossing == [
        *((n, n + 1, feature_map) for n in range(8)),
        (8, 9, 64),
        (9, 10, 64),
        (10, 11, 12),
    ]
    assert explanation.weight_bytes[0] == 64 * 10 * 4 + 64 * 4
    assert [(s.op, s.nodes, s.partitions, s.activation_bytes) for s in explanation.savings] == [
        ("DEPTHWISE_CONV_2D", 4, 4, 8 * feature_map),
        ("RESHAPE", 1, 1, 128),
        ("SOFTMAX", 1, 0, 12),
    ]
    assert "limits" in reasons(model.partition(exclude_ops="RESHAPE", max_partitions=1))["SOFTMAX"]


def test_unpacked_weights_are_counted_apart(ob):
    plan = ob.tflite.load(model_path("made_fp16_shared_weights")).partition(
        exclude_ops="DEQUANTIZE"
    )
    (boundary,) = plan.explain().boundaries
    assert boundary.activation_bytes == 0
    assert boundary.weight_bytes == 2 * plan.explain().weight_bytes[0] > 0


def test_the_command_line(cli_workers, tmp_path):
    (tmp_path / "rules.toml").write_text(RULES)
    command = ("tflite", "partition", model_path("kws_int8"), "--rules", tmp_path / "rules.toml")
    shown = cli(*command, "--time", "--max-partitions-allowed", 5).stdout
    for sign in ("version 3", "What you can do", " ms", "derived from the rules"):
        assert sign in shown
    done = cli(*command, "--json", "--max-partitions-allowed", 4, status=1)
    assert json.loads(done.stdout)["savings"][0] == {
        "op": "DEPTHWISE_CONV_2D",
        "nodes": 4,
        "partitions": 4,
        "activation_bytes": 64000,
    }
    assert "5 partitions" in done.stderr
    stateful = cli("tflite", "partition", model_path("made_resource_vars"), "--nodes", 0, "--time")
    assert "cannot be timed" in stateful.stderr
