"""Causes, advice and the page, for real delegates."""

import html
import json
import os
import random
import re
import subprocess

import numpy as np
import pytest

from benchmarks.synthetic import model_of
from outboard.tflite import Rule, Rules
from outboard_workers.litert.formats import packing
from outboard_workers.litert.formats.editable import (
    EditableModel,
    Node,
    Quantization,
    Subgraph,
    Tensor,
    options,
)
from outboard_workers.litert.formats.graph import Graph
from outboard_workers.litert.formats.graph import Node as BareNode
from outboard_workers.tflite.report.folds import repeats
from tests.support import SEED, cli, fails, tool
from tests.tflite.corpus import model_path

IMAGE = (1, 8, 8, 4)


def ints(*values):
    return Tensor.constant("", np.int32(values))


def int8(scale):
    return Tensor("", "int8", IMAGE, Quantization.of(scale))


def floats(shape=IMAGE):
    return Tensor("", "float32", shape)


def file_of(*nodes):
    return packing.pack(EditableModel([Subgraph([], [], [])]).extract(nodes))


def chain(*ops, shape=IMAGE):
    tensors = [floats(shape) for _ in range(len(ops) + 1)]
    return file_of(*(Node(op, [tensors[n]], [tensors[n + 1]]) for n, op in enumerate(ops)))


@pytest.mark.parametrize(
    ("node", "cause"),
    [
        (Node("HARD_SWISH", [int8(0.1)], [int8(0.1)]), "in float32, not int8"),
        (
            Node(
                "STRIDED_SLICE",
                [floats(), ints(0, 0, 0, 0), ints(*IMAGE), ints(1, 2, 2, 1)],
                [floats((1, 4, 4, 4))],
                options("StridedSlice"),
            ),
            "with its strides [1, 1, 1, 1], not [1, 2, 2, 1]",
        ),
        (Node("SOFTMAX", [floats()], [floats()], options("Softmax", beta=2.0)), "beta 1, not 2"),
        (
            Node("PAD", [floats(), Tensor("", "int32", (4, 2))], [floats()], options("Pad")),
            "if its paddings were constant",
        ),
        (
            Node("ADD", [int8(1), int8(1e-6)], [int8(1)], options("Add")),
            "with one scale and zero point for its inputs and result, not 1 and 1e-06",
        ),
        (Node("ATAN2", [floats(), floats()], [floats()]), "in every type and form"),
        (Node("CUSTOM:Mine", [floats()], [floats()]), "it is a custom op"),
    ],
    ids=lambda each: getattr(each, "op", ""),
)
def test_the_cause_is_found_by_probing(ob, node, cause):
    (refused,) = ob.tflite.load(file_of(node)).partition(delegate="xnnpack").explain().cpu_nodes
    assert cause in refused.reason
    assert refused.tensors.startswith(f"{node.inputs[0].dtype}[1,8,8,4]")


def test_the_advice_to_optimize_has_been_tried(ob, tmp_path):
    plan = ob.tflite.load(model_path("kws_int8")).partition(delegate="xnnpack")
    assert not plan.explain().advice
    explanation = plan.save_html(page := tmp_path / "report.html")
    (advice,) = explanation.advice
    assert "outboard tflite optimize kws_int8.tflite" in advice.action
    assert (plan.partitions, advice.partitions) == (2, 1)
    assert all(each.HasField("seconds") for each in explanation.cpu_nodes)
    assert "<h1>kws_int8.tflite on xnnpack</h1>" in page.read_text()
    assert re.findall(r'>(As it is|Optimized)</td><td class="figure">(\d)', page.read_text()) == [
        ("As it is", "2"),
        ("Optimized", "1"),
    ]


def test_ops_that_help_only_together_are_counted_together(ob):
    model = ob.tflite.load(chain("ABS", "ABS", "ABS", "SIN", "COS", "ABS", "ABS", "NEG"))
    plan = model.partition(ops="ABS", max_partitions=1)
    explanation = plan.explain(advise=True)
    assert {each.op: each.partitions for each in explanation.savings}["SIN"] == 0
    found = {tuple(each.ops): each.nodes for each in explanation.advice}
    assert found == {("SIN", "COS"): 4}


def test_work_at_either_end_is_for_the_application(ob):
    plan = ob.tflite.load(chain("SIN", "ABS", "COS", "NEG")).partition(ops="ABS")
    advice = plan.explain(advise=True).advice
    assert advice[0].seconds >= advice[1].seconds
    assert {each.action.partition(",")[0] for each in advice} == {
        "Start the model after SIN",
        "End the model before COS and NEG",
    }


def test_an_accelerator_of_integers_is_shown_the_model_in_int8(ob):
    rules = Rules(ops=[Rule(op="FULLY_CONNECTED", dtypes=["int8"])])
    plan = ob.tflite.load(model_path("hello_world_float")).partition(rules=rules)
    (advice,) = (each for each in plan.explain(advise=True).advice if "Quantize" in each.action)
    assert (advice.nodes, advice.partitions) == (3, 1)


