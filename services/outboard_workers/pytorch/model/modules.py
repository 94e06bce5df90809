"""Gives each kind of module the same flat signature: named values in, and named values out.

A value is a tensor, or a NumPy array of bytes for text.
"""

import copy
import io
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind, TensorArgument

from outboard.pytorch import bundle
from outboard.v1.tensor_pb2 import TensorSpec
from outboard.wire.structures import flatten
from outboard.wire.tensors import Array
from outboard_workers.pytorch.base import private_api
from outboard_workers.pytorch.base.arrays import (
    from_python,
    spec_of,
    to_numpy,
    to_value,
    torch_dtype,
)
from outboard_workers.pytorch.dispatch.location import LOCATION
from outboard_workers.pytorch.model.recorded_mode import EVAL_ARGUMENTS, combined, mode_of

_SYMBOL_STAND_INS = {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}


class Graph(ABC):
    #: The suffix of the file that it is saved as, without the dot.
    format: str
    module: torch.nn.Module
    method = "forward"
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]
    #: True if train mode is built in, False if eval mode is, None if it does both.
    training: bool | None = None
    #: The outputs that are known to be a Softmax's.
    probabilities: Sequence[str] = ()
    #: "Softmax" or "Sigmoid" if that makes its only output, and the backward graph may hide it.
    last_op = ""

    @abstractmethod
    def run(
        self, inputs: Mapping[str, Any], training: bool, located: bool = False
    ) -> dict[str, Any]:
        """With ``located``, it keeps LOCATION up to date, which is slower.

        Without ``training``, a graph that has train mode built in runs its layers as in eval mode.
        """

    @abstractmethod
    def serialize(self) -> bytes | memoryview:
        """A file that loads as this graph, with its present weights.

        In memory, because PyTorch's writers abort on a full disk.
        """

    def guard(self) -> Callable[[Mapping[str, Any]], object]:
        """A function, free of the weights, that refuses inputs that the graph was not made for."""
        return lambda _: None

    def statistics(self) -> list[str]:
        """The names of BatchNorm's means and variances."""
        buffers = self.module.named_buffers()
        return [name for name, _ in buffers if name.endswith(("running_mean", "running_var"))]

    def infer(self, inputs: Mapping[str, Array], device: torch.device) -> dict[str, Array]:
        """In eval mode, on copies, because a model may write to its input."""
        values = {name: to_value(array, device, copy=True) for name, array in inputs.items()}
        with torch.no_grad():
            return {name: to_numpy(v) for name, v in self.run(values, training=False).items()}


class Traceable(Graph):
    format = "pt2"

    @abstractmethod
    def program(self, training: bool = False) -> torch.export.ExportedProgram:
        """This graph, with its present weights."""

    def serialize(self) -> memoryview:
        return serialize_program(self.program())


def serialize_program(program: torch.export.ExportedProgram) -> memoryview:
    torch.export.save(program, saved := io.BytesIO())
    return saved.getbuffer()


class Exported(Traceable):
    def __init__(self, program: torch.export.ExportedProgram, under_autocast: bool) -> None:
        self._program = program
        signature, specs = program.graph_signature, program.call_spec
        if not program.example_inputs:  # PyTorch checks inputs only if it has their structure.
            program.example_inputs = specs.in_spec.unflatten([0] * specs.in_spec.num_leaves)
        self.module = self._module = program.module()
        private_api.unwrap_guards(self._module)
        examples = {node.name: node.meta.get("val") for node in program.graph.nodes}

        arguments = [s.arg for s in signature.input_specs if s.kind == InputKind.USER_INPUT]
        names = _input_names(program) or [argument.name for argument in arguments]
        self._arguments = list(zip(names, arguments, strict=True))
        self.inputs = [
            _describe(name, examples[argument.name])
            for name, argument in self._arguments
            if not isinstance(argument, ConstantArgument)
        ]

        results = [s.arg for s in signature.output_specs if s.kind == OutputKind.USER_OUTPUT]
        fixed = {at: r.value for at, r in enumerate(results) if isinstance(r, ConstantArgument)}
        numbered = [None if fixed.get(at, at) is None else at for at in range(len(results))]
        self._places = flatten(specs.out_spec.unflatten(numbered))
        #: The outputs whose values export has fixed.
        self.constants = {
            n: from_python(fixed[at]) for n, at in self._places.items() if at in fixed
        }
        self.outputs = [
            _describe(name, fixed[at] if at in fixed else examples[results[at].name])
            for name, at in self._places.items()
        ]

        for name, part in list(self._module.named_children()):
            if isinstance(part, torch.fx.GraphModule):  # The program, which is saved, has it too.
                setattr(self._module, name, copy.deepcopy(part))
        self._parts = [m for m in self._module.modules() if isinstance(m, torch.fx.GraphModule)]
        # Flat arguments, which spares packing and unpacking them on every call.
        self._module.graph.set_codegen(torch.fx.graph.CodeGen())
        self.training = combined([_prepare(part, under_autocast) for part in self._parts])

    def run(
        self, inputs: Mapping[str, Any], training: bool, located: bool = False
    ) -> dict[str, Any]:
        if self.training and self._module.training != training:
            for part in self._parts:
                part.training = training
        flat = _flat_arguments(self._arguments, inputs)
        results = (_Locating(self._module).run if located else self._module.forward)(*flat)
        return {name: from_python(results[at]) for name, at in self._places.items()}

    def guard(self) -> Callable[[Mapping[str, Any]], object]:
        guards, arguments = private_api.guards_of(self._module), self._arguments
        return lambda inputs: guards and guards(*_flat_arguments(arguments, inputs))

    def program(self, training: bool = False) -> torch.export.ExportedProgram:
        # Tying and sharing have replaced some of the module's tensors since it was made.
        bundle.replace_tensors(self._program, named_state(self._module))
        return self._program


