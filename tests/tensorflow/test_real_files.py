"""Public models go to TFLite with default flags, and give their source's answers on photographs."""

import keras
import numpy as np
import onnxruntime
import pytest
from numpy.testing import assert_allclose
from skimage import data, transform

from tests.support import cli, shared

pytestmark = [pytest.mark.large, pytest.mark.usefixtures("cli_workers")]


def photographs(height, width):
    for picture in (data.astronaut(), data.chelsea(), data.coffee()):
        yield np.float32(transform.resize(picture, (height, width), preserve_range=True))[None]


def converted(ob, name, folder):
    done = cli("convert", shared(f"onnx/{name}"), folder / "out.tflite")
    assert "warning" not in done.stderr
    return ob.tflite.load(folder / "out.tflite")


@pytest.mark.parametrize(
    ("name", "size", "scale", "best_score"),
    [
        ("fastestdet", (352, 352), 255, lambda outputs: outputs[0][:, 0].max()),
        ("yolox_nano", (416, 416), 1, lambda outputs: outputs[0][..., 4].max()),
        ("yunet", (256, 320), 1, lambda outputs: max(each.max() for each in outputs[6:9])),
    ],
)
def test_a_detector(ob, tmp_path, name, size, scale, best_score):
    lite = converted(ob, f"{name}.onnx", tmp_path)
    source, scores = onnxruntime.InferenceSession(shared(f"onnx/{name}.onnx")), []
    for picture in photographs(*size):
        inputs = {source.get_inputs()[0].name: picture[..., ::-1].transpose(0, 3, 1, 2) / scale}
        wanted, got = source.run(None, inputs), lite.run(inputs)
        assert list(got) == [output.name for output in source.get_outputs()]
        for ours, theirs in zip(got.values(), wanted, strict=True):
            assert_allclose(ours, theirs, atol=1e-3, strict=True)
        scores.append(best_score(list(got.values())))
    assert max(scores) > 0.5  # It finds something, so more than background was compared.


def test_a_keras_2_classifier(ob, tmp_path):
    lite = converted(ob, "resnet_cifar.h5", tmp_path)
    pictures = np.concatenate(list(photographs(32, 32)))
    source = keras.saving.load_model(shared("onnx/resnet_cifar.h5"), compile=False)
    (got,) = lite.run(pictures).values()
    assert_allclose(got, source([pictures]), atol=1e-4)
