"""Reads and amends the files that TensorFlow's converter writes."""

import copy
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import tensorflow as tf

from outboard.v1.tensor_pb2 import TensorSpec
from outboard_workers.core.runtime.agreement import Values
from outboard_workers.core.runtime.sample_inputs import candidate_shapes, concrete_shape
from outboard_workers.interchange.tflite import for_interpreter
from outboard_workers.tensorflow.base import private_api

_SCHEMA = private_api.tflite_schema
_OPS = _SCHEMA.BuiltinOperator


def interpreter(content: bytes, delegate: bool = True, keep: bool = False) -> Any:
    """``delegate`` applies XNNPACK, as a user's would. ``keep`` keeps each tensor's value."""
    resolvers = tf.lite.experimental.OpResolverType
    with warnings.catch_warnings(action="ignore"):  # It advertises LiteRT, which may be absent.
        return tf.lite.Interpreter(
            model_content=content,
            experimental_op_resolver_type=(
                resolvers.AUTO if delegate else resolvers.BUILTIN_WITHOUT_DEFAULT_DELEGATES
            ),
            experimental_preserve_all_tensors=keep,
        )


def feeds(sample: Values) -> Values:
    return {name: for_interpreter(array) for name, array in sample.items()}


def finished(
    content: bytes, inputs: Sequence[TensorSpec], outputs: Sequence[str], samples: Sequence[Values]
) -> bytes:
    """With the signature's names and order, and sizes at which it can run without a resize."""
    model = private_api.unpack_tflite(content)
    (signature,) = model.signatureDefs
    graph = model.subgraphs[signature.subgraphIndex]
    fed, fetched = (
        {port.name.decode(): port for port in side or ()}
        for side in (signature.inputs, signature.outputs)
    )
    if any(size < 0 for spec in inputs for size in spec.shape):
        numbers = {name: port.tensorIndex for name, port in fed.items()}
        _settle_sizes(graph, content, numbers, _likely_shapes(inputs, samples))
    signature.inputs = [fed[spec.name] for spec in inputs]
    signature.outputs = [fetched[name] for name in outputs]
    named: dict[int, bytes] = {}
    for port in (*signature.inputs, *signature.outputs):
        if named.get(port.tensorIndex, port.name) != port.name:
            port.tensorIndex = _add_copy(model, graph, port.tensorIndex)
        graph.tensors[port.tensorIndex].name = named.setdefault(port.tensorIndex, port.name)
    graph.inputs = [port.tensorIndex for port in signature.inputs]
    graph.outputs = [port.tensorIndex for port in signature.outputs]
    return private_api.pack_tflite(model)


def _likely_shapes(
    inputs: Sequence[TensorSpec], samples: Sequence[Values]
) -> Iterator[dict[str, Sequence[int]]]:
    for sample in samples[:1]:
        shapes = {spec.name: sample[spec.name].shape for spec in inputs}
        yield {s.name: (*concrete_shape(s)[:1], *shapes[s.name][1:]) for s in inputs}
        yield dict(shapes)
    for guess in candidate_shapes(inputs, batch=1):
        yield {spec.name: shape for spec, shape in zip(inputs, guess, strict=True)}


def _settle_sizes(
    graph: Any,
    content: bytes,
    numbers: Mapping[str, int],
    choices: Iterator[dict[str, Sequence[int]]],
) -> None:
    """The converter writes 1 for each dynamic size, and few nets can be allocated for one pixel."""
    for shapes in choices:
        with suppress(RuntimeError, ValueError):
            trial = interpreter(content, delegate=False)
            for name, shape in shapes.items():
                trial.resize_tensor_input(numbers[name], shape)
            trial.allocate_tensors()
            for details in trial.get_tensor_details():
                if details["index"] < len(graph.tensors):
                    tensor, shape = graph.tensors[details["index"]], details["shape"]
                    free = tensor.shapeSignature is not None and -1 in tensor.shapeSignature
                    if free and len(shape) == len(tensor.shapeSignature) and np.all(shape):
                        tensor.shape = shape
            return


def _add_copy(model: Any, graph: Any, number: int) -> int:
    """A tensor has one name, so another output of the same value needs one of its own."""
    tensor = copy.copy(graph.tensors[number])
    tensor.buffer = 0
    if tensor.type != _SCHEMA.TensorType.STRING:
        return _add_op(model, graph, _OPS.CAST, [number], tensor)
    shape = _SCHEMA.TensorT()  # Strings have no cast.
    shape.type, shape.name = _SCHEMA.TensorType.INT32, b"shape"
    shape.shape = [0 if tensor.shape is None else len(tensor.shape)]
    sizes = _add_op(model, graph, _OPS.SHAPE, [number], shape)
    options = graph.operators[-1].builtinOptions = _SCHEMA.ShapeOptionsT()
    graph.operators[-1].builtinOptionsType = _SCHEMA.BuiltinOptions.ShapeOptions
    options.outType = shape.type
    return _add_op(model, graph, _OPS.RESHAPE, [number, sizes], tensor)


def _add_op(model: Any, graph: Any, op: int, inputs: list[int], result: Any) -> int:
    code, operator = _SCHEMA.OperatorCodeT(), _SCHEMA.OperatorT()
    code.builtinCode = code.deprecatedBuiltinCode = op
    operator.opcodeIndex = len(model.operatorCodes or ())
    operator.inputs, operator.outputs = inputs, [len(graph.tensors)]
    model.operatorCodes = [*(model.operatorCodes or ()), code]
    graph.operators = [*(graph.operators or ()), operator]
    graph.tensors.append(result)
    return len(graph.tensors) - 1
