"""Data sets in a store that replicas share."""

import types

import numpy as np
import pytest

from outboard.v1.data_set_pb2 import CreateDataSetRequest
from outboard_workers.core.front.identity import ANONYMOUS
from outboard_workers.datasets.front import stored
from outboard_workers.datasets.runtime.reader import Reader
from outboard_workers.store.objects import open_store
from tests.store.conftest import place, s3  # noqa: F401
from tests.support import fails


@pytest.fixture
def replicas(tmp_path, place):  # noqa: F811
    (scratch := tmp_path / "scratch").mkdir()
    host = types.SimpleNamespace(scratch=scratch)
    return [stored.DataSets(open_store(place.location), "pytorch", host) for _ in range(2)]


@pytest.fixture
def add(parsed):
    def add(replica, value=1, sha256="0"):
        folder = parsed(f"a,label\n{value},x\n").folder
        return replica.add(folder, sha256, CreateDataSetRequest(), [], ANONYMOUS, lambda: None).id

    return add


def test_rows_are_stored_once_and_go_with_their_last_data_set(replicas, add, place, tmp_path):  # noqa: F811
    one, other = replicas
    first, files = add(one), place.keys("blobs")
    assert (add(other, sha256="1"), place.keys("blobs")) == (first, files)
    second = add(other, 2)  # Its labels are the same file.
    one.delete(first, "once", ANONYMOUS)
    other.delete(first, "once", ANONYMOUS)
    with one.local(second) as folder, one.local(second) as same:
        assert (folder, Reader(folder).targets(np.arange(1))) == (same, b"x")
    one.delete(second, "", ANONYMOUS)
    assert [
        *place.keys("blobs"),
        *one.summaries(ANONYMOUS),
        *(tmp_path / "scratch").iterdir(),
    ] == []


def test_a_hold_on_one_replica_stops_deletion_on_another(replicas, add, monkeypatch):
    one, other = replicas
    one.hold(data_set := add(one), "churn-1")
    with fails("DATA_SET_IN_USE", "'churn-1'"):  # The job is yet to be stored.
        other.delete(data_set, "", ANONYMOUS)
    monkeypatch.setattr(stored, "ABANDONED_AFTER_SECONDS", 0)
    other.is_unfinished = {"churn-1": True, "churn-2": False}.get
    with fails("DATA_SET_IN_USE", "'churn-1'"):
        other.delete(data_set, "", ANONYMOUS)
    one.release(data_set, "churn-1")
    for job in ("churn-2", "never stored"):
        one.hold(data_set, job)
    other.delete(data_set, "", ANONYMOUS)
    with fails("DATA_SET_NOT_FOUND"):
        one.hold(data_set, "churn-3")


def test_damage_is_found_and_sending_the_file_again_mends_it(replicas, add, place):  # noqa: F811
    one, other = replicas
    data_set = add(one)
    place.damage(next(key for key in place.keys("blobs") if len(place.read(key)) == 8))
    with fails("STORE_DAMAGED"), other.local(data_set):
        pass
    assert one.find("0", CreateDataSetRequest().options, ANONYMOUS) is None
    add(one)
    with other.local(data_set) as folder:
        assert Reader(folder).read(np.arange(1))["a"] == 1


def test_a_full_store_still_takes_what_it_has(replicas, add, monkeypatch):
    monkeypatch.setattr(stored, "MAX_DATA_SETS", 1)
    assert add(replicas[0]) == add(replicas[1])
    with fails("LIMIT_EXCEEDED", "delete some"):
        add(replicas[1], 2)
