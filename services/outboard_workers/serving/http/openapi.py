"""The OpenAPI document, made from the table of routes and the protocol's messages."""

import re
from collections.abc import Iterable
from typing import TYPE_CHECKING

from google.protobuf.descriptor import Descriptor, FieldDescriptor

from outboard import __version__
from outboard.inference.v1 import inference_pb2 as pb
from outboard_workers.core.front.identity import Role
from outboard_workers.serving.http import errors
from outboard_workers.serving.http.exchange import JSON
from outboard_workers.serving.http.json_text import Object
from outboard_workers.serving.http.open_inference import JSON_LENGTH_HEADER

if TYPE_CHECKING:
    from outboard_workers.serving.http.routes import Route

_TEXT, _WHOLE, _NUMBER, _FLAG = ({"type": x} for x in ("string", "integer", "number", "boolean"))
_ERRORS: dict[errors.ErrorForm, str] = {
    errors.plain: "Error",
    errors.openai: "OpenAiError",
    errors.cohere: "RerankError",
}
_MESSAGES = (
    pb.ServerMetadataResponse,
    pb.ModelMetadataResponse,
    pb.ModelConfig,
    pb.ModelStatisticsResponse,
    pb.ModelIndex,
    pb.RegionStatus,
)
_BINARY = {
    "application/octet-stream": {
        "schema": {
            "description": f"As many bytes of JSON as the header {JSON_LENGTH_HEADER} says, and "
            "then each tensor that has the parameter binary_data_size."
        }
    }
}


def document(routes: Iterable["Route"]) -> Object:
    paths: dict[str, Object] = {}
    names: set[str] = set()
    for route in routes:
        name = route.operation
        if name in names:
            name += "OfVersion" if "{version}" in route.path else "OfRegion"
        names.add(name)
        paths.setdefault(route.path, {})[route.method.lower()] = _operation(name, route)
    return {
        "openapi": "3.1.0",
        "info": {"title": "Outboard", "version": __version__},
        "security": [{"token": []}],
        "paths": paths,
        "components": {
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
            "schemas": _schemas(),
        },
    }


def _operation(name: str, route: "Route") -> Object:
    def content(schema: str) -> Object:
        return {JSON: {"schema": _ref(schema)}, **(_BINARY if schema.startswith("Infer") else {})}

    responses = {
        "200": {"description": "Success", "content": content(route.gives)},
        "default": {"description": "Failure", "content": content(_ERRORS[route.error_form])},
    }
    if route.gives == "Ready":
        responses["503"] = {"description": "Not ready", "content": content(route.gives)}
    operation: Object = {
        "operationId": name,
        "summary": route.summary,
        "parameters": [
            {"name": part, "in": "path", "required": True, "schema": _TEXT}
            for part in re.findall(r"{(\w+)}", route.path)
        ],
        "responses": responses,
    }
    if route.takes:
        needed = not route.path.startswith("/v2/repository")
        operation["requestBody"] = {"required": needed, "content": content(route.takes)}
    if route.is_probe:
        operation["security"] = []
    elif route.role is Role.USER:
        operation["description"] = "An inference token cannot call this."
    return operation


def _ref(name: str) -> Object:
    return {"$ref": f"#/components/schemas/{name}"}


def _object(always: Object, **sometimes: object) -> Object:
    return {
        "type": "object",
        "properties": {**always, **sometimes},
        "required": list(always),
        "additionalProperties": False,
    }


def _list(item: object) -> Object:
    return {"type": "array", "items": item}


def _map(value: object) -> Object:
    return {"type": "object", "additionalProperties": value}


def _either(*choices: object) -> Object:
    return {"anyOf": choices}


