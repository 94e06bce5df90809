"""onnx2tf's own command, in its own environment. Some of its releases download test data."""

import runpy
import sys


def _stay_offline(event: str, _: object) -> None:
    if event in ("socket.connect", "socket.getaddrinfo"):
        raise PermissionError("the benchmark allows no downloads")


if __name__ == "__main__":
    sys.addaudithook(_stay_offline)
    runpy.run_module("onnx2tf", run_name="__main__", alter_sys=True)
