"""Inference in the Open Inference Protocol: JSON, which Triton's binary tensors may follow."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from outboard.errors import InvalidArgumentError
from outboard.v1.tensor_pb2 import DATA_TYPE_STRING
from outboard.wire import tensors
from outboard.wire.datatypes import datatype_name
from outboard.wire.tensors import Bytes
from outboard_workers.serving.front.messages import Header, Input, Request, Step
from outboard_workers.serving.front.parameters import read_header, read_input, read_step
from outboard_workers.serving.http import json_tensors, json_text
from outboard_workers.serving.http.exchange import HttpRequest, Reply, Services
from outboard_workers.serving.http.json_tensors import Answer, ModelInputs, Result
from outboard_workers.serving.http.json_text import Object, as_object, optional, required

JSON_LENGTH_HEADER = "inference-header-content-length"
# KServe's client repeats the model's name.
_KEYS = ("inputs", "outputs", "id", "parameters", "model_name", "model_version")
_INPUT_KEYS = ("name", "datatype", "shape", "data", "parameters")


class _Parsed(NamedTuple):
    header: Header
    #: For each input: its bytes, the number that follow the JSON, or None in shared memory.
    elements: list[bytes | int | None]
    step: Step | None
    id: str | None
    #: Whether an output is wanted in binary: by its name, and for any other.
    binary: dict[str, bool]
    all_binary: bool


def infer(request: HttpRequest, services: Services) -> Reply:
    inference, run = services.inference, services.offload.run
    body, split = request.body, request.length(JSON_LENGTH_HEADER)
    if split is None:
        split = len(body)
    elif split > len(body):
        raise InvalidArgumentError(f"{JSON_LENGTH_HEADER} is {split}, and the body has {len(body)}")
    text = body[:split]
    size = json_text.check_size(text)
    model = ModelInputs.of(inference.find(request.name, request.version, request))
    parsed = run(size, request, _parse, text, request.name, request.version, model)
    asked = Request(parsed.header, _with_binary(parsed.elements, body[split:]), parsed.step)
    answer = inference.infer(asked, request, json_tensors.copy_out)
    return _reply(request, services, parsed, answer)


def _parse(text: Bytes, name: str, version: str, model: ModelInputs) -> _Parsed:
    document = json_text.parse(text, _KEYS)
    given, wanted = required(document, "inputs", list), optional(document, "outputs", list) or []
    json_tensors.check_count(max(len(given), len(wanted)))
    inputs = [_input(as_object(each, "an input", _INPUT_KEYS), model) for each in given]
    outputs = [
        (required(output, "name", str), _parameters(output))
        for output in (as_object(each, "an output", ("name", "parameters")) for each in wanted)
    ]
    parameters = _parameters(document)
    all_binary = bool(optional(parameters, "binary_data_output", bool))
    choices = ((output, optional(each, "binary_data", bool)) for output, each in outputs)
    return _Parsed(
        read_header(name, version, [each for each, _ in inputs], outputs),
        [elements for _, elements in inputs],
        read_step(parameters),
        optional(document, "id", str),
        {output: choice for output, choice in choices if choice is not None},
        all_binary,
    )


def _parameters(holder: Object) -> Object:
    parameters: Object = optional(holder, "parameters", dict) or {}
    for key, value in parameters.items():
        if isinstance(value, list | dict):
            raise InvalidArgumentError(f"parameter {key[:100]!r} must be a single value")
        if isinstance(value, str):
            json_text.check_name(value, f"parameter {key[:100]!r}")
    return parameters


def _input(given: Object, model: ModelInputs) -> tuple[Input, bytes | int | None]:
    name, parameters = required(given, "name", str), _parameters(given)
    what, binary_size = f"input {name!r}", optional(parameters, "binary_data_size", int)
    places = (given.get("data"), binary_size, parameters.get("shared_memory_region"))
    if sum(each is not None for each in places) != 1:
        raise InvalidArgumentError(
            f"{what} needs one of 'data' and the parameters 'binary_data_size' and "
            "'shared_memory_region'"
        )
    if given.get("data") is None:
        datatype, shape = required(given, "datatype", str), required(given, "shape", list)
        return read_input(name, datatype, _shape(shape, what), parameters), binary_size
    nesting, values = json_tensors.flatten(given["data"], what)
    stated = optional(given, "shape", list)
    sizes = nesting if stated is None else _shape(stated, what)
    if math.prod(sizes) != len(values) or (len(nesting) > 1 and values and nesting != sizes):
        raise InvalidArgumentError(f"{what} has shape {list(sizes)}, and its data {list(nesting)}")
    datatype = optional(given, "datatype", str) or datatype_name(model.type_for(name, values))
    described = read_input(name, datatype, sizes, parameters)
    if described.dtype == DATA_TYPE_STRING and parameters.get("content_type") == "base64":
        return described, json_tensors.pack_strings(
            json_tensors.from_base64(each, what) for each in values
        )
    return described, json_tensors.pack(values, described.dtype, what, model.is_table)


def _shape(sizes: list[Any], what: str) -> tuple[int, ...]:
    if not set(map(type, sizes)) <= {int}:
        raise InvalidArgumentError(f"the shape of {what} must be a list of whole numbers")
    tensors.element_count(sizes)
    return tuple(sizes)


def _with_binary(elements: Sequence[bytes | int | None], binary: Bytes) -> list[Bytes | None]:
    sizes = [each for each in elements if isinstance(each, int)]
    if sum(sizes) != len(binary) or min(sizes, default=0) < 0:
        raise InvalidArgumentError(
            f"the inputs' binary_data_size are {sizes}, and {len(binary)} bytes follow the JSON, "
            f"whose length the header {JSON_LENGTH_HEADER} gives"
        )
    filled: list[Bytes | None] = []
    for each in elements:
        if isinstance(each, int):
            filled.append(binary[:each])
            binary = binary[each:]
        else:
            filled.append(each)
    return filled


def _reply(request: HttpRequest, services: Services, parsed: _Parsed, answer: Answer) -> Reply:
    shared, outputs, binary, in_json = dict(parsed.header.outputs), [], [], {}
    for at, result in enumerate(answer.results):
        name, datatype = result.name, datatype_name(result.dtype)
        outputs.append(output := dict[str, Any](name=name, datatype=datatype, shape=result.shape))
        if place := shared.get(name):
            output["parameters"] = {
                "shared_memory_region": place.region,
                "shared_memory_offset": place.offset,
                "shared_memory_byte_size": place.size,
            }
        elif parsed.binary.get(name, parsed.all_binary):
            output["parameters"] = {"binary_data_size": len(result.data)}
            binary.append(result.data.data)
        else:
            in_json[at] = result
    document = {
        "model_name": request.name,
        "model_version": str(answer.version),
        "outputs": outputs,
    }
    if parsed.id is not None:
        document["id"] = parsed.id
    size = json_tensors.json_size(list(in_json.values()))
    text = services.offload.run(size, request, _write, document, in_json)
    if not binary:
        return Reply([text])
    headers = [(JSON_LENGTH_HEADER, str(len(text)))]
    return Reply([text, *binary], headers=headers, content_type="application/octet-stream")


def _write(document: Object, results: dict[int, Result]) -> bytes:
    """NaN is a string, since the clients of this protocol parse strict JSON."""
    for at, result in results.items():
        document["outputs"][at]["data"] = json_tensors.to_json(result, str).ravel()
    return json_tensors.dumps(document)
