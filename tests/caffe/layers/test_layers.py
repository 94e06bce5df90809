"""The settings that the corpus does not show, against real Caffe."""

import itertools

import numpy as np
import pytest

from tests.caffe.corpus import Exported, assert_close, make_up_weights
from tests.caffe.nets import feed, inputs, layer
from tests.support import fails

IMAGE = (2, 4, 7, 6)
OTHER_SIZE = {"x": (3, 4, 12, 9)}
X, PAIR = inputs(x=IMAGE), inputs(x=IMAGE, z=IMAGE)
CONV = "num_output: 6 kernel_size: 3 "
SEQUENCE = inputs(x=(5, 2, 3, 2), flags=(5, 2))
FLAGS = {"flags": [[0, 1], [1, 1], [1, 0], [0, 1], [1, 1]]}
STATE = (1, 2, 4)


def one(kind, settings="", shape=IMAGE, wiring="x>y", free=False):
    """``free``: the exported graph must also take another batch size, height and width."""
    others = [OTHER_SIZE] if free else []
    text = inputs(x=shape) + layer(kind, settings, wiring)
    return pytest.param(text, [{}, *others], id=f"{kind} {settings} {shape}")


def case(name, text, *feeds):
    return pytest.param(text, feeds or [{}], id=name)


CASES = [
    one("ReLU", "negative_slope: -1.5", free=True),
    one("ELU", "alpha: 0.3"),
    one("Threshold", "threshold: 0.2"),
    one("Threshold"),
    one("Exp", "base: 0.5 scale: -2 shift: 1"),
    one("Log", "shift: 2"),
    one("Log", "base: 10 scale: -0.5 shift: 1"),
    one("Power", "power: 0"),
    one("Power", "power: 3 scale: 0 shift: 2"),
    one("Power", "power: 3"),
    one("Power", "power: -0.5 shift: 2"),
    one("PReLU", "channel_shared: true"),
    one("PReLU", shape=(3, 4)),
    one("PReLU", shape=(2, 3, 2)),
    case("BNLL far from 0", X + layer("Power", "scale: 200", "x>a") + layer("BNLL", "", "a>y")),
    one("Convolution", "num_output: 2 kernel_size: [1, 3] stride: [2, 1] pad: [0, 4]", free=True),
    one("Convolution", CONV + "dilation: [2, 1] group: 2 bias_term: false", free=True),
    one("Convolution", CONV + "pad_h: 2"),
    one("Convolution", CONV + "stride: 2", (2, 4, 2, 6)),
    one("Convolution", CONV + "stride: 2 pad: 1", (2, 4, 9)),
    one("Convolution", CONV + "stride: [1, 2, 1] pad: 1 group: 2", (2, 4, 3, 5, 4)),
    one("Convolution", "num_output: 2 kernel_size: 2", (1, 2, 3, 3, 3, 3)),
    one("Convolution", "num_output: 3 kernel_size: 1", (2, 4)),
    one("Convolution", CONV + "axis: 2", (2, 3, 4, 5, 6)),
    one("Convolution", CONV + "axis: -2"),
    one("Convolution", CONV + "axis: 0", (4, 5, 6)),
    one("Convolution", CONV + "force_nd_im2col: true"),
    one("Deconvolution", CONV + "stride: [2, 3] pad: [1, 2] dilation: 2 group: 2", free=True),
    one("Deconvolution", "num_output: 4 kernel_size: 1 stride: 3 group: 4"),
    one("Deconvolution", CONV + "stride: 2", (2, 4, 5)),
    one("Deconvolution", CONV + "stride: 2 pad: 1", (2, 4, 3, 2, 3)),
    one("Deconvolution", CONV + "axis: 2", (2, 3, 4, 2, 3)),
    one("Im2col", "kernel_h: 2 kernel_w: 3 stride: 2 pad: 1 dilation: 2", free=True),
    one("Im2col", "kernel_size: 2", (2, 2, 3, 3, 4)),
    one("Pooling", "kernel_h: 3 kernel_w: 1 stride_h: 2 stride_w: 3 pad_h: 1 pad_w: 0", free=True),
    one("Pooling", "pool: AVE kernel_h: 3 kernel_w: 2 stride: 3 pad_h: 0 pad_w: 1", free=True),
    one("Pooling", "kernel_size: 7 stride: 2"),
    one("Pooling", "pool: AVE kernel_size: 7 stride: 2"),
    one("Pooling", "kernel_size: 3 stride: 2 pad: 1", wiring="x>y mask", free=True),
    one("Pooling", "global_pooling: true", wiring="x>y mask"),
    one("Pooling", "global_pooling: true pool: AVE", free=True),
    one("SPP", "pyramid_height: 1"),
    one("SPP", "pyramid_height: 3", (2, 3, 13, 10)),
    one("SPP", "pyramid_height: 2 pool: AVE"),
    one("InnerProduct", "num_output: 3 axis: 0 transpose: true"),
    one("InnerProduct", "num_output: 3 axis: -1 bias_term: false"),
    one("BatchNorm", "eps: 0.5", (5, 3)),
    one("BatchNorm", shape=(2, 3, 2, 3, 2)),
    one("BatchNorm", "use_global_stats: false", (5, 2)),
    one("BatchNorm", "use_global_stats: false eps: 0.1", free=True),
    one("LRN", "local_size: 7 alpha: 2 beta: 1.5 k: 3", free=True),
    one("LRN", "local_size: 3 alpha: -0.5 beta: -1"),
    one("LRN", "local_size: 1"),
    one("LRN", "local_size: 9 norm_region: WITHIN_CHANNEL k: 5", free=True),
    one("MVN", "across_channels: true eps: 0.5", free=True),
    one("MVN", "normalize_variance: false", (2, 3, 5)),
    one("MVN", "across_channels: true", (2, 5)),
    one("Softmax", "axis: 0"),
    one("Softmax", "axis: -2", free=True),
    one("Scale", "axis: 0 num_axes: -1 bias_term: true"),
    one("Scale", "num_axes: 0 bias_term: true", free=True),
    one("Scale", "axis: -1"),
    one("Bias", "axis: 0 num_axes: 2"),
    one("Bias", "num_axes: 0"),
    case("Scale by a scalar", inputs(x=IMAGE, z=()) + layer("Scale", "axis: 3", "x z>y")),
    case(
        "Scale by a bottom, with a bias",
        inputs(x=IMAGE, z=(4, 7)) + layer("Scale", "bias_term: true", "x z>y"),
    ),
    case(
        "Bias by a bottom",
        inputs(x=IMAGE, z=(2, 4)) + layer("Bias", "axis: 0", "x z>y"),
        {},
        {**OTHER_SIZE, "z": (3, 4)},
    ),
    case("Eltwise PROD", PAIR + layer("Eltwise", "operation: PROD", "x z x>y")),
    case("Eltwise MAX", PAIR + layer("Eltwise", "operation: MAX coeff: [2, 3]", "x z>y")),
    case("Eltwise SUM", PAIR + layer("Eltwise", "coeff: [0, 1, -2]", "x z x>y")),
    *(
        one("Reduction", f"operation: {operation} axis: {axis} coeff: -2", free=True)
        for operation, axis in (("SUM", 0), ("ASUM", 1), ("SUMSQ", -1), ("MEAN", 2))
    ),
    one("ArgMax", "top_k: 3", free=True),
    one("ArgMax", "top_k: 2 out_max_val: true", (3, 5)),
    one("ArgMax", "top_k: 2 axis: -1", free=True),
    one("ArgMax", "axis: 1", (3, 5)),
    one("ArgMax", "axis: 0", (5,)),
    one("ArgMax", "top_k: 2 axis: 2 out_max_val: true"),
    case("ArgMax of ties", X + layer("Threshold", "", "x>t") + layer("ArgMax", "top_k: 9", "t>y")),
    one("Flatten", "axis: 0"),
    one("Flatten", "axis: 2", free=True),
    one("Flatten", "axis: 0 end_axis: -2", free=True),
    one("Reshape", "shape { dim: [2, -1] } axis: 1 num_axes: 1", free=True),
    one("Reshape", "shape { dim: 1 } axis: -1", free=True),
    one("Reshape", "shape { dim: [1, 1] } axis: 2 num_axes: 0", free=True),
    one("Reshape", "shape { dim: [0, -1] } axis: -3", free=True),
    one("Reshape", "shape { }", (1, 1)),
    one("Slice", "axis: -1 slice_point: [1, 4]", wiring="x>a b c", free=True),
    one("Slice", "slice_dim: 0", wiring="x>a b"),
    one("Slice"),
    one("Split", wiring="x>a b c"),
    one("Tile", "axis: -1 tiles: 2", free=True),
    one("Tile", "axis: 0 tiles: 3"),
    one("Concat"),
    case("Concat on old axes", PAIR + layer("Concat", "concat_dim: 0", "x z x>y")),
    case("Concat from the end", PAIR + layer("Concat", "axis: -1", "x z>y")),
    case(
        "Crop",
        inputs(x=IMAGE, z=(1, 2, 3, 4)) + layer("Crop", "axis: 0 offset: [1, 2, 0, 1]", "x z>y"),
        {},
        {**OTHER_SIZE, "z": (2, 2, 9, 5)},
    ),
    case(
        "Embed",
        inputs(x=(2, 3)) + layer("Embed", "num_output: 4 input_dim: 5 bias_term: false"),
        {"x": [[0, 4, 2], [2, 1, 3]]},
    ),
    case(
        "BatchReindex",
        inputs(x=IMAGE, z=(3,)) + layer("BatchReindex", "", "x z>y"),
        {"z": [1, 0, 1]},
        {**OTHER_SIZE, "z": [2, 2, 0, 1]},
    ),
    case(
        "Filter",
        inputs(x=(3, 4, 2), z=(3,), keep=(3, 1))
        + layer("Filter", "", "x z keep>a b")
        + layer("InnerProduct", "num_output: 2 axis: 2", "a>y"),
        {"keep": [[1], [0], [-0.5]]},
        {"keep": [[0], [2], [0]]},
    ),
    case(
        "Parameter and DummyData",
        inputs(x=(2, 3))
        + layer("Parameter", "shape { dim: [2, 3] }", ">p")
        + layer("DummyData", "shape { dim: [2, 3] } data_filler { value: 2 }", ">d e")
        + layer("DummyData", "num: 1 channels: 2 height: 1 width: 3", ">old")
        + layer("Eltwise", "", "x p d>y"),
    ),
    *(
        case(
            f"{kind} {name}",
            SEQUENCE + more + layer(kind, f"num_output: 4 {exposed}", wiring),
            FLAGS,
            {"x": (5, 3, 3, 2), "flags": np.eye(5, 3) == 0, **three_streams},
        )
        for kind, states in (("RNN", "h"), ("LSTM", "h c"))
        for name, more, exposed, wiring, three_streams in (
            ("plain", "", "", "x flags>y", {}),
            ("with a static input", inputs(s=(2, 3, 2)), "", "x flags s>y", {"s": (3, 3, 2)}),
            (
                "with its states exposed",
                inputs(s=(2, 3), **dict.fromkeys(states.split(), STATE)),
                "expose_hidden: true",
                f"x flags s {states}>y {states.upper()}",
                {"s": (3, 3), **dict.fromkeys(states.split(), (1, 3, 4))},
            ),
        )
    ),
    case(
        "a layer's own phase",
        X + layer("BatchNorm", extra="phase: TRAIN"),
    ),
    case(
        "loosely shared blobs",
        inputs(x=(2, 6), z=(2, 4))
        + layer("InnerProduct", "num_output: 4", "x>a", extra='param { name: "w" }')
        + layer(
            "InnerProduct",
            "num_output: 6",
            "z>b",
            extra='param { name: "w" share_mode: PERMISSIVE }',
        ),
    ),
    case(
        "work in place on a view reaches its bottom",
        X
        + layer("TanH", "", "x>t")
        + layer("Flatten", "", "t>flat")
        + layer("ReLU", "", "flat>flat", "relu")
        + layer("Power", "shift: 1", "t>y"),
        {},
        OTHER_SIZE,
    ),
    case(
        "work in place on one top of a Split reaches the other",
        X
        + layer("Split", "", "x>a b")
        + layer("ReLU", "", "a>a", "relu")
        + layer("TanH", "", "b>y"),
    ),
    case("work in place on the input", X + layer("Scale", "", "x>x", "scale")),
]

