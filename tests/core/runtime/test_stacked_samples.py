"""The worker cuts stacked samples into calls, whichever conversion they are for."""

import numpy as np
import onnx.parser
import pytest

from outboard import StackedSamples
from tests.support import fails

A, B = np.ones((6, 3), np.float32), np.arange(1, 7, dtype=np.float32).reshape(6, 1)


def load(worker, inputs, *samples, **options):
    header = '<ir_version: 8, opset_import: ["" : 17]>'
    model = onnx.parser.parse_model(f"{header} g ({inputs}) => (float[] y) {{ y = Div(a, b) }}")
    return worker.load(model.SerializeToString(), samples=samples, **options)


@pytest.mark.parametrize(
    ("inputs", "samples", "calls"),
    [
        ("float[N, 3] a, float[N, 1] b", StackedSamples(A, B), 6),
        ("float[2, 3] a, float[2, 1] b", StackedSamples({"a": A}, B.tolist()), 3),
        ("float[3] a, float b", StackedSamples(B.ravel(), {"a": A}), 6),
    ],
)
def test_each_call_has_the_shapes_that_the_model_takes(ob, inputs, samples, calls):
    assert load(ob.tensorflow, inputs, samples).verification.samples == calls


@pytest.mark.parametrize(
    ("samples", "cause"),
    [
        (StackedSamples(A, B[:4]), "different numbers of samples: {'a': 3, 'b': 2}"),
        (StackedSamples(A[:5], B[:5]), "takes 2 samples at a time, and there are 5"),
        (StackedSamples(A[:0], B[:0]), "'a' has no samples"),
        (StackedSamples(A, B, B), "too many inputs"),
    ],
)
def test_samples_that_do_not_divide_into_calls_are_refused(ob, samples, cause):
    with fails("INVALID_ARGUMENT", cause):
        load(ob.tensorflow, "float[2, 3] a, float[2, 1] b", samples)


def test_only_images_are_made_channels_last(ob):
    images = np.ones((5, 2, 3, 4), np.float32)
    samples = StackedSamples(images, images, channels_first=True)
    inputs = "float[N, 2, 3, 4] a, float[2, 3, 4] b"
    assert load(ob.tensorflow, inputs, samples, channels_last=True).verification.samples == 5


def test_images_that_are_channels_last_already_are_told_apart(ob):
    images = np.ones((5, 3, 4, 2), np.float32)
    samples = StackedSamples(images, images, channels_first=True)
    with fails("INVALID_ARGUMENT", "'a' are NHWC already"):
        load(ob.tensorflow, "float[N, 2, 3, 4] a, float[N, 2, 3, 4] b", samples, channels_last=True)
