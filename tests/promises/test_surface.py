"""A program that follows the last release's manual still works, or the changelog says what to do.

``make baseline`` records a release.
"""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.promises import surface
from tests.promises.promised import breaks, promised, without_upgrade_step
from tests.support import ROOT, tool

RELEASED = Path(__file__).parent / "released"
SURFACE = (RELEASED / "surface.txt").read_text().splitlines()
CHANGELOG = (ROOT / "CHANGELOG.md").read_text()


def proto_breaks(folder):
    """What buf finds, with backticks around the names in it."""
    command = [tool("buf"), "breaking", "--error-format=json", "--against"]
    done = subprocess.run(
        [*command, RELEASED / "protos.binpb.gz"], cwd=folder, capture_output=True, text=True
    )
    assert not done.stderr
    named = re.compile(r'\b(name|name from|message|service|RPC|enum|file) "([^"]+)"')
    messages = (json.loads(line)["message"] for line in done.stdout.splitlines())
    return [named.sub(r"\1 `\2`", message) for message in messages]


def changelog(step, version="Unreleased", heading="Upgrading"):
    return f"# Changelog\n\n## {version}\n\n### {heading}\n\n- {step}\n- Use `other`.\n\n## 0.0.1\n"


def test_the_released_rpcs_still_work():
    assert not without_upgrade_step(proto_breaks(ROOT), CHANGELOG)


def test_the_released_names_flags_and_values_still_work():
    assert not without_upgrade_step(breaks(SURFACE, surface.offered()), CHANGELOG)


def test_a_renumbered_field_needs_its_upgrade_step(tmp_path):
    shutil.copy(ROOT / "buf.yaml", tmp_path)
    proto = shutil.copytree(ROOT / "protos", tmp_path / "protos") / "outboard/v1/tensor.proto"
    proto.write_text(proto.read_text().replace("bytes data = 4;", "bytes data = 400;"))
    found = sorted({*proto_breaks(tmp_path)} - {*proto_breaks(ROOT)})
    assert without_upgrade_step(found, changelog("`Tensor.shape` has moved."))
    assert not without_upgrade_step(found, changelog("`Tensor.data` has moved: generate again."))


@pytest.mark.parametrize(
    ("lost", "names"),
    [
        ("outboard.tflite.Model.`run`: takes `resize`", "`model.run(x, resize=True)`"),
        ("outboard.tflite.Plan.`explain`", "`plan.explain()`"),
        ("outboard.tflite.Model.__enter__", "`with` on a `Model`"),
        ("java Lease.`uploadFile`", "`lease.uploadFile`"),
        ("node Options.`retryForMs`", "`retryForMs`"),
        ("go Lease.`UploadFile`", "`lease.UploadFile`"),
        ("go `QuotaExceeded`", "`outboard.QuotaExceeded`"),
        ("$ outboard `convert`: takes `--fold`", "`outboard convert --fold`"),
        ("$ outboard `serve`: `--max-leases` is also OUTBOARD_MAX_LEASES", "`serve --max-leases`"),
        ("$ outboard caffe `draw`", "`outboard caffe draw`"),
        ("variable `OUTBOARD_TOKEN_FILE`", "`OUTBOARD_TOKEN_FILE`"),
        ("chart defaults.`gpu`", "`defaults.gpu`"),
    ],
)
def test_a_break_gets_through_only_with_its_upgrade_step(lost, names):
    assert lost in SURFACE
    parts = lost.replace("`", "")
    current = [line for line in SURFACE if not line.replace("`", "").startswith(parts)]
    found, step = breaks(SURFACE, current), f"In place of {names}, use the new one."
    assert not without_upgrade_step(found, changelog(step))
    for unhelpful in (
        changelog("Something else is gone."),
        changelog(step.replace("`", "")),
        changelog(step, heading="Fixed"),
        changelog(step, version="0.0.2"),
    ):
        assert without_upgrade_step(found, unhelpful)


def test_only_what_the_manual_shows_is_promised():
    lines = ["$ `run`: takes `--shown`", "$ `run`: takes `--unseen`", "go `Own`", "m.`Own`"]
    pages = {"cli": "Use `run --shown`, and not --unseen.", "go": "```go\nOwn()\n```\n`--unseen`"}
    assert promised(lines, pages) == ["$ `run`: takes `--shown`", "go `Own`"]


def described(function):
    return ["`f`", *surface.parameters("`f`", function)]


@pytest.mark.parametrize(
    ("changed", "is_break"),
    [
        (lambda a, b=1, c=2, *, d=3: 0, False),
        (lambda a=0, b=1: 0, False),
        (lambda x, b=1: 0, False),
        (lambda a: 0, True),
        (lambda a, b: 0, True),
        (lambda a, b=2: 0, True),
        (lambda a, c=2, b=1: 0, True),
        (lambda a, *, b=1: 0, True),
        (lambda a, b=1, *, c: 0, True),
        (lambda a, x=1: 0, True),
    ],
)
def test_what_counts_as_a_break(changed, is_break):
    released = promised(described(lambda a, b=1: 0), {"page": "Call `f(0, b=2)`."})
    assert bool(breaks(released, described(changed))) == is_break
