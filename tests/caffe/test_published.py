import shutil

import numpy as np
import pytest

from outboard.caffe import schema
from outboard.v1.publish_pb2 import ModelSettings
from outboard_examples import make_caffe_net
from outboard_workers.caffe.model.loader import read_source
from outboard_workers.caffe.model.net import build
from outboard_workers.caffe.onnx.loaded_net import LoadedNet
from outboard_workers.caffe.published import open_model, save_model
from tests.caffe.nets import inputs, layer
from tests.support import fails


def shapes(model):
    return [list(spec.shape) for spec in (*model.inputs, *model.outputs)]


def test_every_layout_of_files_gives_the_same_model(caffe, tmp_path):
    make_caffe_net.main(tmp_path)
    files = tmp_path / "deploy.prototxt", tmp_path / "weights.caffemodel"
    images = np.random.default_rng(0).normal(size=(3, 3, 32, 32)).astype(np.float32)
    want = caffe.load(*files).run(images)["prob"]
    (saved := tmp_path / "saved").mkdir()
    source = read_source(*(file.read_bytes() for file in files))
    save_model(LoadedNet(build(source, schema.NetState(), {})), saved)
    for path in (tmp_path, saved):
        model = open_model(path, ModelSettings())
        assert shapes(model) == [[-1, 3, 32, 32], [-1, 10]]
        np.testing.assert_equal(model.infer([images]), [want])
    files[1].unlink()
    with fails("INVALID_ARGUMENT", "no weights"):
        open_model(tmp_path, ModelSettings())
    with fails("DEVICE_NOT_FOUND"):
        open_model(saved, ModelSettings(device="cuda:0"))
    shutil.copy(files[0], saved)
    with fails("INVALID_MODEL", "must hold one .prototxt"):
        open_model(saved, ModelSettings())


@pytest.mark.parametrize(
    ("kind", "settings", "expected"),
    [
        ("Pooling", "kernel_size: 2", [[-1, 3, -1, -1]] * 2),
        ("Softmax", "axis: 0", [[2, 3, -1, -1]] * 2),
        ("Reshape", "shape { dim: [-1, 1] }", [[2, 3, -1, -1], [-1, 1]]),
    ],
)
def test_a_net_that_mixes_items_is_not_offered_for_batching(tmp_path, kind, settings, expected):
    (tmp_path / "net.prototxt").write_text(inputs(x=(2, 3, 4, 4)) + layer(kind, settings))
    assert shapes(open_model(tmp_path, ModelSettings())) == expected
