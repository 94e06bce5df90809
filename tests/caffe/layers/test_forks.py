"""The layers that the installed Caffe lacks, against plain loops that follow their source."""

import itertools
import math

import numpy as np
import pytest

from outboard.caffe import schema
from tests.caffe.corpus import Case, Exported, assert_close, make_up_weights, noise
from tests.caffe.nets import feed, inputs, layer
from tests.support import fails

X = inputs(x=(2, 6, 5, 4))


@pytest.fixture
def agrees(caffe, tmp_path):
    """Checks a net's "y", run and exported, against a function of its inputs and its blobs."""

    def check(text, reference, *feeds):
        net = caffe.load(text.encode())
        assert not net.problems
        params = make_up_weights(net).get("y", [])
        exported = Exported(net, tmp_path / "net.onnx", outputs="y")
        for given in feeds or ({}, {"x": (3, 6, 7, 9)}):
            arrays = feed(net, **given)
            want = np.asarray(reference(*arrays.values(), *params), np.float32)
            assert_close(net.run(arrays, outputs="y")["y"], want)
            assert_close(exported.run(arrays)["y"], want)

    return check


def test_activations(agrees):
    wide = X + layer("Power", "scale: 10", "x>a")
    agrees(wide + layer("ReLU6", "", "a>y"), lambda x: np.clip(10 * x, 0, 6))
    agrees(
        wide + layer("ReLU6", "negative_slope: 0.1", "a>y"),
        lambda x: np.minimum(np.where(x > 0, 10 * x, x), 6),
    )
    agrees(X + layer("Swish", "beta: 2"), lambda x: x / (1 + np.exp(-2 * x)))
    agrees(X + layer("Clip", "min: -0.5 max: 0.25"), lambda x: np.clip(x, -0.5, 0.25))
    agrees(X + layer("Clip", "min: 0.5 max: 0.25"), lambda x: np.full_like(x, 0.5))
    agrees(X + layer("Dropout", "dropout_ratio: 0.25 scale_train: false"), lambda x: 0.75 * x)


@pytest.mark.parametrize("rounding", ["round_mode: FLOOR", "ceil_mode: false"])
def test_pooling_that_rounds_down(agrees, rounding):
    def pooled(x):
        padded = np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)])
        windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), axis=(2, 3))
        return windows[:, :, ::2, ::2].mean(axis=(4, 5))

    agrees(X + layer("Pooling", f"pool: AVE kernel_size: 3 stride: 2 pad: 1 {rounding}"), pooled)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [("DepthwiseConvolution", "num_output: 6 group: 6"), ("ConvolutionDepthwise", "num_output: 1")],
)
def test_depthwise_convolution_by_its_other_names(agrees, kind, settings):
    def convolved(x, weights, bias):
        windows = np.lib.stride_tricks.sliding_window_view(x, (3, 3), axis=(2, 3))
        return np.einsum("nchwij,cij->nchw", windows, weights[:, 0]) + bias[:, None, None]

    agrees(X + layer(kind, f"{settings} kernel_size: 3"), convolved)


@pytest.mark.parametrize("shape", [(2, 6), (2, 6, 1, 1)])
def test_axpy(agrees, shape):
    text = inputs(a=shape) + X + inputs(z=(2, 6, 5, 4)) + layer("Axpy", "", "a x z>y")
    agrees(text, lambda a, x, z: a.reshape(2, 6, 1, 1) * x + z, {})


def test_shuffle_channel(agrees):
    agrees(X + layer("ShuffleChannel", "group: 2"), lambda x: x[:, [0, 3, 1, 4, 2, 5]])


def test_yolos_upsample(agrees):
    agrees(X + layer("Upsample", "scale: 3"), lambda x: x.repeat(3, axis=2).repeat(3, axis=3))


@pytest.mark.parametrize(
    ("settings", "feeds"),
    [("upsample_h: 5 upsample_w: 4", [{}]), ("pad_out_h: true", [{}, {"x": (1, 6, 7, 8)}])],
)
def test_segnets_upsample(agrees, settings, feeds):
    def maxima_in_place(x):
        y = np.zeros_like(x)
        for row, column in itertools.product(range(0, x.shape[2], 2), range(0, x.shape[3], 2)):
            window = np.s_[:, :, row : row + 2, column : column + 2]
            y[window] = x[window] * (x[window] == x[window].max(axis=(2, 3), keepdims=True))
        return y

    pool = layer("Pooling", "kernel_size: 2 stride: 2", "x>p mask")
    agrees(X + pool + layer("Upsample", settings, "p mask>y"), maxima_in_place, *feeds)


