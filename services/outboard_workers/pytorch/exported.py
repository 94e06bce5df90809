"""Gives a torch.export program a flat signature: named tensors in, named tensors out."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind, TensorArgument

from outboard.errors import InvalidModelError
from outboard.v1.tensor_pb2 import TensorSpec
from outboard_workers.pytorch.arrays import spec_of


class Exported:
    def __init__(self, program: torch.export.ExportedProgram) -> None:
        self.module: torch.nn.Module = program.module()
        _retie(self.module)
        examples = {node.name: node.meta.get("val") for node in program.graph.nodes}
        signature = program.graph_signature
        self._layout = program.call_spec.in_spec
        self._arguments = [s.arg for s in signature.input_specs if s.kind == InputKind.USER_INPUT]
        self.inputs = [
            _describe(argument.name, examples[argument.name])
            for argument in self._arguments
            if not isinstance(argument, ConstantArgument)
        ]
        results = [
            each.arg.value if isinstance(each.arg, ConstantArgument) else examples[each.arg.name]
            for each in signature.output_specs
            if each.kind == OutputKind.USER_OUTPUT
        ]
        named = name_outputs(program.call_spec.out_spec.unflatten(results))
        self.outputs = [_describe(name, example) for name, example in named.items()]

    def __call__(self, inputs: Sequence[torch.Tensor]) -> dict[str, torch.Tensor]:
        given = iter(inputs)
        flat: list[Any] = []
        for argument in self._arguments:
            if isinstance(argument, ConstantArgument):
                flat.append(argument.value)  # Export fixed it, so the caller does not send it.
            else:
                tensor = next(given)
                flat.append(tensor if isinstance(argument, TensorArgument) else tensor.item())
        args, kwargs = self._layout.unflatten(flat)
        outputs = name_outputs(self.module(*args, **kwargs))
        return {name: torch.as_tensor(value) for name, value in outputs.items()}


def load_program(path: Path) -> torch.export.ExportedProgram:
    # torch.export.load logs the cause of a failure, and raises only "check the warnings".
    causes: list[BaseException] = []

    def note_cause(record: logging.LogRecord) -> bool:
        if record.exc_info and record.exc_info[1]:
            causes.append(record.exc_info[1])
        return False

    logger = logging.getLogger("torch.export")
    logger.addFilter(note_cause)
    try:
        with path.open("rb") as file:
            return torch.export.load(file)
    except Exception as error:
        raise InvalidModelError(
            f"PyTorch cannot load this file as one written by torch.export.save: "
            f"{(*causes, error)[0]}"
        ) from error
    finally:
        logger.removeFilter(note_cause)


def name_outputs(result: Any) -> dict[str, Any]:
    """The leaves of a module's result, in order, less those that are None."""
    named = {}
    for path, leaf in _leaves(result, ()):
        keyed = path and isinstance(path[0], str)
        named["_".join(map(str, path if keyed else ("output", *path)))] = leaf
    return named


def _leaves(value: Any, path: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], Any]]:
    if isinstance(value, Mapping | tuple | list):
        keys = getattr(value, "_fields", range(len(value)))
        items = value.items() if isinstance(value, Mapping) else zip(keys, value, strict=True)
        for key, item in items:
            yield from _leaves(item, (*path, key))
    elif value is not None:
        yield path, value


def _describe(name: str, example: Any) -> TensorSpec:
    stand_ins = {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}
    return spec_of(name, torch.as_tensor(stand_ins.get(type(example), example)))


def _retie(module: torch.nn.Module) -> None:
    """Tied weights load as two parameters on one storage, of which one would get no gradient."""
    seen: dict[object, torch.nn.Parameter] = {}
    for name, parameter in list(module.named_parameters(remove_duplicate=False)):
        if parameter.numel():
            place = (parameter.data_ptr(), parameter.dtype, parameter.shape, parameter.stride())
            owner, _, attribute = name.rpartition(".")
            setattr(module.get_submodule(owner), attribute, seen.setdefault(place, parameter))
