"""Caffe's files in every form, and its layers under odd settings."""

import json
import math
from functools import cache

import numpy as np
import pytest
from google.protobuf import json_format, text_format

from outboard.caffe import schema
from outboard_workers.caffe.layers.base import LayerType
from tests.caffe.corpus import make_up_weights
from tests.caffe.nets import feed
from tests.hostile.mutating import (
    EDGES,
    damage_field,
    damage_message,
    damaged_bytes,
    damaged_json,
    damaged_text,
)
from tests.hostile.searching import Target, attempted, search
from tests.support import shared

SMALL_FILE = 3000
#: A pass needs memory and time in proportion to these, as it would in Caffe.
SMALL_BLOBS, FEW_FLOPS = 10**6, 10**8
IMAGE = (2, 4, 7, 6)
#: Valid settings and bottoms, for the types that do not take defaults and images.
VALID = {
    **dict.fromkeys(
        ("Convolution", "DepthwiseConvolution", "ConvolutionDepthwise", "Deconvolution", "Im2col"),
        ("num_output: 4 kernel_size: 2", None),
    ),
    **dict.fromkeys(("LSTM", "RNN"), ("num_output: 3", [(5, 2, 3), (5, 2)])),
    **dict.fromkeys(("Input", "DummyData", "Parameter"), ("shape { dim: [2, 3] }", None)),
    "Axpy": ("", [(2, 4), IMAGE, IMAGE]),
    "BatchReindex": ("", [IMAGE, (3,)]),
    "Clip": ("min: 0 max: 1", None),
    "DetectionOutput": ("num_classes: 2", [(2, 12), (2, 6), (1, 2, 12)]),
    "Embed": ("num_output: 2 input_dim: 3", None),
    "Filter": ("", [IMAGE, (2,)]),
    "InnerProduct": ("num_output: 2", None),
    "Interp": ("zoom_factor: 2", None),
    "Pooling": ("kernel_size: 3 stride: 2", None),
    "PriorBox": ("min_size: 2 aspect_ratio: 2", None),
    "Reshape": ("shape { dim: [0, -1] }", None),
    "ROIPooling": ("pooled_h: 2 pooled_w: 2", [IMAGE, (3, 5)]),
    "SPP": ("pyramid_height: 2", None),
    "Tile": ("tiles: 2", None),
    "Upsample": ("scale: 2", None),
}


@pytest.fixture
def target(workers):
    with Target(workers, "caffe") as caffe:
        yield caffe


@cache
def small(*patterns):
    paths = sorted(path for pattern in patterns for path in shared("caffe").glob(pattern))
    return [path for path in paths if path.stat().st_size < SMALL_FILE]


@cache
def definitions():
    """Nets of all three generations, as messages."""
    paths = small("quirks/*/net.prototxt", "nets/*/net.prototxt", "train/*/net.prototxt")
    return [text_format.Parse(path.read_text(), schema.NetParameter()) for path in paths]


def odd_definition(random):
    net = schema.NetParameter()
    net.CopyFrom(random.choice(definitions()))
    damage_message(random, net)
    return net


def odd_prototxt(random):
    return damaged_text(random, random.choice(small("*/*/*.prototxt")).read_bytes())


def odd_json(random):
    fields = json_format.MessageToDict(odd_definition(random))
    if random.random() < 0.3:
        fields["@unknown"] = ["fork_param { a: 1 }", "77: 0x00000001"]
    return json.dumps(damaged_json(random, fields)).encode()


def odd_binary(random):
    if random.random() < 0.5:
        return damaged_bytes(random, odd_definition(random).SerializePartialToString())
    return damaged_bytes(
        random, random.choice(small("*/*/*.caffemodel", "*/*/*.binaryproto")).read_bytes()
    )


def odd_net(random):
    net = odd_definition(random)
    if random.random() < 0.3:
        return (net.SerializePartialToString(),)
    return (text_format.MessageToString(net).encode(),)


