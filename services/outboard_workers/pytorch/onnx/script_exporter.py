"""Writes TorchScript as ONNX, through PyTorch's older exporter, which takes only flat tensors."""

import io
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import onnx
import torch

from outboard.errors import UnsupportedError
from outboard.wire.structures import batch_axes
from outboard_workers.interchange import trainable
from outboard_workers.pytorch.base import private_api
from outboard_workers.pytorch.model.modules import named_state
from outboard_workers.pytorch.model.script_signature import fields, leaf_spec, python_type, required
from outboard_workers.pytorch.model.torchscript import Scripted

_PREFIX = "model."


class _Source(str):
    """An expression, so that the repr of a structure of these is TorchScript."""

    __repr__ = str.__str__


def export(
    graph: Scripted,
    inputs: Mapping[str, torch.Tensor],
    names: Sequence[str],
    opset: int,
    dynamic_axes: Mapping[str, Sequence[int]] | None,
) -> onnx.ModelProto:
    """``names`` are for the outputs. An op with no translation is left as it is."""
    flat = _flat_module(graph, inputs)
    with torch.no_grad():
        outputs = flat(*(each.clone() for each in inputs.values()))
    named = {**inputs, **dict(zip(names, outputs, strict=True))}
    axes = dict(zip(named, batch_axes([each.shape for each in named.values()]), strict=True))
    labels = {name: {axis: "batch"} for name, axis in axes.items() if axis is not None}
    if dynamic_axes is not None:  # Any axis of an output may then follow from them.
        each = {name: dynamic_axes.get(name, range(x.ndim)) for name, x in named.items()}
        labels = {name: {axis: f"{name}_{axis}" for axis in each[name]} for name in each}
    torch.onnx.export(
        flat,
        tuple(inputs.values()),
        file := io.BytesIO(),  # type: ignore[arg-type]
        input_names=list(inputs),
        output_names=list(names),
        dynamic_axes=labels,
        opset_version=opset,
        dynamo=False,
        do_constant_folding=False,  # It would rename parameters, and make two of a tied one.
        operator_export_type=torch.onnx.OperatorExportTypes.ONNX_FALLTHROUGH,
    )
    model = onnx.ModelProto.FromString(file.getvalue())
    _restore_inputs(model.graph, inputs)
    state = _restore_state(model.graph, graph.module, set(named))
    constants = dict.fromkeys((tensor.name for tensor in model.graph.initializer), False)
    trainable.write(model, constants | {name: t.requires_grad for name, t in state.items()})
    return model


def all_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from all_nodes(attribute.g)


def _flat_module(graph: Scripted, inputs: Mapping[str, torch.Tensor]) -> Any:
    """Compiled, not traced, which would fix the numbers among the inputs and the results."""

    def read(kind: Any, source: str, name: str) -> str:
        if kind.kind() == "ListType":
            raise UnsupportedError(f"ONNX cannot take {name!r}, which is a list of numbers")
        is_tensor = kind.kind() == "TensorType"
        return _Source(source if is_tensor else f"{python_type(kind).__name__}({source})")

    sources = {name: _Source(f"x{at}") for at, name in enumerate(inputs)}
    arguments = graph.signature.arguments(sources, read)
    graph.set_mode(False)
    with torch.no_grad():
        copies = graph.signature.arguments({name: x.clone() for name, x in inputs.items()})
        result = getattr(graph.module, graph.method)(**copies)
    call = ", ".join(f"{name}={value!r}" for name, value in arguments.items())
    source = (
        f"def forward(self, {', '.join(sources.values())}):\n"
        f"    result = self.{_PREFIX}{graph.method}({call})\n"
        f"    return ({', '.join(_results(graph.signature.result_type, result, 'result'))},)\n"
    )
    scope = {"torch": torch, "bool": bool, "int": int, "float": float, **_classes(arguments)}
    return private_api.script_wrapper(graph.module, source, scope)


def _results(kind: Any, value: Any, source: str) -> Iterator[str]:
    """An expression for each output."""
    if value is None:
        return
    if kind.kind() == "OptionalType":
        source = f"torch.jit._unwrap_optional({source})"
    if spec := leaf_spec(kind := required(kind)):
        exact = ", dtype=torch.float64" * ("float" in kind.str())
        yield f"torch.tensor({source}{exact})" if spec.dtype else source
    elif kind.kind() == "TupleType":
        for at, (_, part) in enumerate(fields(kind)):
            yield from _results(part, value[at], f"{source}[{at}]")
    else:
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from _results(kind.containedTypes()[-1], value[key], f"{source}[{key!r}]")


def _classes(value: Any) -> dict[str, type]:
    """The named tuples in a structure."""
    found = {type(value).__name__: type(value)} if hasattr(value, "_fields") else {}
    if isinstance(value, Mapping | tuple | list):
        for part in value.values() if isinstance(value, Mapping) else value:
            found |= _classes(part)
    return found


def _restore_inputs(graph: onnx.GraphProto, inputs: Mapping[str, torch.Tensor]) -> None:
    """The exporter drops those that are not used, which would shift the others."""
    kept = {value.name for value in graph.input}
    for at, (name, tensor) in enumerate(inputs.items()):
        if name not in kept:
            kind = onnx.helper.np_dtype_to_tensor_dtype(tensor.numpy(force=True).dtype)
            graph.input.insert(
                at, onnx.helper.make_tensor_value_info(name, kind, [None] * tensor.ndim)
            )


def _restore_state(
    graph: onnx.GraphProto, module: torch.nn.Module, taken: set[str]
) -> dict[str, torch.Tensor]:
    """Gives each weight its own name, or the first if it is tied. Returns them by that name."""
    state, first_names, names = {}, dict[int, str](), {}
    for name, tensor in named_state(module).items():
        first = first_names.setdefault(id(tensor), _PREFIX * (name in taken) + name)
        names[_PREFIX + name], state[first] = first, tensor
    for node in all_nodes(graph):
        for values in (node.input, node.output):
            values[:] = [names.get(name, name) for name in values]
    for stored in graph.initializer:
        stored.name = names.get(stored.name, stored.name)
    # A tied weight was an alias of its first name, or of an equal array.
    made = {stored.name for stored in graph.initializer}
    for node in list(graph.node):
        if node.op_type == "Identity" and node.output[0] in made:
            graph.node.remove(node)
        made.update(node.output)
    return state
