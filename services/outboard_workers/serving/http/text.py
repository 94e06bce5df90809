"""Text models in the forms that others made common: OpenAI's embeddings and Cohere's rerank."""

import base64
import secrets
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from outboard import wire
from outboard.errors import InvalidArgumentError, LimitExceededError, UnsupportedError
from outboard.v1.tensor_pb2 import DATA_TYPE_STRING
from outboard.wire.sizes import format_size
from outboard.wire.tensors import Bytes
from outboard_workers.serving.front.messages import Header, Input, Request
from outboard_workers.serving.http import json_tensors, json_text
from outboard_workers.serving.http.exchange import HttpRequest, Reply, Services, json_reply
from outboard_workers.serving.http.json_tensors import Result, pack_strings
from outboard_workers.serving.http.json_text import optional, required, utf8

MAX_TEXTS = 16_384  # Limit: Texts in a request to embed or rerank (LIMIT_EXCEEDED)
_EMBEDDING_KEYS = ("model", "input", "encoding_format", "dimensions", "user")
_RERANK_KEYS = ("model", "query", "documents", "top_n", "return_documents")


class _Texts(NamedTuple):
    model: str
    rows: int
    #: The elements of each of the model's inputs.
    inputs: dict[str, bytes]


def list_models(_: HttpRequest, services: Services) -> Reply:
    repository = services.inference.repository
    repository.stored.catch_up()
    models = [
        {"id": model.name, "object": "model", "created": 0, "owned_by": "outboard"}
        for model in repository.models()
        if model.served
    ]
    return json_reply({"object": "list", "data": models})


def embeddings(request: HttpRequest, services: Services) -> Reply:
    run, size = services.offload.run, json_text.check_size(request.body)
    texts, as_base64, dimensions = run(size, request, _parse_embeddings, request.body)
    vectors, tokens = _infer(request, services, texts, "embedding", "embedding")
    if dimensions not in (None, vectors.shape[1]):
        raise InvalidArgumentError(
            f"{texts.model!r} gives {vectors.shape[1]} dimensions, and is not known to keep its "
            f"meaning in {dimensions}; leave out 'dimensions'"
        )
    size = len(vectors.data) if as_base64 else json_tensors.json_size([vectors])
    return Reply([run(size, request, _write_embeddings, texts.model, vectors, tokens, as_base64)])


def rerank(request: HttpRequest, services: Services) -> Reply:
    run, size = services.offload.run, json_text.check_size(request.body)
    texts, top, documents = run(size, request, _parse_rerank, request.body)
    query = texts.inputs["query"]
    if len(query) * texts.rows + len(texts.inputs["text"]) > wire.MAX_MESSAGE_BYTES:
        raise LimitExceededError(
            "the query is paired with each document, and the pairs have more than "
            f"{format_size(wire.MAX_MESSAGE_BYTES)}; send fewer documents"
        )
    request.reserve(len(query) * texts.rows)
    texts.inputs["query"] = b"".join([query] * texts.rows)  # Unlike *, this frees the GIL.
    scores, tokens = _infer(request, services, texts, "rerank", "score")
    size = sum(map(len, documents))
    return Reply([run(size, request, _write_ranking, texts.model, scores, tokens, top, documents)])


def _infer(
    request: HttpRequest, services: Services, texts: _Texts, task: str, output: str
) -> tuple[Result, int]:
    """The output, and the number of tokens that the model read."""
    name, _, version = texts.model.rpartition("@")
    if not (name and version.isdecimal()):
        name, version = texts.model, ""
    found = services.inference.find(name, version, request).properties.get("task")
    if found != task:
        raise InvalidArgumentError(
            f"this needs a model whose task is {task!r}, and {name!r} has "
            + (f"the task {found!r}" if found else "none; call it under /v2")
        )
    inputs = tuple(Input(each, DATA_TYPE_STRING, (texts.rows,), None) for each in texts.inputs)
    header = Header(name, version, inputs, ((output, None), ("tokens", None)), ())
    asked = Request(header, list(texts.inputs.values()))
    result, tokens = services.inference.infer(asked, request, json_tensors.copy_out).results
    return result, int(tokens.array().sum())


def _parse_embeddings(text: Bytes) -> tuple[_Texts, bool, int | None]:
    document = json_text.parse(text, _EMBEDDING_KEYS)
    given = document.get("input")
    given = [given] if isinstance(given, str) else required(document, "input", list)
    if given and type(given[0]) in (int, list):
        raise UnsupportedError(
            "'input' takes text, not token ids, which differ from model to model; in LangChain, "
            "set check_embedding_ctx_length=False"
        )
    if (form := optional(document, "encoding_format", str) or "float") not in ("float", "base64"):
        raise InvalidArgumentError(f"'encoding_format' is 'float' or 'base64', not {form!r}")
    inputs = {"text": pack_strings(_encoded(given, "'input'"))}
    texts = _Texts(required(document, "model", str), len(given), inputs)
    return texts, form == "base64", optional(document, "dimensions", int)


def _parse_rerank(text: Bytes) -> tuple[_Texts, int | None, list[str]]:
    """With the query just once; and the documents, if they are wanted back."""
    document = json_text.parse(text, _RERANK_KEYS)
    documents: list[Any] = [
        json_text.as_object(each, "a document", ["text"]).get("text")
        if type(each) is dict
        else each
        for each in required(document, "documents", list)
    ]
    if not isinstance(query := document.get("query"), str):
        raise InvalidArgumentError("'query' must be a string")
    if (top := optional(document, "top_n", int)) is not None and top < 1:
        raise InvalidArgumentError("'top_n' must be at least 1")
    encoded = _encoded(documents, "'documents'")
    inputs = {"query": pack_strings([utf8(query, "'query'")]), "text": pack_strings(encoded)}
    texts = _Texts(required(document, "model", str), len(encoded), inputs)
    return texts, top, documents if optional(document, "return_documents", bool) else []


def _encoded(texts: list[Any], what: str) -> list[bytes]:
    if not texts:
        raise InvalidArgumentError(f"{what} is empty")
    if len(texts) > MAX_TEXTS:
        raise LimitExceededError(f"{what} has at most {MAX_TEXTS:,} texts, not {len(texts):,}")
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


def _write_ranking(
    model: str, scores: Result, tokens: int, top: int | None, documents: Sequence[str]
) -> bytes:
    shown, results = json_tensors.to_json(scores, str), []
    for at in np.argsort(-scores.array(), kind="stable")[:top].tolist():
        results.append({"index": at, "relevance_score": shown[at]})
        if documents:
            results[-1]["document"] = {"text": documents[at]}
    usage = {"total_tokens": tokens}
    reply = {"id": secrets.token_hex(8), "model": model, "results": results, "usage": usage}
    return json_tensors.dumps(reply)
