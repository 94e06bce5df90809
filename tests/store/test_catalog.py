"""The store's core, with no worker: races, kills, damage and collection."""

import hashlib
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

import pytest

from outboard_workers.store import objects, records
from outboard_workers.store.blobs import PART_BYTES, Blob
from outboard_workers.store.catalog import Catalog
from outboard_workers.store.objects import open_store
from tests.store.conftest import Folder
from tests.support import ROOT, SEED, fails

#: A sweep then takes whatever is unused, however new.
AT_ONCE = -3600


def open_catalog(location):
    """Each entry counts its changes, and refers to the blobs of the last one."""
    return Catalog(open_store(location), "things", lambda entry: entry["blobs"])


def put(catalog, name, *contents, request_id="", check=lambda: None):
    def edit(entry, blobs):
        number = entry["count"] + 1 if entry else 1
        return {"count": number, "blobs": list(blobs.values())}, number

    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, str(at)) for at in range(len(contents))]
        for path, content in zip(paths, contents, strict=True):
            path.write_bytes(content)
        files = {path: Blob.of(path) for path in paths}
        return catalog.change(name, request_id or os.urandom(8).hex(), edit, files, check)


def get(location, name):
    """As a replica that has just started reads it."""
    (catalog := open_catalog(location)).records.read()
    with tempfile.TemporaryDirectory() as folder:
        for blob in catalog.entries[name]["blobs"]:
            catalog.blobs.get(Blob.parse(blob), path := Path(folder, "file"))
            yield path.read_bytes()


def once(action, at=1):
    """A ``check`` that runs the action at one of its calls."""
    calls = count(1)
    return lambda: next(calls) == at and action()


@pytest.fixture
def catalog(place):
    return open_catalog(place.location)


def test_files_of_any_size_come_back_and_leave_with_their_entry(place, catalog):
    contents = [b"", b"x", random.Random(SEED).randbytes(PART_BYTES + 1)]
    put(catalog, "a", *contents)
    assert list(get(place.location, "a")) == contents
    assert len(parts := place.keys("blobs")) == 3
    put(catalog, "b", *contents)
    put(catalog, "a")
    assert place.keys("blobs") == parts, "equal content is kept once, while anything refers to it"
    put(catalog, "b")
    assert not place.keys("blobs")


def test_racing_writers_lose_no_change(place):
    def write(writer):
        catalog = open_catalog(place.location)
        return [put(catalog, "a", b"%d %d" % (writer, turn)) for turn in range(4)]

    with ThreadPoolExecutor(4) as pool:
        numbers = [number for each in pool.map(write, range(4)) for number in each]
    assert sorted(numbers) == list(range(1, 17))
    assert list(get(place.location, "a")) == [b"%d %d" % divmod(numbers.index(16), 4)]
    assert len(place.keys("blobs")) == 1


def test_a_change_is_applied_once_whoever_repeats_it(place, catalog):
    assert put(catalog, "a", b"first", request_id="r") == 1
    assert put(catalog, "a", b"second") == 2
    assert put(open_catalog(place.location), "a", b"first", request_id="r") == 1
    assert list(get(place.location, "a")) == [b"second"]
    assert len(place.keys("blobs")) == 1


def test_a_write_that_loses_to_its_own_first_attempt_is_applied_once(place, catalog, monkeypatch):
    create = catalog.objects.create
    monkeypatch.setattr(catalog.objects, "create", lambda *given: create(*given) and create(*given))
    assert put(catalog, "a", b"content") == 1
    assert len(place.keys("records")) == 2
    assert list(get(place.location, "a")) == [b"content"]


def test_a_stalled_writer_does_not_mistake_a_pruned_number_for_the_next(
    place, catalog, monkeypatch
):
    def overtake():
        other = open_catalog(place.location)
        for _ in range(6):
            put(other, "a")
        other.sweep()
        assert not place.keys("records/000000000001")

    monkeypatch.setattr(records, "_KEEP_SECONDS", AT_ONCE)
    assert put(catalog, "a", check=once(overtake)) == 7
    assert open_catalog(place.location).records.read().number == 7


def test_a_sweep_beside_a_writer_takes_nothing_that_is_then_stored(place, catalog):
    def sweep():
        assert place.keys("blobs")
        open_catalog(place.location).sweep(AT_ONCE)
        assert not place.keys("blobs")

    put(catalog, "a", b"content", check=once(sweep, at=2))
    assert list(get(place.location, "a")) == [b"content"]


def test_a_blob_that_is_dropped_while_a_writer_shares_it_is_uploaded_again(place, catalog):
    put(catalog, "a", b"content")
    put(catalog, "b", b"content", check=once(lambda: put(open_catalog(place.location), "a")))
    assert list(get(place.location, "b")) == [b"content"]


def test_a_change_that_is_stopped_leaves_nothing(place, catalog):
    with pytest.raises(ZeroDivisionError):
        put(catalog, "a", b"one", b"two", check=once(lambda: 1 / 0, at=2))
    assert not place.keys("things")


def test_a_damaged_or_missing_blob_is_refused_and_never_shared(place, catalog):
    put(catalog, "a", b"content")
    (key,) = place.keys("blobs")
    place.damage(key)
    with fails("STORE_DAMAGED", "fails its checksum"):
        list(get(place.location, "a"))
    put(catalog, "b", b"content")
    assert list(get(place.location, "b")) == [b"content"]
    place.delete(key)
    with fails("STORE_DAMAGED", "is missing"):
        list(get(place.location, "a"))


