import numpy as np
import pytest

from tests.caffe.corpus import Case, assert_close, make_up_weights
from tests.caffe.nets import feed, inputs, layer
from tests.support import fails

X = inputs(x=(2, 4, 5, 6))
CONV = "num_output: 6 kernel_size: 2 "
NORM = layer("BatchNorm", "eps: 0.1", "c>n") + layer("Scale", "bias_term: true", "n>y")
SHARING = 'param { name: "w" }'


def conv(settings="", wiring="x>c", kind="Convolution", **options):
    return layer(kind, CONV + settings, wiring, **options)


@pytest.mark.parametrize(
    ("text", "folded"),
    [
        (X + conv("bias_term: false group: 2", extra="param { lr_mult: 2 }") + NORM, "ny"),
        (X + conv("group: 2 stride: 2", kind="Deconvolution") + NORM, "ny"),
        (inputs(x=(2, 4, 3, 3, 3)) + conv() + NORM, "ny"),
        (X + layer("InnerProduct", "num_output: 3 bias_term: false", "x>c") + NORM, "ny"),
        (X + conv() + layer("Scale", "num_axes: 0", "c>n") + layer("Bias", "", "n>y"), "ny"),
        (
            X
            + layer("InnerProduct", "num_output: 3 axis: 2", "x>c")
            + layer("Scale", "axis: -1", "c>y"),
            "y",
        ),
        (X + conv() + NORM + layer("ReLU", "", "n>other"), "n"),
        (
            X
            + conv()
            + layer("BatchNorm", "use_global_stats: false", "c>c", "n", "include { phase: TRAIN }")
            + layer("BatchNorm", "", "c>c", "n", "include { phase: TEST }"),
            "n",
        ),
    ],
    ids=range(8),
)
def test_caffe_reads_a_folded_net_and_gets_the_same(caffe, real_caffe, tmp_path, text, folded):
    net = caffe.load(text.encode())
    make_up_weights(net)
    result, passes = net.fold_batch_norm(), []
    assert result.folded == dict.fromkeys(folded, "c")
    assert len(result.layers) == len(net.layers) - len(folded)
    for each in (net, result):
        each.save(tmp_path / "net.prototxt", tmp_path / "weights.caffemodel")
        passes += real_caffe(tmp_path, feed(net))
    for name in net.outputs:
        assert_close(passes[1][name], passes[0][name])
        assert_close(result.run(feed(net))[name], passes[0][name])


def test_caffe_reads_a_trained_net_folded(caffe, real_caffe, tmp_path):
    case = Case("caffe/nets/simplenet_svhn")
    folded = case.load(caffe).fold_batch_norm()
    assert list(folded.skipped) == ["bn4", "scale4"]  # They follow a pooling.
    folded.save(tmp_path / "net.prototxt", tmp_path / "weights.caffemodel")
    (blobs,) = real_caffe(tmp_path, case.inputs())
    case.assert_matches({name: blobs[name] for name in folded.outputs}, folded)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (conv() + layer("BatchNorm", "use_global_stats: false", "c>n"), "own statistics"),
        (conv() + layer("ReLU", "", "c>c", "relu") + NORM, "follows 'relu'"),
        (conv() + NORM + layer("ReLU", "", "c>other"), "'other' also reads 'c'"),
        (conv(extra=SHARING) + conv("", "x>d", extra=SHARING) + NORM, "shares its weights"),
        (conv("", "x x>c d") + NORM, "several bottoms"),
        (conv("axis: 2") + NORM, "another axis"),
        (layer("InnerProduct", "num_output: 4 axis: 2", "x>c") + NORM, "another axis"),
        (conv() + layer("Scale", "num_axes: 2", "c>n"), "more than one axis"),
        (conv() + inputs(z=(6,)) + layer("Scale", "", "c z>n"), "second bottom"),
        (conv() + layer("BatchNorm", "eps: -9", "c>n"), "not be finite"),
        (conv(extra="loss_weight: 1") + NORM, "loss_weight"),
        (conv("relu: true") + NORM, "unknown field convolution_param.relu"),
    ],
    ids=lambda value: value[:20],
)
def test_what_would_not_be_sound_is_skipped_with_its_reason(caffe, text, reason):
    net = caffe.load((X + text).encode())
    make_up_weights(net)
    result = net.fold_batch_norm()
    assert reason in result.skipped["n"]
    assert not result.folded
    np.testing.assert_equal(result.params("c"), net.params("c"))


def test_folding_leaves_the_net_alone_and_needs_its_weights(caffe):
    net = caffe.load((X + conv() + NORM).encode())
    with fails("INVALID_ARGUMENT", "no weights"):
        net.fold_batch_norm()
    params = make_up_weights(net)
    net.fold_batch_norm()
    np.testing.assert_equal(net.params("c"), params["c"])
