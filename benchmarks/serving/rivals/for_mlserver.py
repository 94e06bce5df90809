"""A runtime for MLServer."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import mlserver
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceResponse

from benchmarks.serving.rivals.work import cnn

_COPIES = ThreadPoolExecutor(2)


class Model(mlserver.MLModel):  # type: ignore[misc]
    async def predict(self, payload: Any) -> Any:
        x = NumpyCodec.decode_input(payload.inputs[0])
        if self.name == "cnn":
            x = await asyncio.wrap_future(_COPIES.submit(cnn, x))
        output = NumpyCodec.encode_output("output", x)
        return InferenceResponse(model_name=self.name, outputs=[output])
