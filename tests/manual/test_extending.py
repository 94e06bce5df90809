"""The pages that say how to extend Outboard, followed in a copy of the source."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

from tests.manual.pages import blocks, write_files
from tests.support import ROOT, Served, cli, installed

SOURCES = ("clients/python", "services")


@pytest.fixture
def tree(tmp_path, monkeypatch):
    for folder in (*SOURCES, "protos"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(str(tmp_path / each) for each in SOURCES))
    return tmp_path


def test_a_fifth_runtime_takes_a_proto_a_folder_and_a_line(tree):
    write_files("CONTRIBUTING.md", tree)
    (change,) = blocks("CONTRIBUTING.md", "diff")
    old, new = (line[1:] for line in change.text.splitlines(keepends=True))
    registry = tree / "clients/python/outboard/wire/__init__.py"
    registry.write_text(registry.read_text().replace(old, old + new))
    generate = [ROOT / "scripts/generate.sh", installed("generator"), "clients/python"]
    subprocess.run(generate, cwd=tree, check=True)

    (program,) = (block for block in blocks("CONTRIBUTING.md", "python") if not block.file)
    printed = subprocess.check_output([sys.executable, "-P", "-c", program.text], text=True)
    assert printed.split() == ["[0.5", "0.25]"]
    assert json.loads(cli("devices", "linalg", "--json").stdout)["workers"]["linalg"]["devices"]
    assert "linalg" in cli("status").stdout


def test_a_caffe_layer_takes_a_class(tree):
    (sample,) = blocks("caffe-layers.md", "python")
    with (tree / "services/outboard_workers/caffe/layers/activations.py").open("a") as module:
        module.write(sample.text)
    net = b'input: "x" input_shape { dim: 9 } layer { type: "HardSwish" bottom: "x" top: "y" }'
    x, worker = np.linspace(-4, 4, 9, dtype=np.float32), Served("caffe")
    try:
        with worker.connect() as ob:
            assert ob.caffe.load(net).run(x)["y"] == pytest.approx(x * np.clip(x / 6 + 0.5, 0, 1))
    finally:
        worker.stop()
