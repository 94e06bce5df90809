"""If, Loop, Scan and sequences, in both importers."""

import numpy as np
import pytest
import torch

from outboard.pytorch import SGD
from tests.interchange.imported import assert_imported
from tests.pytorch.onnx_models import noise, traced, written
from tests.support import fails

NUMBERS = {"zero": 0, "one": 1, "three": 3, "first": [0], "last": [-1], "yes": True, "limit": 9.0}
ROWS = "shape = Shape(x) rows = Gather(shape, zero) total = ReduceSum<keepdims=0>(x) "
#: As PyTorch writes ``squeeze(-1)``.
SQUEEZE = """
    sizes = Shape(x) size = Gather(sizes, last) single = Equal(size, one)
    squeezed = If(single) <then_branch = t () => (a) { a = Squeeze(x, last) },
                           else_branch = e () => (b) { b = OTHER(x) }>
"""
IF = """
    positive = Less(total, limit)
    chosen = If(positive) <
        then_branch = t () => (a) <float[2, 2] k = {1, 2, 3, 4}> { a = MatMul(x, k) },
        else_branch = e () => (a) <float[2, 2] k = {5, 6, 7, 8}> { m = Mul(x, x) a = MatMul(m, k) }>
"""
LOOP = """
    sum, sums = Loop(rows, "", start) <
    body = b (int64 i, bool go, float[2] s) => (bool on, float[2] t, float[2] u) {
        on = Identity(go) row = Gather(x, i) t = Add(s, row) u = Mul(t, row) }>
"""
WHILE = """
    go = Less(total, limit)
    grown, doubled, seen = Loop("", go, start, total) <
        body = b (int64 i, bool c, float[n] g, float d) => (bool on, float[m] h, float e, int64 j) {
            h = Concat<axis=0>(g, start) a = Abs(d) e = Add(a, a)
            on = Less(e, limit) j = Identity(i) }>
"""
SCAN = """
    end, steps = Scan(start, x, flipped) <num_scan_inputs=2, scan_input_axes=[0, 1],
        scan_input_directions=[1, 0], scan_output_axes=[-1], scan_output_directions=[1],
        body = b (float[2] s, float[2] p, float[2] q) => (float[2] t, float[2] u) {
            m = Mul(s, p) t = Add(m, q) u = Tanh(t) }>
    flipped = Transpose(x)
"""
LIST = """
    parts = SplitToSequence<keepdims=0>(x) length = SequenceLength(parts) none = SequenceEmpty()
    all = Loop(length, yes, none) <
    body = b (int64 i, bool c, seq(float) s) => (bool on, seq(float) t) {
        on = Identity(c) item = SequenceAt(parts, i) square = Mul(item, item)
        t = SequenceInsert(s, square) }>
    stacked = ConcatFromSequence<axis=1, new_axis=1>(all) joined = ConcatFromSequence<axis=0>(all)
    pair = SequenceConstruct(x, x) longer = SequenceInsert(pair, wide, zero)
    rest = SequenceErase(longer)
    wide = Concat<axis=1>(x, x) widest = ConcatFromSequence<axis=-1>(rest)
"""
OUTPUTS = "chosen sum sums grown doubled seen end steps stacked joined widest"


def graph(body, outputs, shape, opset=17):
    return written(body, {"x": shape}, outputs, opset, start=(2,), **NUMBERS)


def rows(count, shift=0):
    return {"x": noise("x", count, 2) / 2 + np.float32(shift)}


def test_at_any_length(ob, tmp_path):
    model = graph(ROWS + IF + LOOP + WHILE + SCAN + LIST, OUTPUTS, ("rows", 2))
    ops = assert_imported(ob, tmp_path, model, rows(1), rows(3, shift=4), rows(70, shift=-0.1))
    assert {"IF", "WHILE"} <= set(ops)


@pytest.mark.large
def test_a_short_loop_of_a_fixed_length_is_written_out(ob, tmp_path):
    model = graph(ROWS + LOOP + SCAN + LIST, "sum sums end steps stacked joined widest", (3, 2))
    assert "WHILE" not in assert_imported(ob, tmp_path, model, rows(3))


