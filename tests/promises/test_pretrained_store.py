"""A version that holds a Hugging Face folder, and an export that shares its weights, opens whole.

Run this module to write the store of a new form of either.
"""

import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

import outboard
from tests.pytorch.tasks import tiny

STORES = Path(__file__).parent / "stored/pretrained-stores"
TEXTS = {"text": ["where is my refund", "hello"]}


@pytest.mark.large
@pytest.mark.parametrize("saved", sorted(STORES.glob("*")), ids=lambda saved: saved.name)
def test_it_serves_what_it_held(saved, tmp_path):
    with outboard.local("pytorch", store=shutil.copytree(saved / "store", tmp_path / "s")) as ob:
        model = ob.pytorch.published("embedder")
        assert model.run(TEXTS)["embedding"] == pytest.approx(np.load(saved / "y.npy"), abs=1e-5)
        assert model.info().properties["engine"] == "onnxruntime"


if __name__ == "__main__":
    (target := STORES / sys.argv[1]).mkdir(parents=True)
    with (
        tempfile.TemporaryDirectory() as folder,
        outboard.local("pytorch", store=target / "store") as client,
    ):
        tiny.embedding(folder)
        client.pytorch.publish("embedder", folder, engine="onnxruntime", author="ci", source="tiny")
        np.save(target / "y.npy", client.pytorch.load(folder).run(TEXTS)["embedding"])