def test_a_damaged_record_is_read_from_its_copy_and_never_skipped(place, catalog):
    put(catalog, "a", b"old")
    put(catalog, "a", b"new")
    record, copy = place.keys("records/000000000002")
    place.damage(record)
    assert list(get(place.location, "a")) == [b"new"]
    place.write(copy, b"")
    with fails("STORE_DAMAGED", "has no good copy"):
        list(get(place.location, "a"))
    assert put(catalog, "a", b"newer") == 3, "a replica that had read it repairs it"
    assert list(get(place.location, "a")) == [b"newer"]


def test_a_later_format_is_refused(place, catalog):
    body = json.dumps({"format": records.FORMAT + 1, "number": 1}).encode()
    place.write(
        "things/records/000000000001", hashlib.sha256(body).hexdigest().encode() + b"\n" + body
    )
    with fails("UNSUPPORTED", "upgrade the worker"):
        put(catalog, "a")


def test_a_store_that_has_lost_records_is_not_written_to(place, catalog):
    put(catalog, "a")
    put(catalog, "a")
    for key in place.keys("records/000000000002"):
        place.delete(key)
    with fails("STORE_UNAVAILABLE", "has lost it"):
        put(catalog, "a")


def test_a_poll_is_one_small_request_however_much_is_stored(place, catalog, monkeypatch):
    writer, asked, read = open_catalog(place.location), [], catalog.objects.read
    for name in "abc":
        put(writer, name)
    assert catalog.records.poll().number == 3
    with monkeypatch.context() as patch:
        patch.setattr(catalog.objects, "list", None)
        patch.setattr(catalog.objects, "read", lambda key: asked.append(key) or read(key))
        catalog.records.poll()
    assert asked == ["things/records/000000000004"]
    put(writer, "d")
    assert catalog.records.poll().number == 4


def test_a_store_that_hangs_fails_the_call(place, catalog, monkeypatch):
    put(catalog, "a")
    monkeypatch.setattr(objects, "TIMEOUT_SECONDS", 0.5)
    if isinstance(place, Folder):  # Opening a FIFO waits, as any call to a hung mount does.
        os.mkfifo(fifo := place.path / "things/records/000000000002")
        with fails("STORE_UNAVAILABLE", "did not answer"):
            catalog.records.poll()
        os.close(os.open(fifo, os.O_WRONLY))
    else:
        with place.down(), fails("STORE_UNAVAILABLE", "did not answer"):
            put(catalog, "a", b"content")


def test_a_store_that_overwrites_is_refused(catalog, monkeypatch):
    monkeypatch.setattr(catalog.objects, "create", lambda *_: True)
    with fails("UNSUPPORTED", "If-None-Match"):
        put(catalog, "a")


def test_a_folder_syncs_each_object_before_its_name_and_then_the_name(tmp_path, monkeypatch):
    store, synced = open_store(str(tmp_path)), []
    store.create("folder/first", b"")

    def note(descriptor):
        synced.append((os.fstat(descriptor).st_ino, (tmp_path / "folder/key").exists()))

    monkeypatch.setattr(os, "fsync", note)
    store.create("folder/key", b"content")
    file, folder = ((tmp_path / each).stat().st_ino for each in ("folder/key", "folder"))
    assert synced == [(file, False), (folder, True)]


@pytest.mark.parametrize(
    "location", ["ftp://host/x", "s3://", "s3:/bucket", "s3://key:secret@bucket/x"]
)
def test_a_location_that_is_no_store_is_refused_without_being_repeated(location):
    with fails("INVALID_ARGUMENT", "takes a folder") as caught:
        open_store(location)
    assert "secret" not in caught.value.message


def write_for_ever(location, name):
    """Each change's content follows from its number. It prints those that were acknowledged."""
    catalog = open_catalog(location)
    catalog.records.read()
    for number in count(catalog.entries.get(name, {"count": 0})["count"] + 1):
        print(put(catalog, name, content_of(name, number)), flush=True)


def content_of(name, number):
    return random.Random(f"{name} {number}").randbytes(1 << 20)


@pytest.mark.large
def test_writers_that_are_killed_lose_nothing_that_was_acknowledged(place, catalog):
    code = f"import sys; from {__name__} import write_for_ever; write_for_ever(*sys.argv[1:])"
    dice = random.Random(SEED)
    for _ in range(5):
        writers = {
            name: subprocess.Popen(
                [sys.executable, "-c", code, place.location, name], stdout=subprocess.PIPE, cwd=ROOT
            )
            for name in "ab"
        }
        try:
            firsts = {name: writer.stdout.readline() for name, writer in writers.items()}
            time.sleep(dice.uniform(0, 0.3))
        finally:
            for writer in writers.values():
                writer.kill()
        for name, writer in writers.items():
            with writer:
                acknowledged = int((firsts[name] + writer.stdout.read()).split()[-1])
            catalog.sweep(AT_ONCE)
            possible = [[content_of(name, n)] for n in (acknowledged, acknowledged + 1)]
            assert list(get(place.location, name)) in possible
    catalog.sweep(AT_ONCE)
    assert (len(place.keys("blobs")), place.keys("staging")) == (2, [])
