"""With the real XNNPACK, and with times that the test decides, so that load decides nothing."""

from types import SimpleNamespace

import pytest

from outboard.v1.verification_pb2 import VerifyOptions
from outboard_workers.litert.formats.model_file import Flatbuffer
from outboard_workers.tflite.optimize import search, timing
from outboard_workers.tflite.optimize.optimizer import Optimizer
from outboard_workers.tflite.optimize.timing import Timer, Times
from outboard_workers.tflite.partition import targets
from outboard_workers.tflite.rewrites.registry import rewrite
from tests.tflite.corpus import model_path
from tests.tflite.graphs import Net, constant, scaled

#: What stays on the CPU, before or after the one partition.
LEFT = {
    "conformer": ["SELECT_V2"],
    "deeplabv3_dm05_uint8": ["ARG_MAX"],
    "dtln_1_hybrid": [],
    "kws_int8": [],
    "made_dynamic_batch": [],
    "made_multi_signature": ["ARG_MAX"],
    "mobilenet_v1_025_uint8": [],
    "movenet_lightning_int8": ["CAST"],
    "split_concat": [],
    "traffic_detector_uint8": ["CUSTOM:TFLite_Detection_PostProcess"],
    "wakeword_okay_nabu_streaming": ["CALL_ONCE"],
}


@pytest.fixture
def optimize(monkeypatch):
    def run(source, slow_op=""):
        def compare(_, source, result):
            return Times(1, 1 + (slow_op in Flatbuffer(result).subgraphs[0].ops), "a test", True)

        monkeypatch.setattr(Timer, "compare", compare)
        context = SimpleNamespace(check_cancelled=lambda: None)
        return Optimizer(source, targets.named("xnnpack"), [], VerifyOptions(), context).run()

    return run


@pytest.mark.large
@pytest.mark.parametrize("name", LEFT)
def test_a_public_model_ends_in_one_partition(optimize, name):
    content, report = optimize(model_path(name).read_bytes())
    assert report.before.partitions > report.after.partitions == 1
    assert [each.op for each in report.remaining] == LEFT[name]
    assert not report.verification.not_verified
    assert optimize(content)[0] == content


def test_a_slower_rewrite_gives_way_to_the_next_or_to_the_source(optimize):
    net = Net()
    net.add("HARD_SWISH", net.input([64], "int8", scaled(0.05)))
    for slow_op, used in (("", "through_float"), ("QUANTIZE", "hard_swish_in_integers")):
        assert [each.name for each in optimize(net.file(), slow_op)[1].rewrites] == [used]
    net = Net()
    net.add("REVERSE_V2", net.input([4]), [0])
    content, report = optimize(source := net.file(), "SLICE")
    assert content == source
    assert report.remaining[0].obstacle == "with reverse_as_slices, the model ran 100% slower"


@pytest.mark.parametrize(("first", "after", "is_slower"), [(0.7, 1, False), (1, 1.1, True)])
def test_one_lucky_time_decides_nothing(first, after, is_slower):
    attempts = iter([[first, after], [1, 0.7], *[[1, after]] * 9])
    assert timing._typical(attempts.__next__, "a test").is_slower == is_slower


@pytest.mark.parametrize(("op", "changed"), [("DIV", False), ("MUL", True)])
def test_a_select_that_guards_a_division_stays(optimize, op, changed):
    net = Net()
    total, count, is_filled = net.input([8]), net.input([8]), net.input([8], "bool")
    mean = net.add(op, total, count, options=(op.title(),))
    net.add("ABS", net.add("SELECT_V2", is_filled, mean, constant(0, "float32"), dtype="float32"))
    assert optimize(net.file())[1].changed == changed


def test_a_wrong_rewrite_is_caught_though_the_outputs_hide_it(optimize, monkeypatch):
    @rewrite("SIGN")
    def wrong(node, b):
        return b.add("TANH", node.operands)

    monkeypatch.setattr(search, "REWRITES", (wrong,))
    net = Net()
    net.add("ZEROS_LIKE", net.add("SIGN", net.input([64])))
    _, report = optimize(net.file())
    assert report.remaining[0].obstacle == "wrong does not give its results closely enough"
