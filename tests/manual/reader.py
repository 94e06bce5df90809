"""Does what a page says, as a reader would: in order, in one folder and one Python session."""

import ast
import asyncio
import inspect
import re
import shlex
import signal
import subprocess
import tempfile
from contextlib import ExitStack

import numpy as np
import pytest

import outboard
from outboard.wire import HTTP_PORT_OFFSET, WORKERS
from tests.manual.pages import readdressed
from tests.support import cli, installed


class Reader(ExitStack):
    def __init__(self, page, ob):
        super().__init__()
        self.page = page
        self.ob = ob
        self.names = {"outboard": outboard, "np": np, "ob": ob}
        #: Where the page's ``outboard up`` serves HTTP, by the usual port.
        self._http = {}

    def python(self, source):
        source = self._with_http(readdressed(source, self.ob.addresses))
        if "import tritonclient" in source:  # It needs an older protobuf than the workers do.
            script = f"token = {cli('token').stdout.strip()!r}\n{source}"
            subprocess.run([installed("inference-clients/bin/python"), "-c", script], check=True)
            return
        code = compile(source, self.page, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        if inspect.iscoroutine(result := eval(code, self.names)):
            asyncio.run(result)

    def sh(self, script):
        if script.startswith("outboard up"):
            return self._up(script)
        done = subprocess.run(
            ["bash", "-euo", "pipefail", "-c", self._with_http(script)], **_CAPTURED
        )
        assert done.returncode == 0, f"{script}\n{done.stdout}"
        return done.stdout

    def console(self, transcript):
        """What follows a command is its output, in which figures differ and "..." is anything."""
        for entry in re.split(r"^\$ ", transcript.replace("\\\n", ""), flags=re.MULTILINE)[1:]:
            command, _, shown = entry.partition("\n")
            printed = self.sh(command)
            pattern = ".*".join(re.escape(_words(part)) for part in shown.split("..."))
            assert re.search(pattern, _words(printed)), f"{command}\n{printed}"

    def _with_http(self, text):
        for port, address in self._http.items():
            text = re.sub(rf"(127\.0\.0\.1|localhost):{port}", address, text)
        return text

    def _up(self, command):
        """It runs until the page ends, on free ports, and the page then uses its workers."""
        patch = self.enter_context(pytest.MonkeyPatch.context())
        for name in WORKERS:
            patch.delenv(f"OUTBOARD_{name.upper()}", raising=False)
        arguments = shlex.split(command, comments=True)
        patch.setenv("OUTBOARD_PORT", "0")
        patch.setenv("OUTBOARD_STATE_DIR", self.enter_context(tempfile.TemporaryDirectory()))
        process = self.enter_context(subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True))
        self.callback(process.send_signal, signal.SIGINT)
        for line in iter(process.stdout.readline, None):
            assert line, "it stopped as it started"
            if line.startswith("Ready"):
                break
            if row := re.match(r"\s*(\w+) .* http://(\S+)", line):
                self._http[WORKERS[row[1]] + HTTP_PORT_OFFSET] = row[2]
        self.ob = self.enter_context(outboard.connect())
        if "ob" in self.names:
            self.names["ob"] = self.ob
        return ""


_CAPTURED = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}


def _words(text):
    return re.sub(r"[\s─]+|[-+]?\d[\d.,]*(e[-+]?\d+)?( ?[KMG]iB| B)?", "", text)