def test_a_model_that_cannot_run_gets_advice_without_times(ob):
    plan = ob.tflite.load(model_path("made_flex_op")).partition(exclude_ops="CUSTOM:FlexErf")
    explanation = plan.explain(advise=True)
    assert [each.HasField("seconds") for each in explanation.advice] == [False]
    assert "could not be timed" in explanation.notes[0]


def test_segments_by_time_set_a_slow_node_apart(ob):
    """The product has hundreds of times the arithmetic of the rest, and no more bytes."""
    x = [floats((256, 256)) for _ in range(8)]
    product = Node("BATCH_MATMUL", [x[0], x[0]], [x[1]], options("BatchMatMul"))
    model = ob.tflite.load(
        file_of(product, *(Node("ABS", [x[n]], [x[n + 1]]) for n in range(1, 7)))
    )
    by_bytes, by_time = (model.split(segments=2, balance=each) for each in ("bytes", "time"))
    assert len(by_bytes.pieces[0].nodes) > len(by_time.pieces[0].nodes)
    ones = np.ones((256, 256), "float32")
    assert np.array_equal(*(next(iter(each.run(ones).values())) for each in (model, by_time)))
    with fails("INVALID_ARGUMENT", "only segments"):
        model.split(at=[1], balance="time")
    with fails("EXECUTION_FAILED", "balance its bytes"):
        ob.tflite.load(model_path("made_flex_op")).split(segments=2, balance="time")


def test_a_fold_hides_only_copies_of_what_is_in_view():
    dice = random.Random(SEED)
    for _ in range(200):
        blocks = [dice.choices("abcd", k=dice.randint(1, 12)) for _ in range(4)]
        keys = [key for block in blocks for key in block * dice.randint(1, 12)]
        folds, at = list(repeats(keys)), 0
        for start, end, period in folds:
            assert at <= start
            assert keys[start:end] == keys[start - period : start] * ((end - start) // period)
            at = end
    assert list(repeats("x" + "ab" * 10 + "y")) == [(3, 21, 2)]


MEASURE = """<iframe src="plan.html" width="1100" onload="
  const page = this.contentDocument, all = s => [...page.querySelectorAll(s)];
  const middle = e => e.getBoundingClientRect().top + e.getBoundingClientRect().height / 2;
  const rows = all('.node'), dots = all('circle'), height = page.documentElement.scrollHeight;
  all('details').forEach(each => each.open = true);
  document.body.textContent = JSON.stringify({
    title: page.title, short: height < 4000,
    names: all('.name').map(e => e.textContent), injected: all('img, script, b').length,
    misplaced: rows.filter((row, i) => Math.abs(middle(row) - middle(dots[i])) > 1).length,
    dangling: all('a').filter(a => !page.getElementById(a.hash.slice(1))).length,
    colours: new Set(rows.map(row => getComputedStyle(row).backgroundColor)).size,
    edges: all('path').length,
    overflow: page.documentElement.scrollWidth > page.documentElement.clientWidth,
  })"></iframe>"""


@pytest.mark.large
def test_a_page_of_2000_nodes_in_a_browser(cli_workers, tmp_path):
    markup = "\"><img src=x onerror=alert(1)></span><script>alert(2)</script>&amp; '"
    names = [f"{markup}{n}" for n in range(2001)]
    graph = Graph([BareNode([n, max(n - 40, 0)], [n + 1]) for n in range(2000)], [2000])
    (tmp_path / "<b>model").write_bytes(model_of(graph, "<b>Op</b>", names))
    supported = ",".join(f"{n}-{n + 46}" for n in range(0, 2000, 50))
    cli("tflite", "partition", "<b>model", "--nodes", supported, "--html=plan.html", cwd=tmp_path)
    (tmp_path / "measure.html").write_text(MEASURE)
    flags = (
        "headless disable-gpu disable-quic no-first-run disable-background-networking "
        "disable-component-update disable-sync allow-file-access-from-files dump-dom"
    )
    command = [
        tool("chromium"),
        *(f"--{flag}" for flag in flags.split()),
        f"--user-data-dir={tmp_path}/profile",
    ]
    command += ["--no-sandbox"] * (os.geteuid() == 0)
    dom = subprocess.run(
        [*command, (tmp_path / "measure.html").as_uri()], capture_output=True, text=True
    ).stdout
    assert json.loads(html.unescape(re.search(r"<body>(.*)</body>", dom, re.S)[1])) == {
        "title": "<b>model on the given nodes",
        "short": True,
        "names": names[1:],
        "injected": 0,
        "misplaced": 0,
        "dangling": 0,
        "colours": 2,
        "edges": 1999 + 1959,
        "overflow": False,
    }
