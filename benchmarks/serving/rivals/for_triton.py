"""model.py, for Triton's Python backend."""

import os
import sys
from typing import Any

import triton_python_backend_utils as backend

sys.path.append(os.environ["BENCHMARK_ROOT"])  # The backend ignores PYTHONPATH.


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        self._work: Any = lambda x: x
        if arguments["model_name"] == "cnn":
            from benchmarks.serving.rivals.work import cnn

            self._work = cnn

    def execute(self, requests: list[Any]) -> list[Any]:
        results = (self._work(request.inputs()[0].as_numpy()) for request in requests)
        return [backend.InferenceResponse([backend.Tensor("output", each)]) for each in results]
