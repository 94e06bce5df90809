"""Whatever the last release offered is still there. ``make baseline`` records a release."""

import shutil
import subprocess
from pathlib import Path

import pytest

from tests.promises import surface
from tests.support import ROOT, tool

RELEASED = Path(__file__).parent / "released"


def buf_breaking(folder):
    command = [tool("buf"), "breaking", "--against", RELEASED / "protos.binpb.gz"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def test_the_protos_break_no_released_client():
    done = buf_breaking(ROOT)
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_renumbered_field_would_be_caught(tmp_path):
    shutil.copy(ROOT / "buf.yaml", tmp_path)
    proto = shutil.copytree(ROOT / "protos", tmp_path / "protos") / "outboard/v1/tensor.proto"
    proto.write_text(proto.read_text().replace("bytes data = 4;", "bytes data = 400;"))
    assert '"data" on message "Tensor" was deleted' in buf_breaking(tmp_path).stdout


def test_names_arguments_flags_and_values_still_work():
    released = (RELEASED / "surface.txt").read_text().splitlines()
    assert not surface.breaks(released, surface.offered())


def described(function):
    return ["f", *surface._parameters("f", function)]


@pytest.mark.parametrize(
    ("changed", "is_break"),
    [
        (lambda a, b=1, c=2, *, d=3: 0, False),
        (lambda a=0, b=1: 0, False),
        (lambda a: 0, True),
        (lambda a, b: 0, True),
        (lambda a, b=2: 0, True),
        (lambda a, c=2, b=1: 0, True),
        (lambda a, *, b=1: 0, True),
        (lambda a, b=1, *, c: 0, True),
        (lambda x, b=1: 0, True),
    ],
)
def test_what_counts_as_a_break(changed, is_break):
    assert bool(surface.breaks(described(lambda a, b=1: 0), described(changed))) == is_break
