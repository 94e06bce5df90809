"""The guides whose results are checked further than their samples show."""

import json

import numpy as np
import pytest

from outboard.v1.tensor_pb2 import DATA_TYPE_INT8
from tests.manual.pages import blocks
from tests.manual.reader import Reader
from tests.support import cli


@pytest.mark.usefixtures("cli_workers")
def test_the_guide_goes_from_caffe_to_one_int8_partition(ob, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Reader("caffe-to-tflite.md", ob) as reader:
        for block in blocks("caffe-to-tflite.md"):
            getattr(reader, block.language)(block.text)
    assert reader.names["accuracy"] > 0.95
    plan = json.loads(
        cli("tflite", "partition", "shapes.tflite", "--delegate", "xnnpack", "--json").stdout
    )
    assert [subset["type"] for subset in plan["subsets"]] == [1]
    details = ob.tflite.load("shapes.tflite").inspect()
    filters = [details.tensors[n.inputs[1]] for n in details.nodes if n.op == "CONV_2D"]
    assert [each.spec.dtype for each in filters] == [DATA_TYPE_INT8] * 3


@pytest.mark.usefixtures("cli_workers")
def test_the_model_for_other_languages_takes_what_their_programs_send(ob, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (commands,) = blocks("java-node-go.md", "console")
    Reader("java-node-go.md", ob).console(commands.text)
    (result,) = ob.tflite.load("model.tflite").run(np.float32([[1.5]])).values()
    assert result.item() == pytest.approx(np.tanh(1.5))
