"""The Caffe corpus, by way of ONNX and a SavedModel to TFLite."""

import numpy as np
import pytest

from tests.caffe.corpus import Case, make_up_weights
from tests.support import SOAK
from tests.tensorflow.onnx.graphs import inner_transposes

HEAVIEST = ("alexnet", "caffenet_v0", "fcn8s", "resnet152", "vgg_ssd300")


def large_but(names, *quick):
    def marks(name):
        left = name.endswith(HEAVIEST) and not SOAK
        yield pytest.mark.skipif(left, reason="it converts for minutes; left to make soak")
        if not name.endswith(quick):
            yield pytest.mark.large

    return [pytest.param(name, marks=list(marks(name))) for name in names]


def exported(ob, name, path, inner_blobs=False):
    """Writes the net's ONNX. With ``inner_blobs``, its outputs are all that Caffe recorded."""
    case = Case(name)
    net = case.load(ob.caffe)
    if case.recorded["run"]["weights"] == "recipe":
        make_up_weights(net)
    outputs = list(case.recorded["run"]["shapes"]) if inner_blobs else ()
    net.to_onnx(path, outputs=outputs, verify=False)
    return case, net


def assert_matches_caffe(ob, name, folder):
    case, net = exported(ob, name, folder / "net.onnx", inner_blobs=True)
    model = ob.tensorflow.load(folder / "net.onnx", verify=False)
    model.to_tflite(folder / "net.tflite", verify=False)
    names = [spec.name for spec in model.signatures["serving_default"].inputs]
    inputs = {name: array for name, array in case.inputs().items() if name in names}
    for runner in (model, ob.tflite.load(folder / "net.tflite")):
        outputs = {name.partition("@")[0]: y for name, y in runner.run(inputs).items()}
        assert list(outputs) == list(case.recorded["run"]["shapes"])
        case.assert_matches(outputs, net)
    assert not inner_transposes(folder / "net.tflite")
    for path in folder.iterdir():  # Some are of 500 MB, and pytest would keep them.
        path.unlink()


def assert_one_partition(ob, name, folder):
    case, net = exported(ob, f"caffe/nets/{name}", folder / "net.onnx")
    model = ob.tensorflow.load(folder / "net.onnx")
    assert 0 < model.verification.difference < 1e-4
    image = np.random.default_rng(0).uniform(-1, 1, (1, 3, 224, 224)).astype(np.float32)
    for options in ({}, {"quantize": "int8", "samples": image}):
        model.to_tflite(folder / "net.tflite", **options)
        lite = ob.tflite.load(folder / "net.tflite")
        plan = lite.partition(delegate="xnnpack")
        assert [subset.type for subset in plan.subsets] == [1]
        assert not [note for note in plan.notes if "cannot run" in note]
        assert lite.subgraphs[0].ops.count("TRANSPOSE") == 1
        assert ("QUANTIZE" in lite.subgraphs[0].ops) == bool(options)
        if not options:
            case.assert_matches(lite.run(case.inputs()), net)
