"""Folding and exporting hold their results to the net."""

import numpy as np

from tests.caffe.corpus import Case, make_up_weights
from tests.caffe.nets import feed, inputs, layer
from tests.support import fails

TRUNK = (
    inputs(x=(50, 3, 5, 5))
    + layer("ReLU", "", "x>x", "rectify")
    + layer("Convolution", "num_output: 4 kernel_size: 3", "x>a")
    + layer("Scale", "bias_term: true", "a>a", "scale")
)


def made(caffe, text):
    net = caffe.load(text.encode())
    make_up_weights(net)
    return net


def test_the_largest_difference_is_reported(caffe, tmp_path):
    net = made(caffe, TRUNK)
    sample = feed(net, x=(1, 3, 9, 7))
    before, folded = net.run(sample)["a"], net.fold_batch_norm(samples=sample)
    gap = np.abs(folded.run(sample)["a"] - before).max()
    assert 0 < folded.verification.outputs["a"].max_absolute == np.float64(gap)
    report = net.to_onnx(tmp_path / "net.onnx", outputs=["x", "a"])
    assert (list(report.outputs), report.samples, report.not_verified) == (["x", "a"], 0, "")


def test_past_the_tolerance_the_first_layer_is_named_and_nothing_is_written(caffe, tmp_path):
    net = made(caffe, TRUNK + layer("TanH", "", "a>y"))
    with fails("CONVERSION_DIVERGED", "first layer to diverge is 'scale'"):
        net.fold_batch_norm(tolerance=0)
    with fails("CONVERSION_DIVERGED", "first layer to diverge is 'scale'"):
        net.to_onnx(tmp_path / "net.onnx", tolerance=0)  # The net's own run is fused.
    assert not list(tmp_path.iterdir())
    assert net.to_onnx(tmp_path / "net.onnx", tolerance=0, verify=False).not_verified


def test_a_net_that_cannot_run_still_folds(caffe):
    folded = made(caffe, TRUNK + layer("Frobnicate", "", "a>y")).fold_batch_norm()
    assert folded.folded == {"scale": "a"}
    assert "Frobnicate" in folded.verification.not_verified


def test_a_detector_is_compared_before_it_picks_boxes(caffe, tmp_path):
    net = Case("caffe/nets/wechat_detect").load(caffe)
    (last,) = (each for each in net.layers if each.type == "DetectionOutput")
    assert tuple(net.to_onnx(tmp_path / "net.onnx").outputs) == last.bottoms
