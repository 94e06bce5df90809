"""Caffe's nets in TensorFlow and in float TFLite, against what real Caffe gave."""

import pytest

from tests.support import corpus
from tests.tensorflow.caffe_nets import assert_matches_caffe

QUICK = ("lenet", "mtcnn_pnet", "wechat_sr", "lstm", "ssd_detection_output", "conv_group_dilation")


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.large] * (not name.endswith(QUICK)))
        for name in corpus("caffe/nets/*", "caffe/quirks/*")
    ],
)
def test_results_equal_caffes(ob, name, tmp_path):
    assert_matches_caffe(ob, name, tmp_path)