def interpolated(x, sizes):
    for axis, size in enumerate(sizes, 2):
        known, wanted = np.arange(x.shape[axis]), np.linspace(0, x.shape[axis] - 1, size)
        x = np.apply_along_axis(lambda row: np.interp(wanted, known, row), axis, x)  # noqa: B023
    return x


@pytest.mark.parametrize(
    ("settings", "crop", "size"),
    [
        ("zoom_factor: 3", slice(None), lambda n: n + 2 * (n - 1)),
        ("shrink_factor: 2", slice(None), lambda n: (n - 1) // 2 + 1),
        ("shrink_factor: 2 zoom_factor: 4", slice(None), lambda n: (n - 1) // 2 * 4 + 1),
        ("height: 1 width: 1", slice(None), lambda n: 1),
        ("height: 3 width: 3 zoom_factor: 2", slice(None), lambda n: 2 * n - 1),
        ("height: 3 width: 3 zoom_factor: 2 shrink_factor: 4", slice(None), lambda n: 3),
        ("zoom_factor: 2 pad_beg: -1 pad_end: -1", slice(1, -1), lambda n: 2 * n - 1),
    ],
)
def test_interp(agrees, settings, crop, size):
    def resized(x):
        cropped = x[:, :, crop, crop]
        return interpolated(cropped, map(size, cropped.shape[2:]))

    agrees(X + layer("Interp", settings), resized)


def test_interp_to_the_size_of_another_blob(agrees):
    text = X + inputs(z=(1, 1, 9, 3)) + layer("Interp", "", "x z>y")
    agrees(text, lambda x, z: interpolated(x, z.shape[2:]), {}, {"z": (1, 1, 2, 11)})
    text = X + inputs(z=(1, 1, 9, 3)) + layer("Interp", "height: 2 width: 7", "x z>y")
    agrees(text, lambda x, z: interpolated(x, (2, 7)))


def test_roi_pooling(agrees):
    def spans(start, end, bins):
        start, end = (math.floor(corner * 0.5 + 0.5) for corner in (start, end))
        step = max(end - start + 1, 1) / bins
        return [
            slice(start + math.floor(i * step), start + math.ceil(i * step + step))
            for i in range(bins)
        ]

    def largest(window):
        return window.max(axis=(1, 2)) if window.size else np.zeros(6)

    def pooled(x, regions):
        cells = [
            [[largest(x[int(n), :, h, w]) for w in spans(x0, x1, 4)] for h in spans(y0, y1, 2)]
            for n, x0, y0, x1, y1 in regions
        ]
        return np.moveaxis(np.array(cells), 3, 1)

    pool = layer("ROIPooling", "pooled_h: 2 pooled_w: 4 spatial_scale: 0.5", "x r>y")
    regions = [[0, 0, 0, 6, 8], [1, 1, 3, 5, 5], [1, 4, 4, 30, 30], [0, 5, 5, 2, 2]]
    agrees(X + inputs(r=(1, 5)) + pool, pooled, {"r": regions})


@pytest.mark.parametrize("settings", ["scale_bias: true", "scale_filler { value: 1 }"])
def test_nvcaffes_batch_norm(caffe, settings):
    """It ignores its third blob and use_global_stats, and eps is at least 1e-5."""
    norm = layer("BatchNorm", f"{settings} eps: 0 use_global_stats: false", "c>y")
    net = caffe.load(
        (X + layer("Convolution", "num_output: 2 kernel_size: 1", "x>c") + norm).encode()
    )
    make_up_weights(net)
    mean, variance, gain, bias = np.array([[1, -1], [1e-5, 4], [2, 3], [0.5, 0]])[..., None, None]
    net.set_params({"y": [mean.ravel(), variance.ravel(), [9], gain.ravel(), bias.ravel()]})
    blobs = net.run(feed(net), outputs=["c", "y"])
    want = (blobs["c"] - mean) / np.sqrt(variance + 1e-5) * gain + bias
    assert_close(blobs["y"], want)
    folded = net.fold_batch_norm()
    assert folded.folded == {"y": "c"}
    assert_close(folded.run(feed(net))["y"], want)
    assert net.batch_norms()["y"].scale.tolist() == [2, 3]


def test_nvcaffes_half_precision_weights(caffe):
    raw = b"\x50\x02\x62\x04" + np.array([1.5, -2], "<f2").tobytes()
    blob = schema.BlobProto.FromString(
        schema.BlobProto(shape={"dim": [2]}).SerializeToString() + raw
    )
    weights = schema.NetParameter(layer=[{"name": "y", "blobs": [blob]}]).SerializeToString()
    net = caffe.load((inputs(x=(1, 2)) + layer("Scale")).encode(), weights)
    assert net.run([[2, 3]])["y"].tolist() == [[3, -6]]


@pytest.mark.parametrize("spatial", ["true", "false"])
@pytest.mark.parametrize("shared", ["true", "false"])
def test_normalize(agrees, spatial, shared):
    def normalized(x, scale):
        axes = (1, 2, 3) if spatial == "true" else 1
        return x / np.sqrt((x * x).sum(axes, keepdims=True) + 0.5) * scale.reshape(-1, 1, 1)

    settings = f"across_spatial: {spatial} channel_shared: {shared} eps: 0.5"
    agrees(X + layer("Normalize", settings), normalized)


@pytest.mark.parametrize(
    ("settings", "image", "steps"),
    [("", None, None), ("img_h: 40 img_w: 50 step: 7", (50, 40), (7, 7))],
)
def test_prior_box(agrees, settings, image, steps):
    def priors(x, picture):
        extent = np.array(image or picture.shape[:1:-1])
        step = steps or extent / x.shape[:1:-1]
        sizes = np.array([(8, 8), (12, 12), (8 * 2, 8 / 2)])
        boxes = [
            (np.add((column, row), 0.25) * step + side * size / 2) / extent
            for row, column in np.ndindex(x.shape[2:])
            for size in sizes
            for side in (-1, 1)
        ]
        return [[np.clip(boxes, 0, 1).ravel(), np.full(2 * len(boxes), 0.3)]]

    fixed = (
        "min_size: 8.9 max_size: 18.5 aspect_ratio: [4, 1, 4] flip: false clip: true variance: 0.3"
    )
    text = (
        X
        + inputs(z=(2, 3, 30, 20))
        + layer("PriorBox", f"{fixed} offset: 0.25 {settings}", "x z>y")
    )
    agrees(text, priors, {}, {"x": (1, 6, 2, 3), "z": (1, 3, 16, 33)})


def decoded(offset, prior, variance, settings):
    offset = offset if settings.variance_encoded_in_target else offset * variance
    size = prior[2:] - prior[:2]
    if settings.code_type == schema.PriorBoxParameter.CORNER:
        return prior + offset
    if settings.code_type == schema.PriorBoxParameter.CORNER_SIZE:
        return prior + offset * np.tile(size, 2)
    centre, half = (prior[:2] + prior[2:]) / 2 + offset[:2] * size, np.exp(offset[2:]) * size / 2
    return np.concatenate([centre - half, centre + half])


def overlap(a, b):
    sides = np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2])
    if sides.min() <= 0:
        return 0
    return sides.prod() / ((a[2:] - a[:2]).prod() + (b[2:] - b[:2]).prod() - sides.prod())


