"""Runs a scenario in any of the four languages.

Java, Node and Go each have one program, with a function for each scenario of python.py. The program
reads a line of JSON, such as

    {"scenario": "fit", "pytorch": ADDRESS, "tensorflow": ADDRESS, "tflite": ADDRESS,
     "caffe": ADDRESS, "files": FOLDER, "out": FOLDER, "name": TEXT}

and prints one line, {"result": ...} or {"error": TEXT}, until its input ends. The scenario reads
from "files", writes into "out", and names what it stores "name". The token is in OUTBOARD_TOKEN.

To have a fault caused, it prints {"ask": ACTION, "pid": NUMBER}, and waits for an empty line. The
pid is 0 unless the action needs one.
"""

import json
import os
import subprocess
from types import SimpleNamespace

import numpy as np

from tests.languages.puppet import program
from tests.languages.scenarios import python


class Python:
    def run(self, setup, ask):
        stage = SimpleNamespace(**setup, ask=lambda action, pid=0: ask(action, pid))
        result = getattr(python, setup["scenario"])(stage)
        return json.loads(json.dumps(result, default=_as_json))

    def close(self):
        pass


class Program:
    def __init__(self, language, token):
        self._process = subprocess.Popen(
            program(language, "scenarios"),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            encoding="utf-8",
            env={**os.environ, "LC_ALL": "C.UTF-8", "OUTBOARD_TOKEN": token},
        )

    def run(self, setup, ask):
        line = json.dumps(setup, default=str)
        while "ask" in (answer := self._exchange(line)):
            ask(answer["ask"], answer["pid"])
            line = ""
        assert "error" not in answer, answer["error"]
        return answer["result"]

    def close(self):
        try:
            self._process.communicate(timeout=60)
        finally:
            self._process.kill()

    def _exchange(self, line):
        print(line, file=self._process.stdin, flush=True)
        answer = self._process.stdout.readline()
        assert answer, "the program has exited"
        return json.loads(answer)


def _as_json(value):
    if isinstance(value, bytes):
        return value.decode()
    return value.tolist() if hasattr(value, "tolist") else list(value)


def comparable(value):
    """Languages print one float32 with different digits, which parse to the same bits."""
    match value:
        case dict():
            return {key: comparable(each) for key, each in value.items()}
        case list():
            return [comparable(each) for each in value]
        case float():
            return float(np.float32(value))
    return value
