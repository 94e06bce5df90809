"""Data sets and table models of any format open whole. ``stored/data-sets`` has each.

Run this module to write those of a new format. Those that are there are never written again.
"""

import io
import json
import shutil
import types
from pathlib import Path

import numpy as np
import pytest

import outboard
from outboard_workers.core.front.identity import ANONYMOUS
from outboard_workers.datasets.front.stored import DataSets
from outboard_workers.datasets.manifest import FORMAT
from outboard_workers.datasets.runtime.reader import Reader
from outboard_workers.store.objects import open_store

FORMATS = Path(__file__).parent / "stored/data-sets"
FOLDERS = sorted(FORMATS.glob("*"))
ROWS = [
    {
        "age": None if n == 1 else n / 2,
        "plan": ["gold", "bäsic"][n % 2],
        "since": f"2024-01-{n + 1:02}",
        "note": f"{['late', 'paid'][n % 2]} bill {n}",
        "label": ["yes", "no"][n % 2],
    }
    for n in range(12)
]
X = np.arange(12, dtype="int16").reshape(3, 2, 2)
ASKED = {
    "age": [3, np.nan],
    "plan": ["gold", "new"],
    "since": ["2024-01-05", ""],
    "note": ["late", "paid again"],
}


def write(ob, folder):
    table = ob.pytorch.dataset("\n".join(map(json.dumps, ROWS)).encode())
    np.savez(arrays := io.BytesIO(), x=X, y=[7, 0, 7])
    ob.pytorch.dataset(arrays.getvalue())
    (job := ob.pytorch.submit("table", data=table, epochs=100)).wait()
    job.save(folder / "table.bundle")
    np.save(folder / "scores.npy", ob.pytorch.load(folder / "table.bundle").run(ASKED)["scores"])
    job.delete()


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_stored_data_sets_give_their_rows(folder, tmp_path):
    store = open_store(str(shutil.copytree(folder / "store", tmp_path / "store")))
    data_sets = DataSets(store, "pytorch", types.SimpleNamespace(scratch=tmp_path))
    table, arrays = (each.id for each in data_sets.summaries(ANONYMOUS))
    assert [(e.name, e.rows) for e in data_sets.describe(table).classes] == [("no", 6), ("yes", 6)]
    with data_sets.local(table) as local:
        rows = Reader(local).read_columns(np.array([11, 1]), ROWS[0])
    np.testing.assert_equal(rows.pop("age"), [5.5, np.nan])
    for name, values in rows.items():
        assert values.tolist() == [ROWS[n][name].encode() for n in (11, 1)]
    with data_sets.local(arrays) as local:
        assert Reader(local).read(np.arange(3))["x"].tolist() == X.tolist()
        assert Reader(local).class_indices(np.arange(3)).tolist() == [1, 0, 1]


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_a_saved_table_model_gives_its_answers(folder, ob):
    answers = ob.pytorch.load(folder / "table.bundle").run(ASKED)
    assert answers["label"].tolist() == [b"yes", b"no"]
    assert answers["scores"] == pytest.approx(np.load(folder / "scores.npy"), abs=1e-5)


def test_the_format_that_is_written_today_is_there():
    assert (FORMATS / str(FORMAT)).is_dir()


if __name__ == "__main__":
    (target := FORMATS / str(FORMAT)).mkdir(parents=True)
    with outboard.local("pytorch", store=target / "store") as client:
        write(client, target)
    shutil.rmtree(target / "store/pytorch/jobs")