def detected(offsets, scores, priors, settings):
    nms, rows, (corners, variances) = settings.nms_param, [], priors.reshape(2, -1, 4)
    floor = settings.confidence_threshold if settings.HasField("confidence_threshold") else -np.inf
    for image, label in np.ndindex(len(scores), settings.num_classes):
        own = scores[image].reshape(len(corners), -1)[:, label]
        moves = offsets[image].reshape(len(corners), -1, 4)[
            :, label * (not settings.share_location)
        ]
        kept, threshold = [], nms.nms_threshold
        for i in np.argsort(-own, kind="stable")[: nms.top_k if nms.HasField("top_k") else None]:
            box = decoded(moves[i], corners[i], variances[i], settings)
            alone = all(overlap(box, other) <= threshold for other in kept)
            if alone and own[i] > floor and label != settings.background_label_id:
                kept.append(box)
                rows.append([image, label, own[i], *box])
                threshold *= nms.eta if threshold > 0.5 else 1
    if settings.keep_top_k >= 0:
        rank = [sum(o[0] == row[0] and o[2] > row[2] for o in rows) for row in rows]
        rows = [row for row, better in zip(rows, rank, strict=True) if better < settings.keep_top_k]
    return [[rows or [[image] + [-1] * 6 for image in range(len(scores))]]]


@pytest.mark.parametrize(
    "settings",
    [
        "",
        "code_type: CENTER_SIZE keep_top_k: 7 nms_param { top_k: 12 }",
        "code_type: CORNER_SIZE background_label_id: -1 confidence_threshold: 0.1 keep_top_k: 500",
        "share_location: false background_label_id: 1 nms_param { top_k: 500 nms_threshold: 0.1 }",
        "variance_encoded_in_target: true",  # Many of its boxes are inside out.
        "nms_param { nms_threshold: 0.9 eta: 0.8 } confidence_threshold: -0.5",
        "nms_param { nms_threshold: 1.5 }",
        "confidence_threshold: 2",
        "keep_top_k: 0",
        "nms_param { top_k: 0 }",
    ],
)
def test_detection_output(caffe, agrees, settings):
    message = caffe.message("DetectionOutputParameter", f"num_classes: 3 {settings}")
    parsed = schema.DetectionOutputParameter.FromString(message.serialize())
    width = 30 * 4 * (1 if parsed.share_location else 3)
    corners = noise("priors", 0, (30, 4)) * 0.1 + [0.2, 0.2, 0.7, 0.7]
    priors = [[corners.ravel(), np.tile([0.1, 0.1, 0.2, 0.2], 30)]]
    text = inputs(a=(2, width), b=(2, 90), p=(1, 2, 120))
    text += layer("DetectionOutput", f"num_classes: 3 {settings}", "a b p>y")
    larger = {"a": (3, width), "b": (3, 90), "p": priors}
    agrees(text, lambda *arrays: detected(*arrays, parsed), {"p": priors}, larger)