def _flat_arguments(arguments: Sequence[tuple[str, Any]], inputs: Mapping[str, Any]) -> list[Any]:
    flat: list[Any] = []
    for name, argument in arguments:
        if isinstance(argument, TensorArgument):
            flat.append(inputs[name])
        elif isinstance(argument, ConstantArgument):
            flat.append(argument.value)  # Export fixed it, so the caller does not send it.
        else:
            flat.append(inputs[name].item())
    return flat


def _input_names(program: torch.export.ExportedProgram) -> list[str]:
    """As the module spells them. The graph's own are in lower case, and may be numbered."""
    call, structure = program.module_call_graph[0].signature, program.call_spec.in_spec
    if not (call and call.forward_arg_names):
        return []
    args, kwargs = structure.unflatten(range(structure.num_leaves))
    return list(flatten(dict(zip(call.forward_arg_names, (*args, *kwargs.values()), strict=True))))


def _prepare(module: torch.fx.GraphModule, under_autocast: bool) -> bool | None:
    """Edits the graph so that it trains and infers. Returns the mode that it was recorded in."""
    graph, modes = module.graph, []
    module.training = True
    for node in list(graph.nodes):
        if not (schema := private_api.schema_of(node.target)):
            continue
        if under_autocast and private_api.is_metadata_assertion(node.target):
            graph.erase_node(node)  # It insists on the types seen at export.
            continue
        names = [argument.name for argument in schema.arguments]
        arguments = dict(zip(names, node.args, strict=False)) | dict(node.kwargs)
        modes.append(mode_of(schema.name, arguments))
        edits = {}
        with graph.inserting_before(node):
            for name in EVAL_ARGUMENTS.keys() & arguments.keys() if modes[-1] else ():
                flag = graph.create_node("get_attr", "training")
                is_rate = name == "dropout_p"
                edits[name] = (
                    graph.call_function(operator.mul, (arguments[name], flag)) if is_rate else flag
                )
            if private_api.is_functional_batch_norm(node.target):
                # The graph ends by overwriting them, and the backward pass wants them unchanged.
                for name in ("running_mean", "running_var"):
                    edits[name] = graph.call_function(torch.clone, (arguments[name],))
        for name, value in edits.items():
            if name in node.kwargs:
                node.update_kwarg(name, value)
            else:
                node.update_arg(names.index(name), value)
    module.recompile()
    return combined(modes)


class _Locating(torch.fx.Interpreter):
    def __init__(self, module: torch.fx.GraphModule) -> None:
        super().__init__(module)
        self.extra_traceback = False

    def run_node(self, n: torch.fx.Node) -> Any:
        LOCATION.module = module_of(n)
        result = super().run_node(n)
        LOCATION.label_history(result)
        return result


class Layers(Traceable):
    def __init__(self, module: torch.nn.Sequential, takes: TensorSpec, gives: TensorSpec) -> None:
        self.module = self._layers = module
        self.inputs, self.outputs = [takes], [gives]

    def run(
        self, inputs: Mapping[str, Any], training: bool, located: bool = False
    ) -> dict[str, Any]:
        if self.module.training != training:
            self.module.train(training)
        (value,) = inputs.values()
        for position, layer in enumerate(self._layers):
            if located:
                LOCATION.module = str(position)
            value = layer(value)
            if located:
                LOCATION.label_history(value)
        return {"output": value}

    def program(self, training: bool = False) -> torch.export.ExportedProgram:
        (spec,) = self.inputs
        device = next(iter(named_state(self.module).values()), torch.empty(0)).device
        example = torch.zeros((2, *spec.shape[1:]), dtype=torch_dtype(spec.dtype), device=device)
        dynamic_batch = ({0: torch.export.Dim.DYNAMIC},)
        self.module.train(training)
        return torch.export.export(self.module, (example,), dynamic_shapes=dynamic_batch)


def module_of(node: torch.fx.Node) -> str:
    nesting = list((node.meta.get("nn_module_stack") or {}).values())
    return str(nesting[-1][0]) if nesting else ""


def named_state(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    parameters = module.named_parameters(remove_duplicate=False)
    return dict(parameters) | dict(module.named_buffers(remove_duplicate=False))


def _describe(name: str, example: Any) -> TensorSpec:
    return spec_of(name, from_python(_SYMBOL_STAND_INS.get(type(example), example)))
