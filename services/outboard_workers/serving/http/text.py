"""Text models in the forms that others made common: OpenAI's embeddings and Cohere's rerank."""

import base64
import secrets
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import orjson

from outboard import wire
from outboard.errors import (
    ExecutionError,
    InvalidArgumentError,
    LimitExceededError,
    UnsupportedError,
)
from outboard.v1.tensor_pb2 import DATA_TYPE_STRING
from outboard.wire.sizes import format_size
from outboard.wire.tensors import Array, Bytes
from outboard_workers.serving.front.messages import Header, Input, Request
from outboard_workers.serving.http import json_tensors, json_text, tf_serving
from outboard_workers.serving.http.exchange import HttpRequest, Reply, Services, json_reply
from outboard_workers.serving.http.json_tensors import Result, pack_strings
from outboard_workers.serving.http.json_text import optional, required, utf8

if TYPE_CHECKING:
    from outboard_workers.serving.front.deployment import Deployment

MAX_TEXTS = 16_384  # Limit: Texts in a request to embed or rerank (LIMIT_EXCEEDED)
_EMBEDDING_KEYS = ("model", "input", "encoding_format", "dimensions", "user")
_RERANK_KEYS = (
    *("model", "query", "documents", "top_n", "return_documents"),
    *("rank_fields", "max_chunks_per_doc", "max_tokens_per_doc"),
)


class _Texts(NamedTuple):
    model: str
    rows: int
    #: The elements of each of the model's inputs.
    inputs: dict[str, bytes]


class _Ranking(NamedTuple):
    top: int | None
    max_tokens: int | None
    #: The JSON of each, if they are wanted back.
    documents: list[bytes]


def list_models(request: HttpRequest, services: Services) -> Reply:
    repository = services.inference.repository
    repository.stored.catch_up()
    models = [
        _described(model.name) for model in repository.models(request.identity) if model.served
    ]
    return json_reply({"object": "list", "data": models})


def model_or_status(request: HttpRequest, services: Services) -> Reply:
    """OpenAI and TensorFlow Serving share this path, and protobuf's parsers allow no extra keys."""
    status = tf_serving.status(request, services)  # It refuses an unknown name.
    is_openai = "openai" in request.headers.get("user-agent", "").lower()
    return json_reply(_described(request.name)) if is_openai else status


def embeddings(request: HttpRequest, services: Services) -> Reply:
    run, size = services.offload.run, json_text.check_size(request.body)
    texts, as_base64, dimensions = run(size, request, _parse_embeddings, request.body)
    width = _find(request, services, texts, "embedding").signature.outputs[0].shape[1]
    if dimensions not in (None, width):
        raise InvalidArgumentError(
            f"{texts.model!r} gives {width} dimensions, and is not known to keep its meaning in "
            f"{dimensions}; leave out 'dimensions'"
        )
    vectors, tokens = _infer(request, services, texts, "embedding")
    size = len(vectors.data) if as_base64 else json_tensors.json_size([vectors])
    return Reply([run(size, request, _write_embeddings, texts.model, vectors, tokens, as_base64)])


def rerank(request: HttpRequest, services: Services) -> Reply:
    run, size = services.offload.run, json_text.check_size(request.body)
    texts, ranking = run(size, request, _parse_rerank, request.body)
    query = texts.inputs["query"]
    if len(query) * texts.rows + len(texts.inputs["text"]) > wire.MAX_MESSAGE_BYTES:
        raise LimitExceededError(
            "the query is paired with each document, and the pairs have more than "
            f"{format_size(wire.MAX_MESSAGE_BYTES)}; send fewer documents"
        )
    properties = _find(request, services, texts, "rerank").properties
    if ranking.max_tokens is not None and ranking.max_tokens < int(properties["max_tokens"]):
        raise UnsupportedError(
            f"{texts.model!r} truncates to {properties['max_tokens']} tokens, and to no fewer; "
            "raise 'max_tokens_per_doc', or leave it out"
        )
    request.reserve(len(query) * texts.rows)
    texts.inputs["query"] = b"".join([query] * texts.rows)  # Unlike *, this frees the GIL.
    result, tokens = _infer(request, services, texts, "score")
    scores = result.array()
    if properties["activation"] == "none":  # Callers hold a relevance to thresholds in [0, 1].
        scores = np.exp(-np.logaddexp(0, -scores.astype(np.float64)))
    size = sum(map(len, ranking.documents))
    return Reply([run(size, request, _write_ranking, texts.model, scores, tokens, ranking)])


def _described(name: str) -> object:
    return {"id": name, "object": "model", "created": 0, "owned_by": "outboard"}


def _name_and_version(model: str) -> tuple[str, str]:
    name, _, version = model.rpartition("@")
    return (name, version) if name and version.isdecimal() else (model, "")