def test_published_nets_of_forks(caffe):
    half = Case("caffe/forks/alexnet_nvcaffe_fp16").load(caffe)
    assert half.blob_shapes == Case("caffe/nets/alexnet").load(caffe).blob_shapes
    assert [each.severity for each in half.problems] == ["warning"] * 4
    assert "default_forward_type" in half.problems[0].text
    assert not Case("caffe/forks/mobilenet_v2_bom").load(caffe).problems


def test_the_top_of_an_unknown_layer_can_be_fed(caffe):
    case = Case("caffe/forks/faster_rcnn_zf")
    whole = case.load(caffe)
    (problem,) = whole.problems
    assert (problem.layer, whole.blob_shapes["cls_prob"]) == ("proposal", None)
    assert "rpn.proposal_layer.ProposalLayer" in problem.text
    assert case.load(caffe, input_shapes={"rois": (300, 5)}).blob_shapes["cls_prob"] == (300, 21)

    net = caffe.load(
        (
            X + layer("ReLU", "", "x>a") + layer("Magic", "", "a>b") + layer("AbsVal", "", "b>y")
        ).encode()
    )
    assert net.run(feed(net), outputs="a")["a"].min() == 0
    assert net.run({"b": [-2]})["y"].tolist() == [2]
    with fails("UNSUPPORTED", "layer 'b' .Magic.: unknown layer type"):
        net.run(feed(net))


@pytest.mark.parametrize(
    ("settings", "extra", "blocks"),
    [
        ("avg_include_pad: false", "", "pooling_param.avg_include_pad"),
        ("pool: MEDIAN", "", "pooling_param.pool: MEDIAN"),
        ("strid: 2", "", "strid .did you mean 'stride'"),
        ("", "quantization_param { bits: 4 }", "quantization_param"),
        ("", "include { phase: CALIBRATE }", "CALIBRATE"),
        ("engine: MKL2017", "", None),
        ("", "forward_type: FLOAT16", None),
        ("", "loss_param { class_weighting: 2 }", None),
    ],
)
def test_an_unknown_field_blocks_only_where_it_could_matter(
    caffe, tmp_path, settings, extra, blocks
):
    net = caffe.load((X + layer("Pooling", f"kernel_size: 1 {settings}", extra=extra)).encode())
    (problem,) = net.problems
    assert (problem.line, problem.layer, net.blob_shapes["y"]) == (2, "y", (2, 6, 5, 4))
    net.save(tmp_path / "net.prototxt")
    assert len(caffe.open(tmp_path / "net.prototxt").read().unknown_fields) == 1
    if blocks:
        with fails("UNSUPPORTED", blocks):
            net.to_onnx(tmp_path / "net.onnx")
    else:
        np.testing.assert_equal(net.run(feed(net))["y"], feed(net)["x"])


def test_an_unknown_field_may_explain_a_mistake_further_on(caffe):
    text = (
        X
        + layer("Pooling", "kernel_size: 2 same_size: true", "x>a")
        + layer("Eltwise", "", "x a>y")
    )
    assert [each.severity for each in caffe.load(text.encode()).problems] == ["blocker"] * 2


def test_a_forks_layers_in_the_old_format(caffe):
    text = """input: "x" input_dim: [1, 1, 2, 2]
        layers { name: "y" type: INTERP bottom: "x" top: "y" interp_param { zoom_factor: 2 } }
        layers { name: "z" type: BN bottom: "y" top: "z" bn_param { mode: 1 } }"""
    net = caffe.load(text.encode())
    assert (net.blob_shapes["y"], net.blob_shapes["z"]) == ((1, 1, 3, 3), None)
    assert {(each.line, each.layer) for each in net.problems} == {(3, "z")}


def test_a_number_that_forks_clash_on_is_not_guessed(caffe):
    text = X + layer("Pooling", "kernel_size: 2 stride: 2 round_mode: FLOOR")
    net = caffe.load(caffe.open(text.encode()).serialize())
    with fails("UNSUPPORTED", "field 13 .* round_mode in one fork and ceil_mode"):
        net.run(feed(net))
