"""What only the Node library has: its idiom, and its reference page."""

import os
import re
import subprocess

import pytest

from outboard.pytorch import layers
from tests.languages.puppet import built
from tests.manual import pages


@pytest.fixture
def run(variables, files, tmp_path):
    def run(*command):
        environment = os.environ | variables | {"FILES": str(files)}
        done = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False
        )
        assert not done.returncode, done.stdout + done.stderr
        return done.stdout

    return run


def test_the_librarys_own_tests(run):
    printed = run("node", "--test-reporter=tap", built("node/dist/test/library.js"))
    assert re.search(r"# pass [1-9]\d*\n# fail 0", printed), printed


def test_the_reference_pages_samples_compile_and_run(run, served, files, tmp_path):
    """They never close their clients, which must not keep the program running."""
    (modules := tmp_path / "node_modules").mkdir()
    (modules / "outboard").symlink_to(built("node/dist").parent)
    (modules / "@types").symlink_to(built("node/node_modules/@types"))
    for name in ("tickets.csv", "net.tflite"):
        (tmp_path / name).symlink_to(files / name)
    with served["pytorch"].connect() as ob:
        ob.pytorch.build(2, [layers.Linear(out_features=2)]).save(tmp_path / "net.bundle")
    samples = "".join(block.text for block in pages.blocks("node.md", "ts"))
    samples = samples.replace("hf:distilbert/distilbert-base-uncased", str(files / "encoder"))
    samples = pages.readdressed(samples, {name: each.address for name, each in served.items()})
    (tmp_path / "page.mts").write_text(
        samples + 'console.log("answer", label, score > 0, loss > 0);'
    )
    flags = ["--strict", "--module", "nodenext", "--target", "es2022", "--types", "node"]
    run(built("node/node_modules/.bin/tsc"), *flags, "page.mts")
    last = run("node", "page.mjs").splitlines()[-1]
    assert last in ("answer billing true true", "answer shipping true true")
