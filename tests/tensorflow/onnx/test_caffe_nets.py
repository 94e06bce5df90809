"""Published Caffe nets in TensorFlow and in float TFLite, against what real Caffe gave."""

import pytest

from tests.support import corpus
from tests.tensorflow.onnx.caffe_nets import assert_matches_caffe, large_but


@pytest.mark.parametrize("name", large_but(corpus("caffe/nets/*"), "mtcnn_pnet", "wechat_sr"))
def test_results_equal_caffes(ob, name, tmp_path):
    assert_matches_caffe(ob, name, tmp_path)