def odd_weights(random):
    path = random.choice(small("quirks/*/weights.caffemodel"))
    if random.random() < 0.5:
        weights = damaged_bytes(random, path.read_bytes())
    else:
        damage_message(random, stored := schema.NetParameter.FromString(path.read_bytes()))
        weights = stored.SerializePartialToString()
    return path.with_name("net.prototxt").read_bytes(), weights


def odd_solver(random):
    text = random.choice(small("solvers/*/solver.prototxt")).read_bytes()
    if random.random() < 0.3:
        return damaged_text(random, text)
    solver = text_format.Parse(text.decode(), schema.SolverParameter())
    if random.random() < 0.3:
        solver.net_param.CopyFrom(random.choice(definitions()))
    damage_message(random, solver)
    return text_format.MessageToString(solver).encode()


def odd_layer(random):
    name, kind = random.choice(sorted(LayerType.registry.items()))
    settings, shapes = VALID.get(name, ("", None))
    bottoms, tops = (
        count if isinstance(count, int) else random.choice([count[0], *count[:3]])
        for count in (kind.bottoms, kind.tops)
    )
    shapes = [list(shape) for shape in shapes or [IMAGE] * bottoms]
    if random.random() < 0.5:
        _distort(random, shapes)
    net = schema.NetParameter(input=[f"x{index}" for index in range(len(shapes))])
    for shape in shapes:
        net.input_shape.add(dim=shape)
    layer = net.layer.add(name="y", type=name, bottom=net.input, top=map("y{}".format, range(tops)))
    if kind.settings_field:
        own = text_format.Parse(settings, getattr(layer, kind.settings_field))
        for _ in range(random.randrange(4)):
            damage_field(random, own, random.choice(own.DESCRIPTOR.fields))
    return (text_format.MessageToString(net).encode(),)


def _distort(random, shapes):
    """The same change to some of the shapes, so that they may still agree."""
    axis, length = random.randrange(5), random.choice((1, 1, 4))
    sizes = random.choice(([], [0], [1], [1], [3], [1, 1], [random.choice(EDGES)]))
    for shape in shapes:
        if random.random() < 0.8:
            shape[axis : axis + length] = sizes


def exercise_message(caffe, content):
    """What opens can be written in each form, and that opens again."""
    attempted(caffe.check, content)
    message = caffe.open(content)
    attempted(message.arrays)
    for form in ("text", "json", "binary"):
        if written := message.serialize(form):
            assert attempted(caffe.open, written, message.type), f"its {form} form does not open"
    attempted(message.upgrade)


def exercise_net(caffe, files, scratch):
    net = caffe.load(*files)
    net.draw(scratch)
    caffe.diff(net, files[0])
    attempted(net.deploy)
    shapes = [*net.blob_shapes.values(), *(s for each in net.layers for s in each.param_shapes)]
    if sum(math.prod(n or 1 for n in shape or ()) for shape in shapes) > SMALL_BLOBS:
        return
    if not files[1:]:
        with np.errstate(all="ignore"):
            attempted(make_up_weights, net)
    net.batch_norms()
    attempted(net.fold_batch_norm)
    attempted(net.save, scratch, scratch)
    attempted(net.to_onnx, scratch)
    if net.flops < FEW_FLOPS and None not in map(net.blob_shapes.get, net.inputs):
        # Some shapes depend on the numbers, and an input's is lost to work in place.
        foreseen = not any(
            each.type in ("Filter", "DetectionOutput")
            or {*each.tops} & {*each.bottoms} & {*net.inputs}
            for each in net.layers
        )
        for name, array in net.run(feed(net)).items():
            assert not foreseen or array.shape == net.blob_shapes[name], "its shape was misjudged"


@pytest.mark.parametrize("make", [odd_prototxt, odd_json, odd_binary])
def test_messages(target, make):
    search(make, exercise_message, 100, target)


@pytest.mark.parametrize(("make", "rounds"), [(odd_net, 80), (odd_weights, 80), (odd_layer, 250)])
def test_nets(target, tmp_path, make, rounds):
    search(make, lambda *given: exercise_net(*given, tmp_path / "out"), rounds, target)


def test_solvers(target):
    search(odd_solver, lambda caffe, content: caffe.solver(content), 150, target)
