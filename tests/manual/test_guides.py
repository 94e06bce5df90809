"""The guides whose results are checked further than their samples show."""

import json
import re
import shutil

import pytest

from outboard.v1.tensor_pb2 import DATA_TYPE_INT8
from tests.manual.pages import PAGES, blocks
from tests.manual.reader import Reader
from tests.support import SOAK, cli, shared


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
@pytest.mark.timeout(600)
def test_the_guide_takes_a_detector_to_one_small_partition(ob, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(shared("onnx/yolox_nano.onnx"), tmp_path)
    with Reader("detector.md", ob) as reader:
        for language, text in blocks("detector.md"):
            getattr(reader, language)(text if SOAK else text.replace("0, 150, 25", "0, 150, 75"))
    sizes = [(tmp_path / f"{name}.tflite").stat().st_size for name in ("int8", "float")]
    assert sizes[0] < 0.4 * sizes[1]


#: Training takes minutes, so only ``make soak`` does all of it, and checks what it has learnt.
ABRIDGED = {
    "tune-text.md": {"rows[:2001]": "rows[::200]", "--min-score 0.6": "--min-score 0"},
    "tune-pictures.md": {"enumerate(lfw_subset())": "list(enumerate(lfw_subset()))[::20]"},
}


@pytest.mark.parametrize("page", ABRIDGED)
def test_a_guide_tunes_a_pretrained_model_on_public_data(page, ob, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert all(old in PAGES[page].read_text() for old in ABRIDGED[page])
    with Reader(page, ob) as reader:
        reader.names.clear()
        for language, text in blocks(page):
            for old, new in () if SOAK else ABRIDGED[page].items():
                text = text.replace(old, new)
            if language == "console" and not SOAK:
                reader.sh(re.match(r"\$ ((?:.*\\\n)*.*)", text)[1])
            else:
                getattr(reader, language)(text)
