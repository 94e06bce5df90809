"""Drives a library in another language, so that each test is written once for all of them.

A puppet is a program that reads a command from each line of its input, runs it through its
library's public interface, and answers on one line. Words are separated by tabs, and messages are
in base64. An answer is "ok" and the results, or the fields of a Failure. "enter" is answered inside
a new scope, and "leave" when that has closed. "stream" may end with a command for each reply, with
spaces between its words, which the stream's reader runs.
"""

import base64
import os
import subprocess
from contextlib import contextmanager
from dataclasses import dataclass

import pytest
from google.protobuf.message import Message

from outboard.v1 import handle_pb2, tensor_pb2, worker_pb2
from outboard.wire.methods import method_for
from tests.support import ROOT, lacking

LANGUAGES = ["java", "node", "go"]
CLIENTS = ROOT / "clients"


def built(relative):
    path = CLIENTS / relative
    return path if path.exists() else lacking(f"clients/{relative}, from 'make test-languages',")


def java_classpath():
    """With the jar in place of the loose classes, which Maven lists first."""
    _, *dependencies = built("java/target/classpath").read_text().strip().split(":")
    (ours,) = built("java/target").glob("outboard-client-*[0-9].jar")
    return ":".join([str(ours), *dependencies])


def program(language, name):
    """The command for "puppet" or "scenarios"."""
    if language == "java":
        built(f"java/target/programs/{name.title()}.class")
        classpath = f"{java_classpath()}:{built('java/target/programs')}"
        return ["java", "-XX:TieredStopAtLevel=1", "-cp", classpath, name.title()]
    if language == "node":
        return ["node", built(f"node/dist/test/{name}.js")]
    return [built(f"go/.gopath/bin/{name}")]


@dataclass
class Failure(Exception):  # noqa: N818
    #: NATIVE for an error that is not the library's own, such as a missing file.
    reason: str
    lease_lost: str
    code: str
    request_id: str
    step: str
    message: str


@contextmanager
def fails(reason, match=""):
    with pytest.raises(Failure) as caught:
        yield caught
    assert caught.value.reason == reason, repr(caught.value)
    assert match in caught.value.message


def decode(kind, text):
    return kind.FromString(base64.b64decode(text))


def _word(value):
    is_message = isinstance(value, Message)
    return base64.b64encode(value.SerializeToString()).decode() if is_message else str(value)


def nested_call(request):
    method = method_for(type(request))
    return f"call {method.service}.{method.name} {_word(request)}"


class Puppet:
    def __init__(self, language, prefix=(), **environment):
        self.language = language
        self.process = subprocess.Popen(
            [*prefix, *program(language, "puppet")],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            encoding="utf-8",
            env={**os.environ, "LC_ALL": "C.UTF-8", **{k: str(v) for k, v in environment.items()}},
        )
        self.connected = False

    def __enter__(self):
        return self

    def __exit__(self, *_):
        """An open lease must not keep a program from ending."""
        try:
            self.process.communicate(timeout=60)
        finally:
            self.process.kill()

    def do(self, *words):
        print(*map(_word, words), sep="\t", file=self.process.stdin, flush=True)
        line = self.process.stdout.readline()
        assert line, "the puppet has exited"
        outcome, *results = line.removesuffix("\n").split("\t")
        if outcome != "ok":
            raise Failure(outcome, *results[:4], " ".join(results[4:]))
        return results

    def connect(self, address, **settings):
        """Times are in milliseconds."""
        self.disconnect()
        self.do("connect", address, *(f"{key}={value}" for key, value in settings.items()))
        self.connected = True
        return self

    def disconnect(self):
        if self.connected:
            self.do("disconnect")
        self.connected = False

    def open(self, address, **settings):
        self.connect(address, **settings).do("open")
        return self

    def calls(self, command, request, *more):
        method = method_for(type(request))
        replies = self.do(command, f"{method.service}.{method.name}", request, *more)
        return [decode(method.response, reply) for reply in replies]

    def call(self, request, command="call"):
        (reply,) = self.calls(command, request)
        return reply

    def hold(self, *words):
        """The id of the resource that a command makes."""
        return int(*self.do(*words))

    def tensor(self, *words):
        return decode(tensor_pb2.Tensor, *self.do(*words))

    @contextmanager
    def scope(self):
        self.do("enter")
        try:
            yield
        finally:
            self.do("leave")

    @property
    def lease_pid(self):
        return self.call(worker_pb2.GetInfoRequest()).lease_pid

    @property
    def live_handles(self):
        return self.call(handle_pb2.GetMemoryStatsRequest()).stats.live_handles