def _schemas() -> Object:
    tensor, shape = _ref("Tensor"), _list(_WHOLE)
    parameters = _map({"type": ["string", "number", "boolean"]})
    named = _either(tensor, _map(tensor))
    info = _object(
        {
            "dtype": _TEXT,
            "tensor_shape": _object(
                {"dim": _list(_object({"size": _TEXT, "name": _TEXT})), "unknown_rank": _FLAG}
            ),
            "name": _TEXT,
        }
    )
    signature = _object({"inputs": _map(info), "outputs": _map(info), "method_name": _TEXT})
    state = _object(
        {
            "version": _TEXT,
            "state": {"enum": ["AVAILABLE", "LOADING", "END"]},
            "status": _object({"error_code": _TEXT, "error_message": _TEXT}),
        }
    )
    model = {**_TEXT, "description": "A published model's name, or NAME@VERSION."}
    given = _object(
        {"name": _TEXT}, datatype=_TEXT, shape=shape, data=tensor, parameters=parameters
    )
    output = _object(
        {"name": _TEXT, "datatype": _TEXT, "shape": shape}, data=tensor, parameters=parameters
    )
    embedding = _object(
        {"object": _TEXT, "index": _WHOLE, "embedding": _either(_list(_NUMBER), _TEXT)}
    )
    text = _object({"text": _TEXT}) | {"additionalProperties": True}
    entry = _object({"id": _TEXT, "object": _TEXT, "created": _WHOLE, "owned_by": _TEXT})
    schemas = {
        "Tensor": {
            "description": 'An element, or nested lists of them. Floats may be "NaN", "Infinity" '
            'and "-Infinity", integers may be strings of digits, and bytes are {"b64": BASE64}.',
            **_either(
                {"type": ["number", "string", "boolean", "null"]},
                _object({"b64": _TEXT}),
                _list(tensor),
            ),
        },
        "Error": _object({"error": _TEXT, "reason": _TEXT}),
        "OpenAiError": _object(
            {
                "error": _object(
                    {"message": _TEXT, "type": _TEXT, "param": {"type": "null"}, "code": _TEXT}
                )
            }
        ),
        "RerankError": _object({"message": _TEXT, "reason": _TEXT}),
        "Empty": _object({}),
        "Document": {"type": "object"},
        "Live": _object({"live": _FLAG}),
        "Ready": _object({"ready": _FLAG}),
        "ModelReady": _object({"name": _TEXT, "ready": _FLAG}),
        "InferRequest": _object(
            {"inputs": _list(given)},
            outputs=_list(_object({"name": _TEXT}, parameters=parameters)),
            id=_TEXT,
            parameters=parameters,
            model_name=_TEXT,
            model_version=_TEXT,
        ),
        "InferResponse": _object(
            {"model_name": _TEXT, "model_version": _TEXT, "outputs": _list(output)}, id=_TEXT
        ),
        "IndexRequest": _object({}, ready=_FLAG),
        "Index": _list(_ref("ModelIndex")),
        "RepositoryRequest": _object({}, parameters=parameters),
        "Loaded": _object({"name": _TEXT, "load": _FLAG}),
        "Unloaded": _object({"name": _TEXT, "unload": _FLAG}),
        "RegisterRequest": _object({"key": _TEXT, "byte_size": _WHOLE}, offset=_WHOLE),
        "Regions": _list(_ref("RegionStatus")),
        "PredictRequest": {
            "oneOf": [
                _object({"instances": _list(named)}, signature_name=_TEXT),
                _object({"inputs": named}, signature_name=_TEXT),
            ]
        },
        "PredictResponse": {
            "oneOf": [_object({"predictions": _list(named)}), _object({"outputs": named})]
        },
        "ModelStatus": _either(_object({"model_version_status": _list(state)}), entry),
        "SignatureMetadata": _object(
            {
                "model_spec": _object({"name": _TEXT, "signature_name": _TEXT, "version": _TEXT}),
                "metadata": _object({"signature_def": _object({"signature_def": _map(signature)})}),
            }
        ),
        "ModelList": _object({"object": _TEXT, "data": _list(entry)}),
        "EmbeddingsRequest": _object(
            {"model": model, "input": _either(_TEXT, _list(_TEXT))},
            encoding_format={"enum": ["float", "base64"]},
            dimensions=_WHOLE,
            user=_TEXT,
        ),
        "Embeddings": _object(
            {
                "object": _TEXT,
                "data": _list(embedding),
                "model": _TEXT,
                "usage": _object({"prompt_tokens": _WHOLE, "total_tokens": _WHOLE}),
            }
        ),
        "RerankRequest": _object(
            {"model": model, "query": _TEXT, "documents": _list(_either(_TEXT, text))},
            top_n=_WHOLE,
            return_documents=_FLAG,
            rank_fields={"const": ["text"]},
            max_chunks_per_doc={"const": 1},
            max_tokens_per_doc=_WHOLE,
        ),
        "Ranking": _object(
            {
                "id": _TEXT,
                "model": _TEXT,
                "results": _list(
                    _object({"index": _WHOLE, "relevance_score": _NUMBER}, document=text)
                ),
                "usage": _object({"total_tokens": _WHOLE}),
            }
        ),
    }
    for message in _MESSAGES:
        _add_message(message.DESCRIPTOR, schemas)
    return schemas


def _add_message(message: Descriptor, schemas: Object) -> None:
    """As ``management`` writes it."""

    def single(field: FieldDescriptor) -> Object:
        if field.enum_type:
            return {"enum": list(field.enum_type.values_by_name)}
        if field.message_type:
            _add_message(field.message_type, schemas)
            return _ref(field.message_type.name)
        return {field.TYPE_STRING: _TEXT, field.TYPE_BOOL: _FLAG}.get(field.type, _WHOLE)

    always, sometimes = {}, {}
    for field in message.fields:
        if field.message_type and field.message_type.GetOptions().map_entry:
            always[field.name] = _map(single(field.message_type.fields_by_name["value"]))
        elif field.has_presence:
            sometimes[field.name] = single(field)
        else:
            always[field.name] = (
                _list(single(field)) if field.default_value == [] else single(field)
            )
    schemas[message.name] = _object(always, **sometimes)