REFUSED = [
    (X + layer("Convolution", "kernel_size: 3"), "num_output"),
    (X + layer("Convolution", "num_output: 2"), "kernel size"),
    (X + layer("Convolution", CONV + "kernel_h: 3 kernel_w: 3"), "both kernel_size"),
    (X + layer("Convolution", CONV + "stride: [1, 1, 1]"), "3 of stride"),
    (X + layer("Convolution", CONV + "stride: 0"), "stride"),
    (X + layer("Convolution", "num_output: 2 kernel_size: 9"), "does not fit"),
    (X + layer("Convolution", CONV + "bias_term: false", extra="param {} param {}"), "2 of param"),
    (X + layer("Pooling", "kernel_size: 3 pad_h: 1"), "pad_w"),
    (X + layer("Pooling", "kernel_size: 0 global_pooling: true"), "global"),
    (X + layer("Pooling", "kernel_size: 3 pool: AVE", "x>y mask"), "only MAX"),
    (X + layer("Pooling", "kernel_size: 3 pad: 1 pool: STOCHASTIC"), "no pad"),
    (inputs(x=(2, 3, 4)) + layer("Pooling", "kernel_size: 2"), "4 axes"),
    (X + layer("SPP", "pyramid_height: 5"), "pad must be below"),
    (X + layer("InnerProduct"), "num_output"),
    (X + layer("LRN", "local_size: 4"), "odd"),
    (X + layer("Exp", "base: 0"), "base"),
    (X + layer("Log", "base: 1"), "base"),
    (X + layer("Softmax", "axis: 4"), "no axis 4"),
    (X + layer("Scale", "axis: 2 num_axes: 3"), "num_axes"),
    (X + layer("BatchNorm", extra="param { lr_mult: 1 }"), "lr_mult"),
    (X + layer("Reshape", "shape { dim: [5, -1] }"), "does not reshape"),
    (X + layer("Reshape", "shape { dim: [-1, -1] }"), "only one"),
    (X + layer("Slice", "", "x>a b c"), "do not divide"),
    (X + layer("Slice", "slice_point: [2, 1]", "x>a b c"), "must rise"),
    (X + layer("Slice", "axis: 1 slice_dim: 1", "x>a b"), "both axis"),
    (X + layer("Tile"), "tiles"),
    (X + layer("ArgMax", "axis: 1 top_k: 5"), "top_k"),
    (X + layer("ReLU", "", "x x>y"), "2 bottoms"),
    (X + layer("ReLU", extra="include { phase: TEST } exclude { phase: TRAIN }"), "both include"),
    (X + layer("ReLU", extra="loss_weight: [1, 2]"), "loss_weight"),
    (X + layer("ReLU", extra="propagate_down: [true, true]"), "propagate_down"),
    (X + layer("ReLU") + layer("TanH", "", "x>x", "late"), "also reads"),
    *((X + layer(kind, "", "x>x", "y"), "in place") for kind in ("AbsVal", "Flatten", "Split")),
    (X + layer("Reshape", "shape { dim: -1 }", "x>x", "y"), "in place"),
    (PAIR + layer("Eltwise", "operation: PROD coeff: [1, 2]", "x z>y"), "no coeff"),
    (PAIR + layer("Eltwise", "coeff: 1", "x z>y"), "one coeff"),
    (PAIR + layer("Crop", "offset: 1", "x z>y"), "does not fit"),
    (inputs(x=IMAGE, z=(2, 4, 7, 5)) + layer("Concat", "", "x z>y"), "only on axis 1"),
    (inputs(x=IMAGE, z=(3,)) + layer("SoftmaxWithLoss", "", "x z>y"), "labels"),
    (inputs(x=IMAGE, z=(2, 3)) + layer("EuclideanLoss", "", "x z>y"), "do not go together"),
    (inputs(x=(2**16, 2**16)), "limit"),
    (SEQUENCE + layer("LSTM", "num_output: 4", "x x>y"), "steps and streams"),
    (
        X
        + layer("Scale", "", "x>a", extra='param { name: "w" }')
        + layer("Scale", "axis: 2", "x>b", extra='param { name: "w" }'),
        "shares 'w'",
    ),
    (inputs(x=(5,)) + layer("BatchNorm"), "no axis 1"),
]


