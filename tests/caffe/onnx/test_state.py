"""Recurrent layers keep their state between passes, as real Caffe's do."""

import numpy as np
import onnxruntime
import pytest

from outboard import ConversionWarning
from tests.caffe.corpus import assert_close, make_up_weights
from tests.caffe.nets import inputs, layer


@pytest.fixture(params=["LSTM", "RNN"])
def net(caffe, request):
    text = inputs(x=(2, 3, 4), go=(2, 3)) + layer(request.param, "num_output: 5", "x go>a")
    make_up_weights(net := caffe.load((text + layer("LSTM", "num_output: 2", "a go>y")).encode()))
    return net


def passes(*streams):
    random = np.random.default_rng(0)
    return [
        {"x": random.normal(size=(2, n, 4)).astype("f"), "go": np.ones((2, n), "f")}
        for n in streams
    ]


def test_each_pass_equals_caffes_as_streams_come_and_go(net, real_caffe, tmp_path):
    feeds = passes(2, 2, 3, 1, 3, 5, 4, 4)
    feeds[2]["go"][0, 1] = 0
    net.save(tmp_path / "net.prototxt", tmp_path / "weights.caffemodel")
    wanted = real_caffe(tmp_path, *feeds)
    for _ in range(2):
        for index, (given, want) in enumerate(zip(feeds, wanted, strict=True)):
            blob = "ya"[index % 2]  # The layer after this one advances too.
            assert_close(net.run(given, blob)[blob], want[blob], f"pass {index}")
        net.reset()


@pytest.mark.filterwarnings("ignore::outboard.ConversionWarning")
def test_nothing_else_disturbs_or_shares_the_state(net, tmp_path):
    first, second = passes(3, 3)
    fresh = net.run(second)["y"]
    net.reset()
    whole = net.run({name: np.concatenate([first[name], second[name]]) for name in first})["y"]
    assert not np.allclose(whole[2:], fresh)
    net.reset()
    net.run(first)
    net.to_onnx(tmp_path / "net.onnx", samples=[first, second])
    net.set_params({"a": net.params("a")})
    for other in (net.fold_batch_norm(), published := net.publish("recurrent"), published):
        assert_close(other.run(second)["y"], fresh, "a fresh net")
    assert_close(net.run(second)["y"], whole[2:], "y")
    published.run(first, sequence_id=1, sequence_start=True)
    assert_close(published.run(second, sequence_id=2, sequence_start=True)["y"], fresh, "another")
    assert_close(published.run(second, sequence_id=1)["y"], whole[2:], "a sequence")


def test_onnx_carries_the_state_or_says_that_it_does_not(net, tmp_path):
    with pytest.warns(ConversionWarning, match="'a' keeps its state"):
        net.to_onnx(tmp_path / "net.onnx")
    assert not net.to_onnx(tmp_path / "net.onnx", expose_state=True).not_verified
    session = onnxruntime.InferenceSession(tmp_path / "net.onnx")
    names = [each.name for each in session.get_outputs()]
    assert names[-2:] == ["y.h_out", "y.c_out"]
    state = {each.name: np.zeros((3, each.shape[1]), "f") for each in session.get_inputs()[2:]}
    for given in passes(3, 3, 3):
        y, *last = session.run(None, given | state)
        state = {name.replace("_out", "_in"): a for name, a in zip(names[1:], last, strict=True)}
        assert_close(y, net.run(given)["y"], "y")
