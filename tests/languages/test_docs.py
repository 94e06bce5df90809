"""The manual's commands, run as they are printed."""

import os
import re
import subprocess

import pytest

from outboard.wire import WORKERS
from outboard_workers.core.spec import WorkerSpec
from tests.manual import pages
from tests.support import shared, tool

MODEL = "tflite/models/hello_world_float.tflite"


@pytest.fixture
def blocks(served):
    def of(page, kind):
        addresses = {name: worker.address for name, worker in served.items()}
        return [pages.readdressed(block.text, addresses) for block in pages.blocks(page, kind)]

    return of


@pytest.fixture
def run(tmp_path, variables):
    (tmp_path / "model.tflite").symlink_to(shared(MODEL))

    def run(*command):
        environment = os.environ | variables
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)

    return run


def test_each_grpcurl_command_prints_what_the_page_shows(blocks, run):
    tool("grpcurl")
    entries = re.split(r"^\$ ", "".join(blocks("grpcurl.md", "console")), flags=re.MULTILINE)[1:]
    commands, shown = zip(*(entry.split("\n", 1) for entry in entries), strict=True)
    script = "exec 2>&1\n" + "".join(f"{command}\nprintf '\\0'\n" for command in commands)
    outputs = run("bash", "-c", script).split("\0")[:-1]
    for command, expected, output in zip(commands, shown, outputs, strict=True):
        pattern = ".*".join(map(re.escape, "".join(expected.split()).split("...")))
        assert re.fullmatch(pattern, "".join(output.split())), f"{command}\n{output}"


def test_every_rpc_that_the_javacpp_page_names_exists():
    named = set(re.findall(r"`(\w+Service\.\w+)`", pages.PAGES["javacpp.md"].read_text()))
    methods = [method for worker in WORKERS for method in WorkerSpec.named(worker).methods]
    assert named
    assert named <= {f"{method.service.rpartition('.')[2]}.{method.name}" for method in methods}