@pytest.mark.large
@pytest.mark.parametrize("opset", [9, 13])
def test_older_opsets(ob, tmp_path, opset):
    scan = SCAN.replace("[-1]", "[1]")
    model = graph(ROWS + IF + LOOP + scan, "chosen sum sums end steps", ("rows", 2), opset)
    assert_imported(ob, tmp_path, model, rows(2), rows(5, shift=4))


@pytest.mark.large
@pytest.mark.parametrize("lengths", ['""', "lengths"])
def test_the_first_scan_has_a_batch_axis(ob, tmp_path, lengths):
    body = f"""
        y, z = Scan({lengths}, start, x, x) <num_scan_inputs=2, directions=[0, 1],
            body = b (float[2] s, float[2] p, float[2] q) => (float[2] t, float[2] u) {{
                m = Mul(s, p) t = Add(m, q) u = Neg(t) }}>
    """
    model = written(body, {"x": (2, 3, 2)}, "y z", 8, start=(2, 2), lengths=[3, 2])
    assert_imported(ob, tmp_path, model, {"x": noise("x", 2, 3, 2)})


def test_an_if_that_shapes_decide_is_folded_with_whatever_the_other_branch_holds(ob, tmp_path):
    model = graph(SQUEEZE.replace("OTHER", "acme.Frob"), "squeezed", ("rows", 1))
    x = noise("x", 3, 1)
    ops = assert_imported(ob, tmp_path, model, {"x": x}, oracle=lambda *_: {"squeezed": x[:, 0]})
    assert ops == ["RESHAPE"]


@pytest.mark.large
def test_branches_of_different_ranks(ob, tmp_path):
    squeeze = SQUEEZE.replace("OTHER", "Identity")
    undecided = graph(squeeze, "squeezed", (3, "n"))
    with fails("UNSUPPORTED", "If node 'squeezed'.*different ranks.*give input_shapes"):
        ob.tensorflow.load(undecided)
    x = noise("x", 3, 1)
    fixed = ob.tensorflow.load(undecided, input_shapes={"x": x.shape})
    np.testing.assert_equal(fixed.run(x)["squeezed"], x[:, 0])

    summed = graph(squeeze + "y = ReduceSum<keepdims=0>(squeezed)", "y", (3, "n"))
    assert_imported(ob, tmp_path, summed, {"x": x}, {"x": noise("x", 3, 2)})


@pytest.mark.large
def test_a_branch_that_cannot_run_fails_when_it_is_taken(ob, tmp_path):
    body = SQUEEZE.replace("OTHER", "Identity") + "y = RNN<hidden_size=2>(squeezed, w, r)"
    model = written(body, {"x": (2, 1, 3, "n")}, w=(1, 2, 3), r=(1, 2, 2), **NUMBERS)
    assert "IF" not in assert_imported(ob, tmp_path, model, {"x": noise("x", 2, 1, 3, 1)})
    for loaded in (
        ob.tensorflow.load(model, verify=False),
        ob.tflite.load(tmp_path / "model.tflite"),
    ):
        with pytest.raises(Exception, match=r"(?i)reshape|branch that does not fit"):
            loaded.run(noise("x", 2, 1, 3, 2))


def test_weights_inside_branches_train(ob):
    model = ob.pytorch.load(graph(ROWS + IF, "chosen", ("rows", 2)))
    before, x = model.state_dict(), rows(4)["x"]
    ob.pytorch.optimizer(model, SGD(lr=0.1)).train_step(x, x, loss="mse")
    changed = [name for name, array in model.state_dict().items() if (array != before[name]).any()]
    assert len(before) == 2
    assert [before[name][0, 0] for name in changed] == [1]


class Decoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.step = torch.nn.Linear(2, 2)

    def forward(self, x):
        state, outputs = torch.zeros_like(x[0]), []
        for row in x:
            state = torch.tanh(self.step(state) + row)
            if bool(state.sum() > 0):
                state = state / 2
            outputs.append(state)
        return torch.stack(outputs, 1)


@pytest.mark.large
def test_a_torchscript_loop_that_collects_a_list(ob, tmp_path):
    axes = {"x": {0: "steps", 1: "batch"}}
    model = traced(torch.jit.script(Decoder()), torch.zeros(3, 1, 2), dynamic_axes=axes)
    assert_imported(ob, tmp_path, model, {"x": noise("x", 5, 3, 2)}, {"x": noise("x", 1, 1, 2)})