def compare(net, feeds, real_caffe, folder):
    net.save(folder / "net.prototxt", folder / "weights.caffemodel")
    exported = Exported(net, folder / "net.onnx")
    for given, want in zip(feeds, real_caffe(folder, *feeds), strict=True):
        for got in (net.run(given, outputs=net.blob_shapes), exported.run(given)):
            for name, array in got.items():
                assert_close(array, want[name], name)


@pytest.mark.parametrize(("text", "feeds"), CASES)
def test_every_blob_equals_caffes(caffe, real_caffe, tmp_path, text, feeds):
    net = caffe.load(text.encode())
    make_up_weights(net)
    compare(net, [feed(net, **given) for given in feeds], real_caffe, tmp_path)


@pytest.mark.parametrize("method", ["MAX", "AVE"])
@pytest.mark.parametrize("fixed", [False, True])
def test_pooling_at_every_remainder(caffe, real_caffe, tmp_path, method, fixed):
    windows = [(k, s, p) for k, s in itertools.product((1, 2, 3, 4), repeat=2) for p in range(k)]
    text = inputs(x=(1, 1, 5, 6)) + "".join(
        layer("Pooling", f"pool: {method} kernel_size: {k} stride: {s} pad: {p}", f"x>k{k}s{s}p{p}")
        for k, s, p in windows
    )
    (tmp_path / "net.prototxt").write_text(text)
    net = caffe.load(text.encode())
    feeds = [feed(net, x=(1, 1, size, size + 1)) for size in (4, 5, 6, 7)]
    for given, want in zip(feeds, real_caffe(tmp_path, *feeds), strict=True):
        sized = caffe.load(text.encode(), input_shapes={"x": given["x"].shape}) if fixed else net
        for name, array in Exported(sized, tmp_path / "onnx", fixed_size=fixed).run(given).items():
            assert_close(array, want[name], name)


