"""A model as an object of a lease: its modes, and the guard around what a call may change."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from fnmatch import fnmatchcase
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar, cast

import torch

from outboard.errors import InvalidArgumentError, NotFiniteError, UnsupportedError
from outboard.pytorch import bundle
from outboard.pytorch.v1 import pytorch_pb2 as pb
from outboard.v1.tensor_pb2 import (
    DATA_TYPE_BFLOAT16,
    DATA_TYPE_FLOAT16,
    DATA_TYPE_STRING,
    Tensor,
    TensorSpec,
)
from outboard.wire.tensors import element_count
from outboard_workers.core.common.inputs import check_shape, listing, match_inputs
from outboard_workers.core.common.optional_inputs import expected_inputs, find_input
from outboard_workers.core.runtime.context import Context
from outboard_workers.core.runtime.handles import LeaseObject
from outboard_workers.pytorch.base import devices, private_api
from outboard_workers.pytorch.base.arrays import spec_of, torch_dtype
from outboard_workers.pytorch.base.tensors import (
    copies_of,
    operand,
    target_operand,
    with_float_type,
)
from outboard_workers.pytorch.dispatch.mode_stack import STACK
from outboard_workers.pytorch.model.modules import (
    Graph,
    Layers,
    Traceable,
    named_state,
    serialize_program,
)
from outboard_workers.pytorch.model.torchscript import Scripted

T = TypeVar("T")

_MODES = {pb.MODEL_MODE_TRAIN: True, pb.MODEL_MODE_EVAL: False}
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


class Model(LeaseObject):
    noun = "a model"
    #: The names of its classes, if it has any.
    labels: Sequence[str] = ()
    #: The loss of a call that has a target and names none.
    default_loss = ""

    def __init__(
        self, graphs: Mapping[bool, Graph], device: torch.device, options: pb.ModelOptions
    ) -> None:
        if options.autocast not in (0, DATA_TYPE_BFLOAT16, DATA_TYPE_FLOAT16):
            raise InvalidArgumentError("autocast takes bfloat16 or float16")
        self.device = device
        self._graphs = graphs
        self.eval_graph = graphs.get(False)
        self._main = graphs.get(False) or graphs[True]
        self.module = self._main.module
        self.inputs, self.outputs = self._main.inputs, self._main.outputs
        self.probabilities, self.last_op = self._main.probabilities, self._main.last_op
        self.parameters: dict[str, torch.Tensor] = dict(self.module.named_parameters())
        #: For floats that come untyped, to an input that declares no type.
        self.float_type = next(
            (t.dtype for t in named_state(self.module).values() if t.is_floating_point()),
            torch.float32,
        )
        self._buffers = dict(self.module.named_buffers())
        self._statistics = {name: self._buffers[name] for name in self._main.statistics()}
        #: The mode that the client chose, or None to pick one for each call.
        self._training: bool | None = None
        self._autocast = torch_dtype(options.autocast) if options.autocast else None
        #: Whether small gradients would round to zero, unless the loss is scaled.
        self.needs_loss_scale = self._autocast is torch.float16
        if options.compile and isinstance(self._main, Scripted):
            raise UnsupportedError("torch.compile does not take TorchScript; export the model")
        self._runners = {
            mode: torch.compile(graph.run) if options.compile else graph.run
            for mode, graph in graphs.items()
        }
        self._forgetful = set() if options.compile else set(graphs.values())
        #: The parameters that came frozen, and that the user has not frozen or unfrozen since.
        self.frozen_by_file = {name for name, p in self.parameters.items() if not p.requires_grad}
        self.freeze(options.frozen)

    def nbytes(self) -> int:
        return sum(t.nbytes for t in (*self.parameters.values(), *self._buffers.values()))

    def describe(self) -> pb.ModelInfo:
        return pb.ModelInfo(
            inputs=self.inputs,
            outputs=self._main.outputs,
            parameters=[spec_of(name, value) for name, value in self.parameters.items()],
            modes=[mode for mode, training in _MODES.items() if training in self._graphs],
            device=str(self.device),
            probabilities=self.probabilities,
            formats=self.formats(),
            frozen=[name for name, value in self.parameters.items() if not value.requires_grad],
        )

    def formats(self) -> list[str]:
        """Those that it can be saved in, starting with the one that it came in."""
        formats = [self._main.format]
        came_as_two = self._has_two_programs() and (
            self._graphs[True] is not self._main or isinstance(self._main, Layers)
        )
        formats.insert(0 if came_as_two else 1, "bundle")
        if self.eval_graph and "onnx" not in formats:
            formats.append("onnx")
        return [*formats, "safetensors"]

    def save(self, path: Path, as_bundle: bool = False) -> None:
        """As a bundle, or else in the format of its graph, which is eval mode's if it has that."""
        with path.open("wb") as file:
            if not as_bundle:
                file.write(self._main.serialize())
            elif self._has_two_programs():
                graphs = cast(Mapping[bool, Traceable], self._graphs)
                bundle.write(file, lambda mode: graphs[mode].program(mode), serialize_program)
            else:
                bundle.wrap(file, f"model.{self._main.format}", self._main.serialize())

    def _has_two_programs(self) -> bool:
        return isinstance(self._main, Traceable) and len(self._graphs) == 2

    def remember_guards(self) -> None:
        """Check each set of input shapes once, for a model that will see many batches."""
        while self._forgetful:
            private_api.remember_guards(self._forgetful.pop().module)

    def set_mode(self, mode: pb.ModelMode.ValueType) -> None:
        if mode and mode not in _MODES:
            raise InvalidArgumentError(f"there is no model mode {mode}")
        training = _MODES.get(mode)
        if training is not None and training not in self._graphs:
            has, lacks = ("eval", "train") if training else ("train", "eval")
            raise UnsupportedError(
                f"the file has {has} mode built in, so it has no {lacks} mode; write both with "
                "'outboard export' or outboard.pytorch.export"
            )
        self._training = training

    def freeze(self, patterns: Iterable[str], unfreeze: bool = False) -> None:
        for name in matching(self.parameters, patterns):
            self.frozen_by_file.discard(name)
            parameter = self.parameters[name]
            parameter.requires_grad_(
                unfreeze and (parameter.is_floating_point() or parameter.is_complex())
            )
            if not unfreeze:
                parameter.grad = None

    def inputs_for(self, given: Iterable[Tensor]) -> Sequence[TensorSpec]:
        """Its required inputs, and the optional ones that are among these tensors."""
        names = [t.name for t in given if not t.optional or find_input(self.inputs, t.name)]
        return expected_inputs(self.inputs, names)

    def bind(self, given: Sequence[Tensor], context: Context) -> dict[str, Any]:
        """A request's inputs by name, checked, and on the model's device."""
        inputs: dict[str, Any] = {}
        specs = self.inputs_for(given)
        for spec, message in zip(specs, match_inputs(specs, given), strict=True):
            inputs[spec.name] = self._input(message, context, f"input {spec.name!r}", spec)
            check_shape(spec, inputs[spec.name].shape)
        return inputs

    def _input(self, message: Tensor, context: Context, what: str, spec: TensorSpec) -> Any:
        if spec.dtype == DATA_TYPE_STRING:
            return context.array(message, spec.dtype, what)
        return self.take(message, context, what, spec)

    def take(
        self, message: Tensor, context: Context, what: str, spec: TensorSpec | None = None
    ) -> torch.Tensor:
        fake = STACK.fake
        if fake and message.shape_only:
            element_count(message.shape)
            with fake:
                return torch.empty(
                    tuple(message.shape), dtype=torch_dtype(message.dtype), device=self.device
                )
        if not spec:
            tensor = target_operand(message, context)
        else:
            tensor = operand(message, context, what, spec.dtype, self.float_type)
            if message.convert and not spec.dtype:  # Too large to come by value.
                tensor = with_float_type(tensor, self.float_type, what)
        tensor = tensor.to(self.device)
        return fake.from_tensor(tensor) if fake else tensor

    def target(self, message: Tensor, context: Context) -> torch.Tensor:
        """A request's target, as a loss takes it, on any device."""
        return target_operand(message, context)

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, self._autocast) if self._autocast else nullcontext()

    def run(self, inputs: Mapping[str, Any], learning: bool) -> dict[str, Any]:
        mode = self._mode_for(learning)
        # Inference that only falls back on the train graph turns its Dropout and BatchNorm off.
        training = mode and (learning or bool(self._training))
        if not STACK.modes:
            return self._runners[mode](inputs, training)
        with STACK.active("forward"):  # Never compiled, or the modes would see fused kernels.
            return self._graphs[mode].run(inputs, training, located=True)

    def __call__(self, inputs: Mapping[str, Any], learning: bool) -> dict[str, torch.Tensor]:
        """The outputs that a loss can read, which text is not."""
        return {n: v for n, v in self.run(inputs, learning).items() if isinstance(v, torch.Tensor)}

    @contextmanager
    def transaction(self, learning: bool, commit: bool = True) -> Iterator[None]:
        """Put the buffers and the random state back if the block fails, or without ``commit``."""
        training = self._mode_for(learning)
        if commit and not (learning or training):
            yield
            return
        saved = dict(zip(self._buffers, copies_of(list(self._buffers.values())), strict=True))
        random_state = devices.get_random_state(self.device)

        def restore(names: Iterable[str]) -> None:
            for name in names:
                # Through .data, so that pending backward passes stay valid.
                self._buffers[name].data.copy_(saved[name])

        succeeded = False
        try:
            yield
            succeeded = commit
        finally:
            if not succeeded:
                restore(saved)
                devices.set_random_state(random_state, self.device)
            elif not learning and self._training is None:
                # Inference that only fell back on the train graph must not count as a batch.
                restore(name for name in saved if name.endswith(_STATISTICS))

    def check_statistics(self, learning: bool) -> None:
        """Call this in a transaction, after the forward pass."""
        changing = self._statistics and self._mode_for(learning) and (learning or self._training)
        if (
            changing
            and not torch.cat([s.ravel() for s in self._statistics.values()]).isfinite().all()
        ):
            name = next(n for n, s in self._statistics.items() if not s.isfinite().all())
            raise NotFiniteError(
                f"this batch would leave {name} not finite, so nothing was changed; BatchNorm "
                "needs finite inputs, and more than one value for each channel"
            )

    def dry_run(self, learning: bool, work: Callable[[], T]) -> T:
        """Do ``work`` with fake tensors in place of the weights."""
        fake, graph = STACK.fake, self._graphs[self._mode_for(learning)]
        assert fake
        if isinstance(graph, Scripted):
            raise UnsupportedError("a TorchScript model has no dry run; export the model")
        caller = _Caller(graph.module, work)
        state = dict(caller.named_parameters()) | dict(caller.named_buffers())
        stand_ins: dict[str, torch.Tensor] = {
            name: fake.from_tensor(tensor) for name, tensor in state.items()
        }
        for stand_in in stand_ins.values():
            stand_in.grad = None
        result: T = torch.func.functional_call(caller, stand_ins)
        return result

    def _mode_for(self, learning: bool) -> bool:
        if self._training is not None:
            return self._training
        return learning if learning in self._graphs else not learning


class _Caller(torch.nn.Module):
    def __init__(self, module: torch.nn.Module, work: Callable[[], Any]) -> None:
        super().__init__()
        self.module = module
        self.forward = work


def matching(names: Iterable[str], patterns: Iterable[str]) -> list[str]:
    """The names that match any of the patterns, in their own order."""
    names, matched = list(names), set()
    for pattern in patterns:
        if not (found := [name for name in names if fnmatchcase(name, pattern)]):
            raise InvalidArgumentError(
                f"the pattern {pattern!r} matches no parameter; the first are "
                f"{listing(islice(names, 8))}"
            )
        matched.update(found)
    return [name for name in names if name in matched]
