"""sentence-transformers behind KServe's gRPC service, on the worker's own build of PyTorch."""

import os
import sys
from typing import Any

import kserve
import uvloop

from benchmarks.serving.rivals.for_kserve import serve


class Model(kserve.Model):  # type: ignore[misc]
    def __init__(self, name: str) -> None:
        super().__init__(name)
        sys.path.append(os.environ["BENCHMARK_PACKAGES"])
        from sentence_transformers import SentenceTransformer

        self._model = SentenceTransformer(os.environ["BENCHMARK_MODEL"], device="cpu")

    async def predict(self, payload: Any, headers: Any = None) -> Any:
        given = payload.inputs[0].as_numpy()
        texts = [each.decode() if isinstance(each, bytes) else each for each in given]
        vectors = self._model.encode(texts, show_progress_bar=False)
        output = kserve.InferOutput("embedding", list(vectors.shape), "FP32")
        output.set_data_from_numpy(vectors, binary_data=True)
        return kserve.InferResponse(payload.id or "", self.name, [output])


if __name__ == "__main__":
    uvloop.run(serve(sys.argv[1], [Model("minilm")]))
