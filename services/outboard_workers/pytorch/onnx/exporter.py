"""Writes a model's eval mode as an ONNX file, and checks that against the model."""

import copy
import logging
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from torch.export.graph_signature import ConstantArgument

from outboard.errors import (
    ConversionDivergedError,
    ExecutionError,
    InvalidArgumentError,
    LimitExceededError,
    UnsupportedError,
)
from outboard.v1.verification_pb2 import Verification
from outboard.wire.tensors import Array
from outboard_workers.core.runtime.agreement import Values, compare
from outboard_workers.core.runtime.operations import failing_as
from outboard_workers.core.runtime.trials import Run
from outboard_workers.core.runtime.verification import Layers, Verifier, skipped
from outboard_workers.interchange import reading, trainable
from outboard_workers.interchange.graph import MAX_FILE_BYTES
from outboard_workers.interchange.reference import Reference
from outboard_workers.interchange.session import open_session
from outboard_workers.interchange.traits import traits_of
from outboard_workers.pytorch.base import private_api
from outboard_workers.pytorch.base.arrays import to_numpy, to_torch
from outboard_workers.pytorch.model.modules import (
    Exported,
    Graph,
    Traceable,
    module_of,
    named_state,
)
from outboard_workers.pytorch.model.state import ModuleState
from outboard_workers.pytorch.model.torchscript import Scripted
from outboard_workers.pytorch.onnx import script_exporter
from outboard_workers.pytorch.onnx.importer import Imported

OPSET = 18
_REFUSAL = "PyTorch cannot export this model to ONNX"


def export(graph: Graph, device: torch.device, verifier: Verifier, path: Path) -> Verification:
    names, layers = write(graph, device, verifier.samples, path)
    if verifier.skip:
        return skipped()
    written = reading.read(path, upgrade=False)
    # TorchScript declares no shapes, so only the file says which axes are dynamic.
    traits, inputs = (
        traits_of(written),
        None if isinstance(graph, Traceable) else written.input_specs,
    )
    del written
    session = cache(lambda: open_session(path.read_bytes()))

    def run_file(sample: Values) -> Values:
        feeds = {each.name: sample[each.name] for each in session().get_inputs()}
        return dict(zip(names, session().run(None, feeds), strict=True))

    run_model: Run = partial(graph.infer, device=device)
    if ModuleState(graph.module, graph.method):
        run_model = partial(_run_twice, run_model, verifier.tolerance(traits))
    return verifier.check(run_model, run_file, layers, traits, inputs)


def _run_twice(model: Run, tolerance: float, sample: Values) -> Values:
    """A file keeps no state, which one run would not show. What a model only caches is harmless."""
    first = {name: np.array(value) for name, value in model(sample).items()}
    for name, again in model(sample).items():
        if compare(name, [first[name]], [again]).difference > tolerance:
            raise ConversionDivergedError(
                f"the model keeps state between calls, which changes its output {name!r}, and an "
                "ONNX file cannot; make the state an input and an output of the module"
            )
    return first


def write(
    graph: Graph,
    device: torch.device,
    samples: Sequence[Values],
    path: Path,
    dynamic_axes: Mapping[str, Sequence[int]] | None = None,
    opset: int = OPSET,
) -> tuple[list[str], Layers]:
    """The names of the model's outputs, and how to compare its layers with the file's.

    Only TorchScript needs a sample and ``dynamic_axes``, without which the batch is dynamic.
    """
    if sum(tensor.nbytes for tensor in named_state(graph.module).values()) > MAX_FILE_BYTES:
        raise LimitExceededError("the weights pass the 2 GiB that an ONNX file can hold")
    names = [spec.name for spec in graph.outputs]
    layers: Layers = lambda _: ()  # noqa: E731 - TorchScript does not show its inner values.
    if isinstance(graph, Imported):
        path.write_bytes(graph.serialize())
        layers = graph.layers
    elif isinstance(graph, Traceable):
        layers = _export_program(graph, device, path, opset)
    else:
        assert isinstance(graph, Scripted)
        names = _export_script(graph, device, samples, path, dynamic_axes)
    return names, layers