def test_a_graph_of_fixed_size_is_made_again_for_another(caffe, real_caffe, tmp_path):
    text = (
        X
        + layer("Convolution", CONV + "stride: 2", "x>a")
        + layer("SPP", "pyramid_height: 2", "x>b")
    )
    net = caffe.load(text.encode())
    make_up_weights(net)
    net.save(tmp_path / "net.prototxt", tmp_path / "weights.caffemodel")
    feeds = [feed(net, x=(1, 4, size, 6)) for size in (7, 2, 9, 4, 2, 7)]
    for given, want in zip(feeds, real_caffe(tmp_path, *feeds), strict=True):
        for name in "ab":
            assert_close(net.run(given, outputs=name)[name], want[name], name)


@pytest.mark.parametrize("kernel", [3, 4, 5, 6])
def test_layers_that_the_weights_lack_keep_their_fillers(caffe, real_caffe, tmp_path, kernel):
    trained = X + layer("Convolution", CONV, "x>a")
    bilinear = f'num_output: 6 group: 6 kernel_size: {kernel} weight_filler {{ type: "bilinear" }}'
    later = [
        layer("Deconvolution", bilinear + " stride: 2 bias_filler { value: -0.1 }", "a>b"),
        layer("PReLU", "", "b>c"),
        layer("Scale", "bias_term: true", "c>d"),
        layer("BatchNorm", "eps: 4", "d>y"),
    ]
    first = caffe.load(trained.encode())
    make_up_weights(first)
    first.save(tmp_path / "net.prototxt", tmp_path / "weights.caffemodel")
    (tmp_path / "net.prototxt").write_text(trained + "".join(later))
    net = caffe.load(tmp_path / "net.prototxt", tmp_path / "weights.caffemodel")
    assert [each.layer for each in net.problems] == list("bcdy")
    assert_close(net.run(feed(net))["y"], real_caffe(tmp_path, feed(net))[0]["y"])


@pytest.mark.parametrize(("text", "cause"), REFUSED, ids=[cause for _, cause in REFUSED])
def test_what_caffe_refuses_is_refused(caffe, real_caffe, tmp_path, text, cause):
    (tmp_path / "net.prototxt").write_text(text)
    assert real_caffe(tmp_path) is None
    with fails("INVALID_MODEL", cause):
        caffe.load(text.encode())


def test_stochastic_pooling_weighs_each_number_by_itself(caffe):
    """Caffe has this only for a GPU."""
    net = caffe.load(
        (
            inputs(x=(1, 1, 2, 5)) + layer("Pooling", "pool: STOCHASTIC kernel_size: 2 stride: 2")
        ).encode()
    )
    (y,) = net.run([[[[1, 2, 0, 0, 1], [3, 4, 0, 0, 3]]]]).values()
    np.testing.assert_allclose(y.ravel(), [30 / 10, 0, 10 / 4], rtol=1e-6)
