"""Embeddings, beside sentence-transformers: behind KServe, and in process."""

import random
import re
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import cycle
from pathlib import Path
from pydoc_data.topics import topics

import grpc
import numpy as np
from huggingface_hub import snapshot_download

import outboard
from benchmarks.harness import Row, duration, race, tcp_worker
from benchmarks.serving import servers
from outboard.inference.v1.inference_pb2 import ModelInferRequest, ModelInferResponse
from outboard.wire import tensors
from outboard.wire.tensors import Array

_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
_FILES = ["*.json", "vocab.txt", "model.safetensors"]
#: The model's name in the worker, for each engine.
_ENGINES = {"auto": 'engine = "auto"', "eager": "the default engine"}
_CALLERS, _ROUNDS, _ROUND_SECONDS = 16, 7, 1.5
_BULK_TEXTS = 400

Embed = Callable[[str], Array]


def embeddings() -> Iterator[Row]:
    source = Path(snapshot_download(_MODEL, allow_patterns=_FILES))
    with (
        tempfile.TemporaryDirectory() as folder,
        tcp_worker("pytorch") as worker,
        outboard.connect(pytorch=worker.address, token=worker.token) as ob,
    ):
        with ob.pytorch.load(source) as model:
            for engine in _ENGINES:
                model.publish(engine, engine=engine)
        with servers.kserve_with_embeddings(Path(folder), source) as (rival, _):
            yield from _callers(worker.address, worker.token or "", rival)
        yield from _bulk(ob, source)


def _callers(address: str, token: str, rival: str) -> Iterator[Row]:
    sentences = [s for text in _paragraphs() for s in re.split(r"(?<=\.) ", text)]
    sentences = [each for each in sentences if 5 <= len(each.split()) <= 20]
    targets = [*((address, engine) for engine in _ENGINES), (rival, "minilm")]
    with ExitStack() as stack:
        callers = [[_caller(stack, *each, token) for _ in range(_CALLERS)] for each in targets]
        for ours in callers[:-1]:
            np.testing.assert_allclose(
                ours[0](sentences[0]), callers[-1][0](sentences[0]), atol=1e-4
            )
        rounds = [[_throughput(each, sentences) for each in callers] for _ in range(_ROUNDS)]
    *rates, theirs = map(statistics.median, zip(*rounds, strict=True))
    for engine, rate in zip(_ENGINES, rates, strict=True):
        work = (
            f"Embeddings, {_CALLERS} callers of one sentence, {_ENGINES[engine]}, throughput over "
            "sentence-transformers behind KServe"
        )
        detail = f"{rate:.0f} against {theirs:.0f} calls a second"
        yield Row(work, detail, rate / theirs, "at least" if engine == "auto" else "", 3)


def _bulk(ob: outboard.Client, source: Path) -> Iterator[Row]:
    from sentence_transformers import SentenceTransformer

    texts, local = _paragraphs()[:_BULK_TEXTS], SentenceTransformer(str(source), device="cpu")
    runs = [partial(ob.pytorch.published(engine).run, {"text": texts}) for engine in _ENGINES]
    np.testing.assert_allclose(runs[0]()["embedding"], local.encode(texts), atol=1e-4)
    *times, theirs = race(*runs, partial(local.encode, texts), rounds=3)
    for engine, ours in zip(_ENGINES, times, strict=True):
        work = f"Embeddings in bulk, {_ENGINES[engine]}, over sentence-transformers in process"
        yield Row(work, f"{duration(ours)} against {duration(theirs)}", ours / theirs, "at most", 1)


def _paragraphs() -> list[str]:
    """English that every Python has: the prose of its language reference, shuffled."""
    blocks = (block for text in topics.values() for block in text.split("\n\n"))
    prose = sorted({" ".join(each.split()) for each in blocks if re.match(r"[A-Z][a-z]+ ", each)})
    random.Random(0).shuffle(prose)
    return prose


def _caller(stack: ExitStack, address: str, model: str, token: str) -> Embed:
    """On a connection of its own."""
    channel = grpc.insecure_channel(address, [("grpc.use_local_subchannel_pool", 1)])
    call = stack.enter_context(channel).unary_unary(
        "/inference.GRPCInferenceService/ModelInfer",
        ModelInferRequest.SerializeToString,
        ModelInferResponse.FromString,
    )

    def embed(text: str) -> Array:
        request = ModelInferRequest(model_name=model)
        request.inputs.add(name="text", datatype="BYTES", shape=[1])
        request.raw_input_contents.append(bytes(tensors.encode(np.array([text.encode()], object))))
        reply = call(request, metadata=(("authorization", f"Bearer {token}"),))
        return np.frombuffer(reply.raw_output_contents[0], np.float32)

    return embed


def _throughput(callers: Sequence[Embed], sentences: Sequence[str]) -> float:
    def keep_calling(at: int) -> int:
        own, count = cycle(sentences[at :: len(callers)]), 0
        while time.perf_counter() < start + _ROUND_SECONDS:
            callers[at](next(own))
            count += 1
        return count

    start = time.perf_counter()
    with ThreadPoolExecutor(len(callers)) as threads:
        return sum(threads.map(keep_calling, range(len(callers)))) / (time.perf_counter() - start)
