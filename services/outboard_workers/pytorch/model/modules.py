"""Gives each kind of module the same flat signature: tensors in, named tensors out."""

import io
import warnings
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind, TensorArgument

from outboard.errors import InvalidModelError
from outboard.v1 import tensor_pb2
from outboard.v1.tensor_pb2 import TensorSpec
from outboard.wire.tensors import Array
from outboard_workers.pytorch.base import private_api
from outboard_workers.pytorch.base.arrays import spec_of, to_numpy, to_torch, torch_dtype
from outboard_workers.pytorch.base.structures import leaves
from outboard_workers.pytorch.dispatch.location import LOCATION

_SCALAR_TYPES = {
    "int": tensor_pb2.DATA_TYPE_INT64,
    "float": tensor_pb2.DATA_TYPE_FLOAT64,
    "bool": tensor_pb2.DATA_TYPE_BOOL,
}
_SYMBOL_STAND_INS = {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}


class Graph(ABC):
    #: The suffix of the file that it is saved as, without the dot.
    format: str
    module: torch.nn.Module
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]
    #: True if train mode is built in, False if eval mode is, None if it does both.
    training: bool | None = None
    #: The outputs that are known to be a Softmax's.
    probabilities: Sequence[str] = ()

    @abstractmethod
    def run(
        self, inputs: Sequence[torch.Tensor], training: bool, located: bool = False
    ) -> dict[str, torch.Tensor]:
        """With ``located``, it keeps LOCATION up to date, which is slower."""

    @abstractmethod
    def serialize(self) -> bytes | memoryview:
        """A file that loads as this graph, with its present weights.

        In memory, because PyTorch's writers abort on a full disk.
        """

    def statistics(self) -> list[str]:
        """The names of BatchNorm's means and variances."""
        buffers = self.module.named_buffers()
        return [name for name, _ in buffers if name.endswith(("running_mean", "running_var"))]

    def infer(self, inputs: Mapping[str, Array], device: torch.device) -> dict[str, Array]:
        """In eval mode, on copies, because a model may write to its input."""
        tensors = [to_torch(inputs[spec.name]).to(device, copy=True) for spec in self.inputs]
        with torch.no_grad():
            return {name: to_numpy(v) for name, v in self.run(tensors, training=False).items()}


class Traceable(Graph):
    format = "pt2"

    @abstractmethod
    def program(self, training: bool = False) -> torch.export.ExportedProgram:
        """This graph, with its present weights."""

    def serialize(self, training: bool = False) -> memoryview:
        torch.export.save(self.program(training), saved := io.BytesIO())
        return saved.getbuffer()


class Exported(Traceable):
    def __init__(self, program: torch.export.ExportedProgram, under_autocast: bool) -> None:
        self._program = program
        self.module = self._module = program.module()
        private_api.unwrap_guards(self._module)
        examples = {node.name: node.meta.get("val") for node in program.graph.nodes}
        signature = program.graph_signature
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
        numbered = [None if result is None else place for place, result in enumerate(results)]
        self._places = name_outputs(program.call_spec.out_spec.unflatten(numbered))
        self.outputs = [_describe(name, results[place]) for name, place in self._places.items()]

        built_in = set()
        for part in self._module.modules():
            if isinstance(part, torch.fx.GraphModule):
                for node in list(part.graph.nodes):
                    if schema := private_api.schema_of(node.target):
                        names = (argument.name for argument in schema.arguments)
                        arguments = dict(zip(names, node.args, strict=False)) | node.kwargs
                        built_in.add(_mode_of(schema.name, arguments))
                    if under_autocast and private_api.is_metadata_assertion(node.target):
                        part.graph.erase_node(node)  # It insists on the types seen at export.
                part.recompile()
        self.training = _combined(built_in)
        # Flat arguments, which spares packing and unpacking them on every call.
        self._module.graph.set_codegen(torch.fx.graph.CodeGen())
        self._module.recompile()

    def run(
        self, inputs: Sequence[torch.Tensor], training: bool, located: bool = False
    ) -> dict[str, torch.Tensor]:
        given = iter(inputs)
        flat: list[Any] = []
        for argument in self._arguments:
            if isinstance(argument, ConstantArgument):
                flat.append(argument.value)  # Export fixed it, so the caller does not send it.
            else:
                tensor = next(given)
                flat.append(tensor if isinstance(argument, TensorArgument) else tensor.item())
        results = (_Locating(self._module).run if located else self._module.forward)(*flat)
        return {name: _as_tensor(results[place]) for name, place in self._places.items()}

    def program(self, training: bool = False) -> torch.export.ExportedProgram:
        # Tying and sharing have replaced some of the module's tensors since it was made.
        state = named_state(self._module)
        for stored in (self._program.state_dict, self._program.constants):
            stored.update({name: state[name] for name in stored.keys() & state.keys()})
        return self._program


