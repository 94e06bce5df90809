"""Real Caffe's recorded results, and the rules by which the corpus compares with them."""

import json
import zlib

import numpy as np
import onnx
import onnxruntime

from tests.support import shared

SAMPLES = 4096


def noise(name, index, shape):
    return 2 * np.random.default_rng([zlib.crc32(name.encode()), index]).random(shape) - 1


def made_up_blob(layer, index, shape):
    """The numbers that the corpus used for nets with no trained weights."""
    values = noise(layer.name, index, shape)
    if layer.type == "BatchNorm" and index < 3:
        gain, offset = [(0.4, 0), (2, 4), (0, 4)][index]
    elif layer.type in ("Scale", "Normalize") and index == 0:
        gain, offset = 0.25, 0.75
    else:
        gain, offset = np.sqrt(6 / np.prod(shape[1:])) if len(shape) > 1 else 0.1, 0
    return np.asarray(values * gain + offset, np.float32)


def make_up_weights(net):
    params = {
        layer.name: [made_up_blob(layer, *each) for each in enumerate(layer.param_shapes)]
        for layer in net.layers
        if layer.param_shapes
    }
    net.set_params(params)
    return params


class Case:
    def __init__(self, name):
        self.folder = shared(name)
        self.recorded = json.loads((self.folder / "expected.json").read_text())
        self.sampled = self.folder.parent.name == "nets"

    def load(self, caffe, **options):
        weights = self.folder / "weights.caffemodel"
        definition = self.folder / "net.prototxt"
        return caffe.load(definition, weights if weights.exists() else None, **options)

    def inputs(self):
        run = self.recorded["run"]
        if run["inputs"] != "recipe":
            return dict(np.load(self.folder / run["inputs"]))
        return {n: noise(n, 99, s).astype(np.float32) for n, s in run["input_shapes"].items()}

    def assert_matches(self, outputs, net):
        detections = {t for e in net.layers if e.type == "DetectionOutput" for t in e.tops}
        with np.load(self.folder / "outputs.npz") as recorded:
            for name, got in outputs.items():
                assert list(got.shape) == self.recorded["run"]["shapes"][name], name
                want = recorded[name]
                if self.sampled and got.size > SAMPLES:
                    got = got.ravel()[np.arange(SAMPLES, dtype=np.int64) * 1000003 % got.size]
                if name in detections:
                    assert_same_rows(got, want)
                else:
                    assert_close(got.reshape(want.shape), want, name)


def assert_close(got, want, name=""):
    """Within 1e-4 of the largest number, which does not count Caffe's mark for an empty window."""
    assert got.shape == want.shape, name
    ordinary = np.abs(want[np.abs(want) < 1e38])
    np.testing.assert_allclose(got, want, rtol=0, atol=1e-4 * ordinary.max(initial=0), err_msg=name)


def assert_same_rows(got, want):
    gaps = np.abs(got.reshape(-1, 1, 7) - want.reshape(1, -1, 7)).max(axis=2)
    assert max(gaps.min(axis=0).max(), gaps.min(axis=1).max()) <= 1e-4 * np.abs(want).max()


class Exported:
    """An ONNX file, checked in full and run by onnxruntime directly."""

    def __init__(self, net, path, **options):
        net.to_onnx(path, **options)
        self.model = onnx.load(path)
        onnx.checker.check_model(self.model, full_check=True)
        assert [(each.domain, each.version) for each in self.model.opset_import] == [("", 17)]
        self.session = onnxruntime.InferenceSession(path)
        path.unlink()
        self.shapes = {each.name: each.shape for each in self.session.get_inputs()}

    def run(self, inputs):
        results = self.session.run(None, {name: inputs[name] for name in self.shapes})
        names = (each.name.partition("@")[0] for each in self.session.get_outputs())
        return dict(zip(names, results, strict=True))
