"""How the client writes the user's files. Every FIFO and terminal here is the test's own."""

import io
import os
import stat
import subprocess
import sys
import tty
import zipfile
from pathlib import Path

import numpy as np
import pytest

from outboard._client import outputs
from tests.support import fails

NET = b"""input: "x" input_shape { dim: [1, 2] }
layer { name: "fc" type: "InnerProduct" bottom: "x" top: "y" inner_product_param { num_output: 1 } }
"""


@pytest.fixture(params=["nameless", "named"], autouse=True)
def _staging(request, monkeypatch):
    """Past a number of files, and on other systems, they are staged under hidden names."""
    if request.param == "named":
        monkeypatch.setattr(outputs, "_MAX_NAMELESS_FILES", 0)


def write(path, content=b"new"):
    with outputs.replacing(path) as file:
        file.write(content)


def zipped(members):
    with zipfile.ZipFile(archive := io.BytesIO(), "w") as writer:
        for name, content in members.items():
            writer.writestr(name, content)
    return archive


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o750])
def test_a_replaced_file_keeps_its_mode_its_owner_and_the_link_to_it(tmp_path, mode):
    real, link = tmp_path / "real", tmp_path / "link"
    real.write_bytes(b"old, and longer")
    real.chmod(mode)
    os.utime(real, (1, 1))
    if os.getuid() == 0:
        os.chown(real, 1234, 5678)
    link.symlink_to("real")
    before = real.stat()
    write(link)
    after = real.stat()
    assert contents(tmp_path) == {"real": b"new", "link": b"new"}
    assert link.is_symlink()
    assert (after.st_mode, after.st_uid, after.st_gid) == (before.st_mode, *before[4:6])
    assert after.st_mtime > 1


def test_a_new_file_has_the_usual_mode(tmp_path):
    (tmp_path / "usual").touch()
    write(tmp_path / "new")
    assert (tmp_path / "new").stat().st_mode == (tmp_path / "usual").stat().st_mode


def test_a_fifo_is_written_to_and_only_after_success(tmp_path):
    os.mkfifo(fifo := tmp_path / "fifo")
    with os.fdopen(os.open(fifo, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as reader:
        with pytest.raises(ZeroDivisionError), outputs.all_or_none(fifo):
            write(fifo, b"half")
            raise ZeroDivisionError
        write(fifo)
        assert reader.read() == b"new"
    assert list(tmp_path.iterdir()) == [fifo]
    assert fifo.is_fifo()


def test_a_device_is_written_to():
    ours, terminal = os.openpty()
    tty.setraw(terminal)
    write(name := os.ttyname(terminal))
    assert os.read(ours, 10) == b"new"
    assert stat.S_ISCHR(Path(name).stat().st_mode)
    for end in (ours, terminal):
        os.close(end)


def test_a_pipe_that_breaks_leaves_the_other_outputs_alone(tmp_path):
    write(old := tmp_path / "old", b"old")
    os.mkfifo(fifo := tmp_path / "fifo")
    with (
        subprocess.Popen(["head", "-c1", fifo], stdout=subprocess.PIPE),
        fails("INVALID_ARGUMENT", "Broken pipe"),
        outputs.all_or_none(old, fifo),
    ):
        write(old)
        write(fifo, bytes(1 << 20))
    assert contents(tmp_path) == {"old": b"old"}


def test_files_are_committed_together_and_others_at_once(tmp_path):
    a, b, scratch = (tmp_path / name for name in ("a", "b", "scratch"))
    write(a, b"old")
    with outputs.all_or_none(a, b):
        for path in (a, scratch, b):
            write(path, b"first")
        write(a)
        assert (a.read_bytes(), b.exists(), scratch.read_bytes()) == (b"old", False, b"first")
    assert contents(tmp_path) == {"a": b"new", "b": b"first", "scratch": b"first"}


def test_a_rename_that_fails_undoes_those_before_it(tmp_path):
    old, new, folder, last = paths = [tmp_path / name for name in ("old", "new", "folder", "last")]
    write(old, b"old")
    with fails("INVALID_ARGUMENT", "last"), outputs.all_or_none(*paths):
        outputs.unpack(zipped({"a/b": b"new"}), folder)
        for path in (old, new, last):
            write(path)
        last.mkdir()
    assert sorted(tmp_path.iterdir()) == [last, old]
    assert old.read_bytes() == b"old"


def test_an_archive_is_unpacked_whole_or_not_at_all(tmp_path):
    folder, members = tmp_path / "new" / "deep", {"manifest": b"1", "a/b": b"2", "a/c": b"3"}
    outputs.unpack(zipped(members), folder)
    (folder / "a/b").chmod(0o600)
    for wrong in ("a", "../outside"):
        with fails("INVALID_ARGUMENT"):
            outputs.unpack(zipped({wrong: b"", "a/b": b"newer", "d/e": b""}), folder)
        assert contents(folder) == members
    outputs.unpack(zipped({"a/b": b"newer"}), folder)
    assert contents(tmp_path / "new") == {"deep/" + k: v for k, v in members.items()} | {
        "deep/a/b": b"newer"
    }
    assert stat.S_IMODE((folder / "a/b").stat().st_mode) == 0o600


def test_a_nets_two_files_are_replaced_together(ob, tmp_path):
    net = ob.caffe.load(NET)
    net.set_params({"fc": [np.float32([[1, 2]]), np.float32([3])]})
    write(weights := tmp_path / "net.caffemodel", b"old")
    with fails("INVALID_ARGUMENT", "missing"):
        net.save(tmp_path / "missing" / "net.prototxt", weights)
    with fails("INVALID_ARGUMENT", "same file"):
        net.save(tmp_path / "net.pb", tmp_path / "." / "net.pb")
    assert contents(tmp_path) == {weights.name: b"old"}


@pytest.mark.parametrize("_staging", ["nameless"], indirect=True)
def test_a_process_that_is_killed_while_it_writes_leaves_nothing(tmp_path):
    program = """
import os, sys
from outboard._client import outputs
with outputs.all_or_none("folder"):
    outputs.unpack(open(sys.argv[1], "rb"), "folder")
    os._exit(7)
"""
    (archive := tmp_path / "archive").write_bytes(zipped({"a/b": b"1"}).getvalue())
    assert subprocess.run([sys.executable, "-c", program, archive], cwd=tmp_path).returncode == 7
    assert list(tmp_path.iterdir()) == [archive]
