"""model.py, for Triton's Python backend."""

import os
import sys
from typing import Any

import triton_python_backend_utils as backend

sys.path.append(os.environ["BENCHMARK_ROOT"])  # The backend ignores PYTHONPATH.


def _eager_resnet50() -> Any:
    sys.path.append(os.environ["BENCHMARK_PACKAGES"])  # The very PyTorch that Outboard has.
    import torch

    from benchmarks.serving import resnet50

    module = torch.nn.Sequential(*resnet50.layers()).eval()
    return torch.inference_mode()(lambda x: module(torch.from_numpy(x)).numpy())


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        self._work: Any = lambda x: x
        if arguments["model_name"] == "cnn":
            from benchmarks.serving.rivals.work import cnn

            self._work = cnn
        elif arguments["model_name"] == "resnet50":
            self._work = _eager_resnet50()

    def execute(self, requests: list[Any]) -> list[Any]:
        results = (self._work(request.inputs()[0].as_numpy()) for request in requests)
        return [backend.InferenceResponse([backend.Tensor("output", each)]) for each in results]
