"""The table of routes: who may call each, what answers it, and what it takes and gives."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from urllib.parse import unquote

from outboard_workers.core.front.identity import Role
from outboard_workers.serving.http import (
    errors,
    management,
    open_inference,
    openapi,
    text,
    tf_serving,
)
from outboard_workers.serving.http.exchange import HttpRequest, Reply, Services, json_reply

_REMEMBERED_PATH = 256


@dataclass(frozen=True)
class Route:
    #: Its name in metrics, logs and the OpenAPI document.
    operation: str
    #: The method and the path. A part in brackets may be left out.
    pattern: str
    role: Role
    respond: Callable[[HttpRequest, Services], Reply]
    summary: str
    #: Schemas of the OpenAPI document.
    gives: str
    takes: str = ""
    error_form: errors.ErrorForm = errors.plain

    @property
    def method(self) -> str:
        return self.pattern.partition(" ")[0]

    @property
    def path(self) -> str:
        return self.pattern.partition(" ")[2]

    @property
    def is_probe(self) -> bool:
        """As with gRPC's health service, it needs no token, waits for nothing and is not logged."""
        return self.role is Role.STRANGER


@cache
def _document() -> Reply:
    return json_reply(openapi.document(ROUTES))


_MODEL = "models/{name}[/versions/{version}]"
_REGION = "[/region/{name}]"
_ANYONE, _INFERENCE, _USER = Role.STRANGER, Role.INFERENCE, Role.USER
# fmt: off
_TABLE = (
    Route("ServerLive", "GET /v2/health/live", _ANYONE, management.server_live,
          "Whether the worker answers", "Live"),
    Route("ServerReady", "GET /v2/health/ready", _ANYONE, management.server_ready,
          "Whether the worker and its models are ready", "Ready"),
    Route("ServerMetadata", "GET /v2", _INFERENCE, management.server_metadata,
          "The worker's name, version and extensions", "ServerMetadataResponse"),
    Route("ModelInfer", f"POST /v2/{_MODEL}/infer", _INFERENCE, open_inference.infer,
          "Run a model", "InferResponse", "InferRequest"),
    Route("AllStatistics", "GET /v2/models/stats", _INFERENCE, management.model_statistics,
          "Every model's counts and times", "ModelStatisticsResponse"),
    Route("ModelMetadata", f"GET /v2/{_MODEL}", _INFERENCE, management.model_metadata,
          "A model's inputs and outputs", "ModelMetadataResponse"),
    Route("ModelReady", f"GET /v2/{_MODEL}/ready", _INFERENCE, management.model_ready,
          "Whether a model can take a request", "ModelReady"),
    Route("ModelConfig", f"GET /v2/{_MODEL}/config", _INFERENCE, management.model_config,
          "A model's settings, as Triton gives them", "ModelConfig"),
    Route("ModelStatistics", f"GET /v2/{_MODEL}/stats", _INFERENCE, management.model_statistics,
          "A model's counts and times", "ModelStatisticsResponse"),
    Route("RepositoryIndex", "POST /v2/repository/index", _USER, management.repository_index,
          "The state of every version", "Index", "IndexRequest"),
    Route("RepositoryModelLoad", "POST /v2/repository/models/{name}/load", _USER,
          management.repository_load,
          "Load a model from the worker's folder, or from files", "Loaded", "RepositoryRequest"),
    Route("RepositoryModelUnload", "POST /v2/repository/models/{name}/unload", _USER,
          management.repository_unload,
          "Unload a model", "Unloaded", "RepositoryRequest"),
    Route("SystemSharedMemoryStatus", f"GET /v2/systemsharedmemory{_REGION}/status", _USER,
          management.shared_memory_status,
          "The registered regions of shared memory", "Regions"),
    Route("SystemSharedMemoryRegister", "POST /v2/systemsharedmemory/region/{name}/register",
          _USER, management.shared_memory_register,
          "Name a range of a shared-memory object", "Empty", "RegisterRequest"),
    Route("SystemSharedMemoryUnregister", f"POST /v2/systemsharedmemory{_REGION}/unregister",
          _USER, management.shared_memory_unregister,
          "Forget a region, or all", "Empty"),
    Route("CudaSharedMemoryUnregister", f"POST /v2/cudasharedmemory{_REGION}/unregister", _USER,
          management.cuda_shared_memory_unregister,
          "Does nothing; clients call it as they clean up", "Empty"),

    Route("Predict", f"POST /v1/{_MODEL}:predict", _INFERENCE, tf_serving.predict,
          "Run a model on rows or columns", "PredictResponse", "PredictRequest"),
    Route("GetModelStatus", f"GET /v1/{_MODEL}", _INFERENCE, text.model_or_status,
          "The state of a model's versions, or for OpenAI's clients its entry", "ModelStatus"),
    Route("GetModelMetadata", f"GET /v1/{_MODEL}/metadata", _INFERENCE, tf_serving.metadata,
          "A model's signature", "SignatureMetadata"),

    Route("ListModels", "GET /v1/models", _INFERENCE, text.list_models,
          "The published models", "ModelList", error_form=errors.openai),
    Route("Embeddings", "POST /v1/embeddings", _INFERENCE, text.embeddings,
          "Embed texts", "Embeddings", "EmbeddingsRequest", errors.openai),
    Route("Rerank", "POST /v1/rerank", _INFERENCE, text.rerank,
          "Rank documents by their relevance to a query", "Ranking", "RerankRequest",
          errors.cohere),
    Route("RerankV2", "POST /v2/rerank", _INFERENCE, text.rerank,
          "The same, where Cohere's newer clients look for it", "Ranking", "RerankRequest",
          errors.cohere),

    Route("OpenApi", "GET /openapi.json", _INFERENCE, lambda *_: _document(),
          "This document", "Document"),
)
# fmt: on


def _spelled_out(route: Route) -> Iterator[Route]:
    yield replace(route, pattern=re.sub(r"\[.*\]", "", route.pattern))
    if "[" in route.pattern:
        yield replace(route, pattern=re.sub(r"[][]", "", route.pattern))


#: One for each method and path. The first that matches answers.
ROUTES = [each for route in _TABLE for each in _spelled_out(route)]
_MATCHERS = [
    (re.compile(re.sub(r"\\{(\w+)\\}", r"(?P<\1>[^/]+)", re.escape(route.path)) + "/?"), route)
    for route in ROUTES
]


def find(method: str, path: str) -> tuple[Route | None, str, str]:
    """The route, and the name and the version in the path, which is still percent-encoded."""
    return (_find_remembering if len(method + path) <= _REMEMBERED_PATH else _find)(method, path)


def methods_of(path: str) -> list[str]:
    return [method for method in ("GET", "POST") if find(method, path)[0]]


def _find(method: str, path: str) -> tuple[Route | None, str, str]:
    # Some clients encode the colon.
    path = re.sub(r"%3[Aa](?=predict/?$)", ":", path)
    if method == "GET" and path.endswith((":predict", ":classify", ":regress")):
        return None, "", ""
    for matcher, route in _MATCHERS:
        if route.method == method and (found := matcher.fullmatch(path)):
            parts = found.groupdict()
            return route, unquote(parts.get("name", "")), unquote(parts.get("version", ""))
    return None, "", ""


_find_remembering = lru_cache(1024)(_find)
