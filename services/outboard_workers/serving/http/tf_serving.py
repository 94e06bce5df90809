"""TensorFlow Serving's REST API: a model's status, its metadata, and predictions."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import orjson

from outboard.errors import InvalidArgumentError, ModelNotFoundError, UnsupportedError
from outboard.inference.v1.inference_pb2 import ModelIndex
from outboard.v1.tensor_pb2 import TensorSpec
from outboard.wire import tensors
from outboard.wire.tensors import Bytes
from outboard_workers.core.common.inputs import listing
from outboard_workers.serving.front.messages import Header, Input, Request
from outboard_workers.serving.http import json_tensors, json_text
from outboard_workers.serving.http.exchange import HttpRequest, Reply, Services, json_reply
from outboard_workers.serving.http.json_tensors import ModelInputs, Result, is_base64
from outboard_workers.serving.http.json_text import Object

_DEFAULT_SIGNATURE = "serving_default"
#: Rows may leave out this many values, or as many as they give, so a short body stays small.
_FREE_GAPS = 10_000
#: Where TensorFlow's name for a type is not ours.
_TYPES = {"unknown": "invalid", "float16": "half", "float32": "float", "float64": "double"}
_STATES = {"READY": "AVAILABLE", "LOADING": "LOADING", "UNAVAILABLE": "END"}


class _Parsed(NamedTuple):
    inputs: tuple[Input, ...]
    elements: list[bytes]
    in_rows: bool
    #: The request gave a plain list for an input that is one column.
    added_axis: bool


def status(request: HttpRequest, services: Services) -> Reply:
    repository = services.inference.repository
    repository.stored.catch_up()
    index = [*repository.model(request.name, request.identity).index()][::-1]
    if not (chosen := [each for each in index if request.version in ("", each.version)]):
        raise ModelNotFoundError(f"{request.name!r} has no version {request.version!r}")
    return json_reply({"model_version_status": list(map(_version_status, chosen))})


def metadata(request: HttpRequest, services: Services) -> Reply:
    deployment = services.inference.find(request.name, request.version, request)
    spec, signature = deployment.spec, deployment.signature
    described = {
        "inputs": {each.name: _tensor_info(each) for each in signature.inputs},
        "outputs": {each.name: _tensor_info(each) for each in signature.outputs},
        "method_name": "tensorflow/serving/predict",
    }
    signatures = {spec.settings.signature or _DEFAULT_SIGNATURE: described}
    return json_reply(
        {
            "model_spec": {"name": spec.name, "signature_name": "", "version": str(spec.version)},
            "metadata": {"signature_def": {"signature_def": signatures}},
        }
    )


def predict(request: HttpRequest, services: Services) -> Reply:
    inference, run = services.inference, services.offload.run
    size = json_text.check_size(request.body)
    deployment = inference.find(request.name, request.version, request)
    signature = deployment.spec.settings.signature or _DEFAULT_SIGNATURE
    parsed = run(size, request, _parse, request.body, ModelInputs.of(deployment), signature)
    asked = Request(Header(request.name, request.version, parsed.inputs, (), ()), parsed.elements)
    results = inference.infer(asked, request, json_tensors.copy_out).results
    if parsed.added_axis:
        results = [x._replace(shape=x.shape[:1]) if x.shape[1:] == (1,) else x for x in results]
    return Reply([run(json_tensors.json_size(results), request, _write, results, parsed.in_rows)])


def _version_status(entry: ModelIndex) -> object:
    failed = entry.state == "UNAVAILABLE" and entry.reason != "unloaded"
    return {
        "version": entry.version or "0",
        "state": _STATES[entry.state],
        "status": {
            "error_code": "UNKNOWN" if failed else "OK",
            "error_message": entry.reason * failed,
        },
    }


def _tensor_info(spec: TensorSpec) -> object:
    name = tensors.dtype_name(spec.dtype)
    sizes = [] if spec.unknown_rank else [{"size": str(size), "name": ""} for size in spec.shape]
    return {
        "dtype": f"DT_{_TYPES.get(name, name).upper()}",
        "tensor_shape": {"dim": sizes, "unknown_rank": spec.unknown_rank},
        "name": spec.name,
    }


def _parse(text: Bytes, model: ModelInputs, signature: str) -> _Parsed:
    document = json_text.parse(text, ("instances", "inputs", "signature_name"))
    if (wanted := json_text.optional(document, "signature_name", str) or signature) != signature:
        raise UnsupportedError(
            f"the model serves the signature {signature!r}, not {wanted!r}; publish it under "
            "another name with the setting 'signature'"
        )
    if (in_rows := "instances" in document) == ("inputs" in document):
        raise InvalidArgumentError("the body needs either 'instances' (rows) or 'inputs' (columns)")
    if in_rows:
        columns = _columns(json_text.required(document, "instances", list), model)
    else:
        given = document["inputs"]
        columns = given if _is_named(given) else {_only_input(model): given}
    json_tensors.check_count(len(columns))
    inputs, elements, added_axis = [], [], False
    for name, column in columns.items():
        json_text.check_name(name, "an input's name")
        what = f"input {name!r}"
        shape, values = json_tensors.flatten(column, what)
        # TensorFlow Serving checks no shapes, and its own examples count on that.
        if len(shape) == 1 and (spec := model.spec(name)) and spec.shape[1:] == [1]:
            shape, added_axis = (*shape, 1), True
        inputs.append(Input(name, dtype := model.type_for(name, values), shape, None))
        elements.append(json_tensors.pack(values, dtype, what, model.is_table))
    return _Parsed(tuple(inputs), elements, in_rows, added_axis)


def _is_named(value: object) -> bool:
    return isinstance(value, dict) and not is_base64(value)


def _only_input(model: ModelInputs) -> str:
    specs = [spec for spec in model.specs if not spec.optional] or model.specs
    if len(specs) != 1:
        raise InvalidArgumentError(
            f"the model's inputs are {listing(spec.name for spec in specs)}, so give them in an "
            "object, by name"
        )
    return specs[0].name.replace("*", "0")


def _columns(rows: list[Any], model: ModelInputs) -> Object:
    if not rows:
        raise InvalidArgumentError("'instances' is empty")
    if not _is_named(rows[0]):
        return {_only_input(model): rows}
    # A table's row may leave out a value, but a column that no row has is taken for a mistake.
    names = dict.fromkeys(rows[0])
    for number, row in enumerate(rows):
        if not _is_named(row) or not (model.is_table or row.keys() == names.keys()):
            raise InvalidArgumentError(
                f"instance {number} is not an object with the keys of the first, {listing(names)}"
            )
        names |= dict.fromkeys(row)
    given = sum(map(len, rows))
    if len(rows) * len(names) - given > max(given, _FREE_GAPS):
        raise InvalidArgumentError("the instances leave out too many values; send them as null")
    return {name: [row.get(name) for row in rows] for name in names}


def _write(results: Sequence[Result], in_rows: bool) -> bytes:
    """NaN stands bare, as TensorFlow Serving writes it."""
    arrays = {
        each.name: json_tensors.to_json(each, orjson.Fragment, each.name.endswith("_bytes"))
        for each in results
    }
    if in_rows and (len({x.shape[:1] for x in results}) > 1 or not all(x.shape for x in results)):
        shapes = ", ".join(f"{each.name!r} is {list(each.shape)}" for each in results)
        raise InvalidArgumentError(
            f"the outputs do not divide into rows ({shapes}); send 'inputs', not 'instances'"
        )
    content: object = arrays
    if len(arrays) == 1:
        (content,) = arrays.values()
    elif in_rows:
        content = [
            dict(zip(arrays, row, strict=True)) for row in zip(*arrays.values(), strict=True)
        ]
    return json_tensors.dumps({"predictions" if in_rows else "outputs": content})