class _Locating(torch.fx.Interpreter):
    def __init__(self, module: torch.fx.GraphModule) -> None:
        super().__init__(module)
        self.extra_traceback = False

    def run_node(self, n: torch.fx.Node) -> Any:
        LOCATION.module = module_of(n)
        result = super().run_node(n)
        LOCATION.label_history(result)
        return result


class Scripted(Graph):
    format = "pt"

    def __init__(self, module: Any) -> None:
        self.module = module
        self.inputs, self.outputs = [], []
        self._scalars = set()
        for argument in module.forward.schema.arguments[1:]:
            kind = str(argument.type)
            if argument.has_default_value():
                continue
            if kind in _SCALAR_TYPES:
                self._scalars.add(argument.name)
                self.inputs.append(TensorSpec(name=argument.name, dtype=_SCALAR_TYPES[kind]))
            elif kind in ("Tensor", "Optional[Tensor]"):
                self.inputs.append(TensorSpec(name=argument.name, unknown_rank=True))
            else:
                raise InvalidModelError(
                    f"the model's argument {argument.name!r} is a {kind}, and only tensors and "
                    "numbers can be sent; wrap the model in one that takes those"
                )
        graph = module.inlined_graph
        # A scripted module reads its flag. A traced one has the flag's value in its operators.
        if not hasattr(module, "training"):  # It was frozen, which only eval mode can be.
            self.training = False
        elif 'name="training"' not in str(graph):
            self.training = _combined(set(map(_mode_of_node, graph.nodes())))

    def run(
        self, inputs: Sequence[torch.Tensor], training: bool, located: bool = False
    ) -> dict[str, torch.Tensor]:
        if self.training is None and self.module.training != training:
            self.module.train(training)
        arguments = {
            spec.name: tensor.item() if spec.name in self._scalars else tensor
            for spec, tensor in zip(self.inputs, inputs, strict=True)
        }
        outputs = name_outputs(self.module(**arguments))
        return {name: _as_tensor(value) for name, value in outputs.items()}

    def serialize(self) -> memoryview:
        with warnings.catch_warnings(action="ignore"):  # That TorchScript is deprecated.
            torch.jit.save(self.module, saved := io.BytesIO())
        return saved.getbuffer()


class Layers(Traceable):
    def __init__(self, module: torch.nn.Sequential, takes: TensorSpec, gives: TensorSpec) -> None:
        self.module = self._layers = module
        self.inputs, self.outputs = [takes], [gives]

    def run(
        self, inputs: Sequence[torch.Tensor], training: bool, located: bool = False
    ) -> dict[str, torch.Tensor]:
        if self.module.training != training:
            self.module.train(training)
        (value,) = inputs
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


def name_outputs(result: Any) -> dict[str, Any]:
    """The leaves of a module's result, in order, less those that are None."""
    named = {}
    for path, leaf in leaves(result):
        keyed = path and isinstance(path[0], str)
        named["_".join(map(str, path if keyed else ("output", *path)))] = leaf
    return named


def _as_tensor(value: Any) -> torch.Tensor:
    return value if isinstance(value, torch.Tensor) else torch.as_tensor(value)


def _describe(name: str, example: Any) -> TensorSpec:
    return spec_of(name, _as_tensor(_SYMBOL_STAND_INS.get(type(example), example)))


def _mode_of(operator: str, arguments: Mapping[str, Any]) -> bool | None:
    """The mode that a call was recorded in, if it would differ in the other."""
    if operator.endswith("no_training"):
        return False
    if arguments.get("dropout_p"):
        return True
    if any(arguments.get(name, True) in (0, None) for name in ("p", "dropout", "running_mean")):
        return None
    flags = (arguments.get(name) for name in ("train", "training", "use_input_stats"))
    return next((flag for flag in flags if isinstance(flag, bool)), None)


def _mode_of_node(node: torch.Node) -> bool | None:
    if not node.kind().startswith("aten::"):
        return None
    names = (argument.name for argument in private_api.parse_schema(node.schema()).arguments)
    values = (v.toIValue() if v.node().kind() == "prim::Constant" else v for v in node.inputs())
    constants = (object() if isinstance(v, torch.Tensor) else v for v in values)
    return _mode_of(node.kind(), dict(zip(names, constants, strict=False)))


def _combined(modes: set[bool | None]) -> bool | None:
    """A graph for training may hold some layers in eval mode, but not the other way round."""
    return True if True in modes else False if False in modes else None
