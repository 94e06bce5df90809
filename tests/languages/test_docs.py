"""The manual's programs and commands, run as they are printed."""

import os
import re
import subprocess

import numpy as np
import pytest

from outboard.wire import WORKERS
from outboard_workers.core.spec import WorkerSpec
from tests.languages.puppet import built, java_classpath
from tests.manual import pages
from tests.support import shared, tool

GUIDE = "java-node-go.md"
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

    def run(*command, **more):
        environment = os.environ | variables | more
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)

    return run


def run_java(blocks, run, folder):
    (folder / "Hello.java").write_text(*blocks(GUIDE, "java"))
    return run("java", "-XX:TieredStopAtLevel=1", "-cp", java_classpath(), "Hello.java")


def run_go(blocks, run, folder):
    (folder / "hello.go").write_text(*blocks(GUIDE, "go"))
    path = f"{built('go/.gopath')}:/usr/share/gocode"
    return run("go", "run", "hello.go", GO111MODULE="off", GOPATH=path)


@pytest.mark.parametrize("language", ["java", "go"])
def test_the_first_program_runs_a_model(language, blocks, run, served, tmp_path):
    printed = {"java": run_java, "go": run_go}[language](blocks, run, tmp_path)
    with served["tflite"].connect() as ob:
        (expected,) = ob.tflite.load(shared(MODEL)).run([[1.5]]).values()
    assert np.float32(printed) == expected.item()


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
