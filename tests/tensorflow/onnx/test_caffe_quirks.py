"""The nets that each pin one of Caffe's behaviours, in TensorFlow and in float TFLite."""

import pytest

from tests.support import corpus
from tests.tensorflow.onnx.caffe_nets import assert_matches_caffe, large_but


@pytest.mark.parametrize("name", large_but(corpus("caffe/quirks/*"), "lstm"))
def test_results_equal_caffes(ob, name, tmp_path):
    assert_matches_caffe(ob, name, tmp_path)
