"""Data sets through a worker."""

import asyncio
import io
import json
import os

import pytest
from PIL import Image

import outboard
from outboard.v1.data_set_pb2 import CreateDataSetRequest
from tests.support import cli, fails

TABLE = "age,plan,churned\n41,gold,yes\n,basic,no\n29,gold,no\n"


def test_a_data_set_is_named_by_its_rows_and_sent_once(ob, tmp_path):
    (path := tmp_path / "churn.csv").write_text(TABLE)
    sent = []
    data = ob.pytorch.dataset(path, label="Churned", on_progress=lambda *now: sent.append(now))
    assert (data.kind, data.rows, data.label, data.source) == ("table", 3, "churned", "churn.csv")
    assert (data.columns, data.classes) == (["age", "plan", "churned"], {"no": 2, "yes": 1})
    again = ob.pytorch.dataset(path, label="Churned", on_progress=lambda *now: sent.append(now))
    assert (again.info, sent) == (data.info, [(len(TABLE), len(TABLE))])
    assert ob.pytorch.memory().live_handles == 0

    saved = ("Customers\r\n" + TABLE.replace(",", ";")).encode("utf-8-sig")
    for _ in range(2):
        with pytest.warns(UserWarning, match="line 1 was taken for a title"):
            assert ob.pytorch.dataset(saved, label="churned").id == data.id
    inline = CreateDataSetRequest(file={"content": TABLE.encode()}, options={"label": "plan"})
    assert ob.pytorch.call(inline).data_set.id != data.id
    assert ob.pytorch.stored_dataset(data.id).info == data.info
    assert [each.rows for each in ob.pytorch.datasets() if each.id == data.id] == [3]

    data.delete()
    assert data.id not in [each.id for each in ob.pytorch.datasets()]
    for call in (data.delete, lambda: ob.pytorch.stored_dataset(data.id)):
        with fails("DATA_SET_NOT_FOUND", data.id):
            call()
    assert ob.pytorch.dataset(path, label="churned").id == data.id


def test_a_bad_file_costs_the_lease_nothing(ob):
    with fails("INVALID_DATA", "line 3"):
        ob.pytorch.dataset(b"a,label\n1,x\n2\n")
    with fails("INVALID_ARGUMENT", "cannot read absent.csv"):
        ob.pytorch.dataset("absent.csv")
    assert ob.pytorch.memory().live_handles == 0


def test_a_folder_from_asyncio(workers, tmp_path):
    for name in ("cat/1.png", "cat/2.png", "dog/1.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.new("L", (4, 4)).save(tmp_path / name)
    sent = []

    async def report(done, total):
        sent.append(done == total)

    async def main():
        async with outboard.aio.connect(**workers.addresses) as ob:
            data = await ob.pytorch.dataset(tmp_path, on_progress=report)
            os.utime(tmp_path / "dog/1.png", (1e9, 1e9))  # As after a copy, which is not sent.
            await ob.pytorch.dataset(tmp_path, on_progress=report)
            await data.delete()
            return data

    assert (asyncio.run(main()).classes, sent) == ({"cat": 2, "dog": 1}, [True])


def test_the_commands(cli_workers, tmp_path):
    (path := tmp_path / "a.tsv").write_text("x\ty\n1,234\tyes\n")
    added = cli("data", "add", path, "--label", "y", "--decimal", ",", "--json").stdout
    data_set = json.load(io.StringIO(added))["id"]
    assert "has 1 rows, labelled by 'y'" in cli("data", "list", data_set).stdout
    assert "Deleted" in cli("data", "delete", data_set).stdout
