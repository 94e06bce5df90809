"""A TorchScript module, scripted or traced, with a flat signature."""

import io
import warnings
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch

from outboard.errors import InvalidArgumentError, InvalidModelError
from outboard.wire.structures import flatten
from outboard_workers.core.common.inputs import listing
from outboard_workers.pytorch.base import private_api
from outboard_workers.pytorch.base.arrays import from_python
from outboard_workers.pytorch.model import script_devices
from outboard_workers.pytorch.model.modules import Graph
from outboard_workers.pytorch.model.recorded_mode import EVAL_ARGUMENTS, combined, mode_of
from outboard_workers.pytorch.model.script_signature import Signature, packed

#: A member of the archive, which names the method that was chosen before it was saved.
_METHOD_FILE = "outboard.method"
_REARRANGING = ("aten::view", "aten::reshape", "aten::flatten", "aten::squeeze", "aten::unsqueeze")


class Scripted(Graph):
    format = "pt"

    def __init__(self, path: Path, device: torch.device, method: str) -> None:
        extra: dict[str, Any] = {_METHOD_FILE: ""}
        with warnings.catch_warnings(action="ignore"):  # That TorchScript is deprecated.
            self.module = module = torch.jit.load(path, device, extra)
        script_devices.move(module, device)
        self.method = _choose_method(module, method or (extra[_METHOD_FILE] or b"").decode())
        self._method = private_api.script_methods(module)[self.method]
        self._call = module if self.method == "forward" else self._method  # With its hooks.
        graph = self._method.inlined_graph
        self.signature = Signature(self._method.schema, graph)
        self.inputs, self.outputs = self.signature.inputs, []
        self.last_op = _last_op(next(graph.outputs()))
        #: None for a frozen module, which only eval mode can be.
        self._saved_mode: bool | None = getattr(module, "training", None)
        #: Saved in eval mode inside a module in train mode, as a frozen BatchNorm is.
        self._pinned = [m for m in module.modules() if self._saved_mode and not m.training]
        self._mode: bool | None = None
        # A scripted module reads its flag. A traced one has the flag's value in its operators.
        if self._saved_mode is None:
            self.training = False
        elif 'name="training"' not in str(graph):
            self.training = combined(map(_mode_of_node, graph.nodes()))
        elif any(map(_was_traced_in_train_mode, module.modules())):
            self.training = True

    def run(
        self, inputs: Mapping[str, Any], training: bool, located: bool = False
    ) -> dict[str, Any]:
        self.set_mode(training)
        call = self._without_training if self.training and not training else self._call
        result = call(**self.signature.arguments(inputs))
        if isinstance(result, torch.Tensor):
            return {"output": result}
        outputs = flatten(packed(self.signature.result_type, result))
        return {name: from_python(value) for name, value in outputs.items()}

    def set_mode(self, training: bool | None) -> None:
        if training != self._mode and self._saved_mode is not None:
            self.module.train(bool(training))
            for part in self._pinned:
                part.training = False
            self._mode = training

    def serialize(self) -> memoryview:
        self.set_mode(self._saved_mode)  # In eval mode, nothing would show what is pinned.
        with warnings.catch_warnings(action="ignore"):
            torch.jit.save(self.module, saved := io.BytesIO(), {_METHOD_FILE: self.method})
        return saved.getbuffer()

    @cached_property
    def _without_training(self) -> Callable[..., Any]:
        graph = self._method.inlined_graph  # A copy.
        for node in [node for node in graph.nodes() if _mode_of_node(node)]:
            for position, name in enumerate(_argument_names(node)):
                if name in EVAL_ARGUMENTS:
                    constant = graph.insertConstant(EVAL_ARGUMENTS[name])
                    constant.node().moveBefore(node)
                    node.replaceInput(position, constant)
        function = private_api.script_function(graph, self.module)
        return partial(_call_in_order, function, self._method.schema)


def _call_in_order(function: Callable[..., Any], schema: Any, /, **given: Any) -> Any:
    """A function that is made from a graph has no names or defaults."""
    return function(*(given.get(each.name, each.default_value) for each in schema.arguments[1:]))


def _last_op(value: Any) -> str:
    """After a few runs, the JIT joins operators into one node of the backward graph."""
    while (node := value.node()).kind() in _REARRANGING:
        value = node.inputsAt(0)
    if node.kind() == "prim::If":  # F.softmax has such a branch.
        first, second = (_last_op(list(each.outputs())[value.offset()]) for each in node.blocks())
        return first if first == second else ""
    return {"aten::softmax": "Softmax", "aten::sigmoid": "Sigmoid"}.get(node.kind(), "")


def _choose_method(module: torch.nn.Module, wanted: str) -> str:
    methods = [name for name in private_api.script_methods(module) if not name.startswith("__")]
    if wanted and wanted not in methods:
        raise InvalidArgumentError(
            f"the model has no method {wanted!r}; its methods are {listing(methods)}"
        )
    # A recurrent layer's forward is overloaded, and the first form takes tensors.
    usual = [name for name in ("forward", "forward__0") if name in methods]
    if not (wanted or usual or len(methods) == 1):
        raise InvalidModelError(
            f"the model has no forward method, and its methods are {listing(methods)}; load it "
            "with one of those as the method, and save that to keep the choice in the file"
        )
    return wanted or (usual or methods)[0]


def _was_traced_in_train_mode(module: Any) -> bool:
    graphs = (method.graph for method in private_api.script_methods(module).values())
    return any(_mode_of_node(node) for graph in graphs for node in graph.nodes())


def _argument_names(node: torch.Node) -> list[str]:
    return [argument.name for argument in private_api.parse_schema(node.schema()).arguments]


def _mode_of_node(node: torch.Node) -> bool | None:
    if not node.kind().startswith("aten::") or node.schema() == "(no schema)":
        return None
    values = (v.toIValue() if v.node().kind() == "prim::Constant" else v for v in node.inputs())
    constants = (object() if isinstance(v, torch.Tensor) else v for v in values)
    return mode_of(node.kind(), dict(zip(_argument_names(node), constants, strict=False)))
