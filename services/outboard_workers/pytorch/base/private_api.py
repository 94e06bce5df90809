"""Every private PyTorch name that this worker uses. A test fails when one of them moves."""

import importlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import torch
from torch._export.serde.serialize import GraphModuleDeserializer
from torch._higher_order_ops.wrap import wrap_with_autocast
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes as without_modes

__all__ = ["FakeTensorMode", "TorchDispatchMode", "without_modes"]

_REMEMBERED_SHAPES = 1024
_LAZILY_IMPORTED = (
    "sympy.tensor.tensor",
    "torch._dynamo",
    "torch.export._trace",
    "torch.export._unlift",
    "torch.export.pt2_archive._package",
)


def preload() -> None:
    """Import what loading a model would, so that each new lease does not spend seconds on it."""
    for module in _LAZILY_IMPORTED:
        importlib.import_module(module)


def allow_text_outputs() -> None:
    """torch.export writes a string among a graph's results, and then cannot read it back."""
    reader: Any = GraphModuleDeserializer
    read = reader.deserialize_graph_output
    reader.deserialize_graph_output = lambda self, output: (
        output.value if output.type == "as_string" else read(self, output)
    )


def operator_names() -> list[str]:
    """Such as "aten::add.Tensor". The JIT's longer list would add ``aten::save``."""
    return [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")]


def schema_of(operator: Any) -> torch.FunctionSchema | None:
    """None for a Python function, or an operator over graphs."""
    return getattr(operator, "_schema", None)


def parse_schema(text: str) -> torch.FunctionSchema:
    return torch._C.parse_schema(text)


def script_methods(module: Any) -> dict[str, Any]:
    return {name: module._c._get_method(name) for name in module._c._method_names()}


def script_function(graph: torch.Graph, module: Any) -> Callable[..., Any]:
    """A copy of a method's graph, to call in its place."""
    return partial(torch._C._create_function_from_graph("function", graph), module._c)


def script_wrapper(module: torch.nn.Module, forward: str, scope: Mapping[str, Any]) -> Any:
    """A scripted module with this source for its method, and ``module`` as its ``model``."""
    # A class of its own, because modules of one class share their methods.
    holder = type("Wrapper", (torch.nn.Module,), {})().eval()
    holder.model = module
    wrapper: Any = torch.jit.script(holder)
    wrapper._c._define(wrapper._concrete_type, forward, scope.get)
    return wrapper


def is_functional_batch_norm(operator: Any) -> bool:
    return operator in (
        torch.ops.aten._native_batch_norm_legit_functional.default,
        torch.ops.aten._batch_norm_with_update_functional.default,
    )


def is_metadata_assertion(operator: Any) -> bool:
    return bool(operator is torch.ops.aten._assert_tensor_metadata.default)


def is_autocast_region(operator: Any) -> bool:
    """Its arguments start with those of ``torch.autocast``."""
    return operator is wrap_with_autocast


def without_onnx_form(program: torch.export.ExportedProgram) -> list[str]:
    """The operators that the ONNX exporter can neither translate nor decompose."""
    from torch.onnx._internal.exporter import _core, _dispatching, _registration  # A slow import.

    registry = _registration.ONNXRegistry.from_torchlib()
    lowered = _core._prepare_exported_program_for_export(program, registry=registry)
    return [
        node.target.name()
        for part in lowered.graph_module.modules()
        for node in (part.graph.nodes if isinstance(part, torch.fx.GraphModule) else ())
        if schema_of(node.target) and not _dispatching.dispatch(node, registry)[0]
    ]


def guards_of(module: torch.nn.Module) -> Any:
    """An exported module's checks of its flat inputs, or None."""
    return getattr(module, "_guards_fn", None)


def unwrap_guards(module: torch.nn.Module) -> None:
    """Keep an exported module's checks of its inputs, without their wrapper for the compiler.

    Entering and leaving that takes longer than a small model does.
    """
    if guards := guards_of(module):
        guards.forward = inspect.unwrap(guards.forward)


def remember_guards(module: torch.nn.Module) -> None:
    """Check each set of input shapes once. Only for a module that will not be traced or saved."""
    if not (guards := guards_of(module)):
        return
    passed: set[tuple[Any, ...]] = set()

    def check(*inputs: Any) -> None:
        key = tuple([getattr(each, "shape", each) for each in inputs])
        if key not in passed:
            guards(*inputs)
            if len(passed) < _REMEMBERED_SHAPES:
                passed.add(key)

    vars(module)["_guards_fn"] = check


def unprofiled_step(optimizer: Any, closure: Any) -> Any:
    """``optimizer.step``, less its wrapper for the profiler, which a small model would notice."""
    return type(optimizer).step.__wrapped__(optimizer, closure)


def copy_all(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    """On a GPU, with one kernel for each type, where ``copy_`` would launch one for each tensor."""
    by_type: dict[torch.dtype, tuple[list[torch.Tensor], list[torch.Tensor]]] = {}
    for target, source in zip(targets, sources, strict=True):
        into, out_of = by_type.setdefault(target.dtype, ([], []))
        into.append(target)
        out_of.append(source)
    for into, out_of in by_type.values():
        torch._foreach_copy_(into, out_of)


def multiply_all(tensors: list[torch.Tensor], factor: float) -> None:
    """In place, and on a GPU with one kernel."""
    if tensors and not tensors[0].is_cpu:
        torch._foreach_mul_(tensors, factor)
        return
    for each in tensors:  # The CPU's would first round the factor to a 16-bit tensor's type.
        each.mul_(factor)


def sparse_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The indices and the values. The public accessors would coalesce it first."""
    return tensor._indices(), tensor._values()


def writes_to(tensor: torch.Tensor) -> int:
    """How often it has been changed in place."""
    return tensor._version


def gloo_options(host: str, timeout: timedelta) -> Any:
    """Without them, gloo listens on whatever address the machine's name has."""
    gloo: Any = torch.distributed.ProcessGroupGloo
    options = gloo._Options()
    options._devices, options._timeout = [gloo.create_device(hostname=host)], timeout
    return options
