"""Writes a model's eval mode as an ONNX file, and checks that against the model."""

import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

import onnx
import torch

from outboard.errors import InvalidArgumentError, LimitExceededError, UnsupportedError
from outboard.v1.verification_pb2 import Verification
from outboard.wire.tensors import Array
from outboard_workers.core.runtime.operations import failing_as
from outboard_workers.core.runtime.verification import Layers, Values, Verifier
from outboard_workers.interchange import reading
from outboard_workers.interchange.graph import MAX_FILE_BYTES
from outboard_workers.interchange.reference import Reference, open_session
from outboard_workers.pytorch.base import private_api
from outboard_workers.pytorch.base.arrays import to_numpy, to_torch
from outboard_workers.pytorch.model.modules import (
    Graph,
    Scripted,
    Traceable,
    module_of,
    named_state,
)
from outboard_workers.pytorch.onnx.importer import Imported

OPSET = 18
_REFUSAL = "PyTorch cannot export this model to ONNX"


def export(graph: Graph, device: torch.device, verifier: Verifier, path: Path) -> Verification:
    if sum(tensor.nbytes for tensor in named_state(graph.module).values()) > MAX_FILE_BYTES:
        raise LimitExceededError("the weights pass the 2 GiB that an ONNX file can hold")
    layers: Layers = lambda _: ()  # noqa: E731 - TorchScript does not show its inner values.
    if isinstance(graph, Imported):
        path.write_bytes(graph.serialize())
        layers = graph.layers
    elif isinstance(graph, Traceable):
        layers = _export_program(graph, device, path)
    else:
        assert isinstance(graph, Scripted)
        _export_script(graph, device, verifier.samples, path)

    session = cache(lambda: open_session(path.read_bytes()))

    def run_file(sample: Values) -> Values:
        feeds = {each.name: sample[each.name] for each in session().get_inputs()}
        names = [each.name for each in session().get_outputs()]
        return dict(zip(names, session().run(None, feeds), strict=True))

    return verifier.check(partial(graph.infer, device=device), run_file, layers)


def _export_program(graph: Traceable, device: torch.device, path: Path) -> Layers:
    with _quietly(), failing_as(UnsupportedError, _REFUSAL):
        program = graph.program()
        try:
            result = torch.onnx.export(
                program,
                input_names=[spec.name for spec in graph.inputs],
                output_names=[spec.name for spec in graph.outputs],
                opset_version=OPSET,
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:  # It stops at the first op that it lacks.
            _refuse(private_api.without_onnx_form(program))
            raise UnsupportedError(f"{_REFUSAL}: {_first_cause(error)}") from error
        assert result
        model = result.model_proto
    for node in model.graph.node:
        del node.metadata_props[:]  # Stack traces, with the paths of whoever exported the module.
    path.write_bytes(model.SerializeToString())

    def layers(sample: Values) -> Iterator[tuple[str, Array, Array]]:
        """ONNX's values are named after the nodes of the program as the exporter lowered it."""
        assert result.exported_program
        lowered = torch.fx.Interpreter(
            result.exported_program.module(), garbage_collect_values=False
        )
        inputs = [to_torch(sample[spec.name]).to(device) for spec in graph.inputs]
        with torch.no_grad():
            lowered.run(*inputs, enable_io_processing=False)
        ours = {node.name: (module_of(node), value) for node, value in lowered.env.items()}
        for node, theirs in Reference(reading.read(path)).trace(sample):
            module, value = ours.get(node.outputs[0], ("", None))
            if isinstance(value, torch.Tensor):
                yield module or node.outputs[0], to_numpy(value), theirs

    return layers


def _export_script(
    graph: Scripted, device: torch.device, samples: Sequence[Values], path: Path
) -> None:
    if not samples:
        raise InvalidArgumentError(
            "TorchScript declares no shapes, so give a sample to export with"
        )
    inputs = {spec.name: to_torch(samples[0][spec.name]).to(device) for spec in graph.inputs}
    outputs = graph.infer(samples[0], device)
    batch = next((len(each) for each in inputs.values() if each.ndim), None)
    named: dict[str, Any] = {**inputs, **outputs}
    with _quietly(), failing_as(UnsupportedError, _REFUSAL):
        torch.onnx.export(
            graph.module,
            tuple(inputs.values()),
            path,
            input_names=list(inputs),
            output_names=list(outputs),
            dynamic_axes={n: {0: "batch"} for n, v in named.items() if v.shape[:1] == (batch,)},
            opset_version=OPSET,
            dynamo=False,
            # An op that it lacks is then written as it is, so that all can be named.
            operator_export_type=torch.onnx.OperatorExportTypes.ONNX_FALLTHROUGH,
        )
    nodes = onnx.ModelProto.FromString(path.read_bytes()).graph.node
    _refuse([f"{node.domain.rpartition('.')[2]}::{node.op_type}" for node in _foreign(nodes)])


def _foreign(nodes: Sequence[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        if node.domain:
            yield node
        for attribute in node.attribute:
            yield from _foreign(attribute.g.node)


def _refuse(ops: Sequence[str]) -> None:
    if names := list(dict.fromkeys(ops)):
        raise UnsupportedError(
            f"there is no translation to ONNX for {', '.join(names)}", {"ops": ",".join(names)}
        )


def _first_cause(error: BaseException) -> BaseException:
    return _first_cause(error.__cause__) if error.__cause__ else error


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporters warn of their own deprecations, and of packages that they could do without."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)
