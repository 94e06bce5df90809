import json

import pytest

from outboard.v1.tensor_pb2 import DATA_TYPE_INT8
from tests.manual.pages import blocks
from tests.manual.reader import Reader
from tests.support import cli


@pytest.mark.usefixtures("cli_workers")
def test_the_tutorial_goes_from_caffe_to_one_int8_partition(ob, tmp_path, monkeypatch):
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
