import json

import numpy as np
import onnx
import pytest

from outboard_examples import make_caffe_net
from tests.support import cli

NET = ("deploy.prototxt", "--weights", "weights.caffemodel")


@pytest.fixture(autouse=True)
def _in_a_folder_with_a_net(cli_workers, tmp_path, monkeypatch):
    make_caffe_net.main(tmp_path)
    monkeypatch.chdir(tmp_path)


def as_json(*arguments, **options):
    return json.loads(cli(*arguments, "--json", **options).stdout)


def test_fold_then_run_convert_and_draw(ob, tmp_path):
    assert "Folded 2 of 2" in cli("caffe", "fold", *NET, "-o", "folded.prototxt").stdout
    np.save("images.npy", images := np.random.default_rng(0).normal(size=(2, 3, 32, 32)))
    folded = ("folded.prototxt", "--weights", "folded.caffemodel")
    scores = as_json("run", *folded, "images.npy", "--blob", "scores")["outputs"]["scores"]
    want = ob.caffe.load(NET[0], NET[2]).run(images, outputs="scores")["scores"]
    np.testing.assert_allclose(scores, want, atol=1e-4 * np.abs(want).max())
    cli("caffe", "onnx", *folded, "-o", "net.onnx", "--fixed-batch")
    assert onnx.load("net.onnx").graph.input[0].type.tensor_type.shape.dim[0].dim_value == 1
    cli("caffe", "draw", NET[0], "-o", "net.svg")
    assert ">conv2<" in (tmp_path / "net.svg").read_text()
    assert "would replace" in cli("caffe", "fold", *NET, "-o", "weights.txt", status=2).stderr


def test_set_then_diff_and_fields():
    changes = ("--type", "BatchNorm", "eps=0.001", "--clear", "use_global_stats")
    cli("caffe", "set", NET[0], *changes, "-o", "new.json")
    assert as_json("caffe", "diff", NET[0], "new.json", status=1)["differences"] == [
        {"layer": "bn1", "path": "batch_norm_param.eps", "first": None, "second": "0.001"},
        {
            "layer": "bn2",
            "path": "batch_norm_param.use_global_stats",
            "first": "true",
            "second": None,
        },
    ]
    fields = as_json("caffe", "fields", "new.json", "layer.2.batch_norm_param")["fields"]
    assert [each["name"] for each in fields if each["present"]] == ["eps"]


def test_check_rewrite_and_deploy(tmp_path):
    (tmp_path / "train").write_text(
        """layers { name: "d" type: DATA top: "x" top: "label" data_param { crop_size: 8 } }
        layers { name: "r" type: RELU bottom: "x" top: "r" relu_param { cap: 6 } }
        layers { name: "l" type: SOFTMAX_LOSS bottom: "r" bottom: "label" }"""
    )
    assert "blocker: line 2, layer 'r'" in cli("caffe", "check", "train", status=1).stdout
    cli("caffe", "rewrite", "train", "--upgrade", "--discard-unknown", "-o", "train")
    assert "[1, 3, 8, 8]" in cli("caffe", "deploy", "train", "-o", "derived").stdout
    assert cli("caffe", "check", "derived").stdout == "No problems.\n"