def _export_program(graph: Traceable, device: torch.device, path: Path, opset: int) -> Layers:
    inputs = [spec.name for spec in graph.inputs]
    outputs = _output_names([spec.name for spec in graph.outputs], inputs)
    constants = graph.constants if isinstance(graph, Exported) else {}
    _refuse_text(constants)
    with _quietly(), failing_as(UnsupportedError, _REFUSAL):
        program = _without_constant_outputs(graph.program()) if constants else graph.program()
        try:
            result = torch.onnx.export(
                program,
                input_names=inputs,
                output_names=[new for name, new in outputs.items() if name not in constants],
                opset_version=opset,
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:  # It stops at the first op that it lacks.
            _refuse(private_api.without_onnx_form(program))
            raise UnsupportedError(f"{_REFUSAL}: {_first_cause(error)}") from error
        assert result
        model = result.model_proto
    for at, (name, new) in enumerate(outputs.items()):
        if name in constants:
            value = onnx.numpy_helper.from_array(to_numpy(constants[name]))
            model.graph.node.append(onnx.helper.make_node("Constant", [], [new], value=value))
            model.graph.output.insert(
                at, onnx.helper.make_tensor_value_info(new, value.data_type, ())
            )
    for node in script_exporter.all_nodes(model.graph):
        # They have the paths of whoever exported the module.
        for entry in [entry for entry in node.metadata_props if entry.key.endswith("stack_trace")]:
            node.metadata_props.remove(entry)
    frozen = [
        name for name, tensor in named_state(graph.module).items() if not tensor.requires_grad
    ]
    trainable.write(model, trainable.from_torch_export(model, frozen))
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


def _without_constant_outputs(
    program: torch.export.ExportedProgram,
) -> torch.export.ExportedProgram:
    """With None in place of each number, on which the exporter would fail."""
    program = copy.deepcopy(program, {id(tensor): tensor for tensor in program.state_dict.values()})
    output: Any = program.graph.output_node()
    output.args = (tuple(v if isinstance(v, torch.fx.Node) else None for v in output.args[0]),)
    for spec in program.graph_signature.output_specs:
        if isinstance(spec.arg, ConstantArgument):
            spec.arg.value = None
    program.graph_module.recompile()
    return program


def _export_script(
    graph: Scripted,
    device: torch.device,
    samples: Sequence[Values],
    path: Path,
    dynamic_axes: Mapping[str, Sequence[int]] | None,
) -> list[str]:
    """The file takes the optional inputs that the sample has. Returns the model's outputs."""
    if not samples:
        raise InvalidArgumentError(
            "TorchScript declares no shapes, so give a sample to export it to ONNX with"
        )
    with failing_as(ExecutionError, "the model failed on the sample"):
        outputs = graph.infer(samples[0], device)
    _refuse_text({**samples[0], **outputs})
    inputs = {name: to_torch(array).to(device) for name, array in samples[0].items()}
    with _quietly(), failing_as(UnsupportedError, _REFUSAL):
        names = _output_names(outputs, inputs)
        model = script_exporter.export(graph, inputs, list(names.values()), OPSET, dynamic_axes)
    foreign = (node for node in script_exporter.all_nodes(model.graph) if node.domain)
    _refuse([f"{node.domain.rpartition('.')[2]}::{node.op_type}" for node in foreign])
    path.write_bytes(model.SerializeToString())
    return list(outputs)


def _output_names(outputs: Iterable[str], inputs: Collection[str]) -> dict[str, str]:
    """In ONNX, an output cannot have an input's name."""
    return {name: f"{name}_output" if name in inputs else name for name in outputs}


def _refuse_text(values: Mapping[str, object]) -> None:
    for name, value in values.items():
        if isinstance(value, np.ndarray) and value.dtype.hasobject:
            raise UnsupportedError(f"{_REFUSAL}, because {name!r} is text")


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