def _find(request: HttpRequest, services: Services, texts: _Texts, task: str) -> "Deployment":
    name, version = _name_and_version(texts.model)
    deployment = services.inference.find(name, version, request)
    if (found := deployment.properties.get("task")) != task:
        raise InvalidArgumentError(
            f"this needs a model whose task is {task!r}, and {name!r} has "
            + (f"the task {found!r}" if found else "none; call it under /v2")
        )
    return deployment


def _infer(
    request: HttpRequest, services: Services, texts: _Texts, output: str
) -> tuple[Result, int]:
    """The output, and the number of tokens that the model read."""
    inputs = tuple(Input(each, DATA_TYPE_STRING, (texts.rows,), None) for each in texts.inputs)
    header = Header(*_name_and_version(texts.model), inputs, ((output, None), ("tokens", None)), ())
    asked = Request(header, list(texts.inputs.values()))
    result, tokens = services.inference.infer(asked, request, json_tensors.copy_out).results
    return result, int(tokens.array().sum())


def _parse_embeddings(text: Bytes) -> tuple[_Texts, bool, int | None]:
    document = json_text.parse(text, _EMBEDDING_KEYS)
    given = document.get("input")
    given = [given] if isinstance(given, str) else required(document, "input", list)
    _check_count(given, "'input'")
    if type(given[0]) in (int, list):
        raise UnsupportedError(
            "'input' takes text, not token ids, which differ from model to model; in LangChain, "
            "set check_embedding_ctx_length=False"
        )
    if (form := optional(document, "encoding_format", str) or "float") not in ("float", "base64"):
        raise InvalidArgumentError(f"'encoding_format' is 'float' or 'base64', not {form!r}")
    inputs = {"text": pack_strings(_encoded(given, "'input'"))}
    texts = _Texts(required(document, "model", str), len(given), inputs)
    return texts, form == "base64", optional(document, "dimensions", int)


def _parse_rerank(text: Bytes) -> tuple[_Texts, _Ranking]:
    """With the query just once."""
    body = json_text.parse(text, _RERANK_KEYS)
    if not isinstance(query := body.get("query"), str):
        raise InvalidArgumentError("'query' must be a string")
    if (top := optional(body, "top_n", int)) is not None and top < 1:
        raise InvalidArgumentError("'top_n' must be at least 1")
    if optional(body, "rank_fields", list) not in (None, ["text"]):
        raise UnsupportedError("only a document's 'text' is ranked; leave out 'rank_fields'")
    if optional(body, "max_chunks_per_doc", int) not in (None, 1):
        raise UnsupportedError("documents are truncated, not split; leave out 'max_chunks_per_doc'")
    _check_count(given := required(body, "documents", list), "'documents'")
    documents = [each if type(each) is dict else {"text": each} for each in given]
    if not all("text" in each for each in documents):
        raise InvalidArgumentError("a document must be a string, or an object with the key 'text'")
    encoded = _encoded([each["text"] for each in documents], "'documents'")
    inputs = {"query": pack_strings([utf8(query, "'query'")]), "text": pack_strings(encoded)}
    try:
        kept = [*map(orjson.dumps, documents)] if optional(body, "return_documents", bool) else []
    except orjson.JSONEncodeError as error:
        raise InvalidArgumentError(f"a document cannot be returned: {error}") from None
    ranking = _Ranking(top, optional(body, "max_tokens_per_doc", int), kept)
    return _Texts(required(body, "model", str), len(encoded), inputs), ranking


def _check_count(texts: list[Any], what: str) -> None:
    if not texts:
        raise InvalidArgumentError(f"{what} is empty")
    if len(texts) > MAX_TEXTS:
        raise LimitExceededError(f"{what} has at most {MAX_TEXTS:,} texts, not {len(texts):,}")


def _encoded(texts: list[Any], what: str) -> list[bytes]:
    if wrong := set(map(type, texts)) - {str}:
        raise InvalidArgumentError(f"{what} takes strings, not {json_text.noun(wrong.pop())}")
    return [utf8(each, what) for each in texts]


def _write_embeddings(model: str, vectors: Result, tokens: int, as_base64: bool) -> bytes:
    rows: Any = json_tensors.to_json(vectors, str)
    if as_base64:
        rows = (base64.b64encode(row.tobytes()).decode() for row in vectors.array().astype("<f4"))
    data = [{"object": "embedding", "index": at, "embedding": row} for at, row in enumerate(rows)]
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return json_tensors.dumps({"object": "list", "data": data, "model": model, "usage": usage})


def _write_ranking(model: str, scores: Array, tokens: int, ranking: _Ranking) -> bytes:
    if np.isnan(scores).any():
        raise ExecutionError(f"{model!r} gave a score that is not a number")
    results: list[dict[str, object]] = []
    for at in np.argsort(-scores, kind="stable")[: ranking.top].tolist():
        results.append({"index": at, "relevance_score": scores[at]})
        if ranking.documents:
            results[-1]["document"] = orjson.Fragment(ranking.documents[at])
    usage = {"total_tokens": tokens}
    reply = {"id": secrets.token_hex(8), "model": model, "results": results, "usage": usage}
    return json_tensors.dumps(reply)
