"""An optimizer as an object of a lease: its groups, and the update with what surrounds it."""

import cmath
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch.nn import utils

from outboard.errors import ExecutionError, InvalidArgumentError, NotFiniteError
from outboard.pytorch.v1 import training_pb2 as pb
from outboard.pytorch.v1.optimizers_pb2 import OptimizerOptions
from outboard_workers.core.common.inputs import listing
from outboard_workers.core.runtime.handles import LeaseObject
from outboard_workers.core.runtime.operations import failing_as
from outboard_workers.pytorch.base import private_api
from outboard_workers.pytorch.base.tensors import is_finite
from outboard_workers.pytorch.dispatch.mode_stack import STACK
from outboard_workers.pytorch.model.model import Model, matching
from outboard_workers.pytorch.training import optimizer_options
from outboard_workers.pytorch.training.loss_scale import LossScale
from outboard_workers.pytorch.training.schedulers import Schedule, change_rates

_TAKE_SPARSE_GRADIENTS = ("sgd", "adagrad", "sparse_adam")
# For the small allocations of a step, and for the rounding of the large ones.
_SPARE_BYTES = 2 << 20


@dataclass(frozen=True, slots=True)
class Window:
    """The batches whose gradients have been added up since the last update.

    Each counts by its weight, which is not known in all until the last. So they are added as
    multiples of the first one's, and batches that weigh the same give exactly the plain mean.
    """

    batches: int = 0
    unit: float = 0.0
    weight: float = 0.0

    def adding(self, weight: float) -> "Window":
        if self.unit:
            return Window(self.batches + 1, self.unit, self.weight + weight)
        # Any earlier batches are from a checkpoint that does not tell their weights.
        return Window(self.batches + 1, weight or 1.0, (weight or 1.0) * self.batches + weight)


class Optimizer(LeaseObject):
    noun = "an optimizer"

    def __init__(
        self,
        parents: Sequence[LeaseObject],
        named: Mapping[str, torch.Tensor],
        request: pb.CreateOptimizerRequest,
    ) -> None:
        self.parents, self._request = parents, request
        self.parameters = {name: named[name] for name in matching(named, request.only) or named}
        multipliers = request.recipe.multipliers
        if multipliers and named and named.keys().isdisjoint(multipliers):
            raise InvalidArgumentError(
                f"the multipliers are for other parameters, such as {min(multipliers)!r}; the "
                f"first here are {listing(islice(named, 8))}"
            )
        for name in multipliers:
            if not _factors(multipliers[name])[0]:
                self.parameters.pop(name, None)
        if not self.parameters:
            raise InvalidArgumentError("there is nothing to train: no parameter is trainable")
        self.device = next(iter(self.parameters.values())).device
        self.kind = optimizer_options.kind_of(request.options)
        self.recipe = _checked(request.recipe, self.kind)
        self.steps = self.batches = self.epochs = 0
        self.window = Window()
        is_narrow = isinstance(parents[0], Model) and parents[0].needs_loss_scale
        self.loss_scale = LossScale() if is_narrow else None
        #: A step touches no other tensor's gradient, and changes nothing if it fails. A job has
        #: no other tensors and ends with such a step, so it spares the checks and copies. A
        #: gradient that is not finite then shows in the next loss, or in the weights.
        self.is_guarded = True
        #: The options that the request named, and did not leave to their defaults.
        self.given_options = {
            field.name
            for options in (request.options, *(group.options for group in request.groups))
            for field, _ in getattr(options, self.kind).ListFields()
        }
        # A mask or a table of forbidden transitions is infinite from the start.
        self._finite = {name: p for name, p in self.parameters.items() if is_finite(p)}
        #: For each recent training stream, its last replies by index.
        self.streams: dict[int, dict[int, pb.TrainStepResponse]] = {}

        overall = optimizer_options.resolve(
            request.options, self.kind, optimizer_options.defaults_of(self.kind), self.device
        )
        self.groups: list[list[str]] = []
        self._options: list[optimizer_options.Options] = []
        left = dict.fromkeys(self.parameters)
        for number, group in enumerate(request.groups):
            if not (names := [n for n in matching(self.parameters, group.patterns) if n in left]):
                raise InvalidArgumentError(
                    f"group {number} has no parameter that is not in an earlier one"
                )
            self.groups.append(names)
            self._options.append(
                optimizer_options.resolve(group.options, self.kind, overall.arguments, self.device)
                if group.HasField("options")
                else overall
            )
            for name in names:
                del left[name]
        if left:
            self.groups.append(list(left))
            self._options.append(overall)
        if multipliers:
            self._multiply(multipliers)
        with failing_as(InvalidArgumentError, "PyTorch refuses this optimizer"):
            native_groups = [
                {"params": [self.parameters[name] for name in names], **each.arguments}
                for names, each in zip(self.groups, self._options, strict=True)
            ]
            self.native: Any = optimizer_options.CLASSES[self.kind](
                native_groups, **overall.arguments
            )
        self.schedule = None
        if self.recipe.HasField("scheduler"):
            self.schedule = Schedule(
                self.recipe.scheduler, self.recipe.scheduler_interval, self.native
            )

    def _multiply(self, multipliers: Mapping[str, pb.Multipliers]) -> None:
        """Split each group into one for each pair of factors."""
        whole = list(zip(self.groups, self._options, strict=True))
        self.groups, self._options = [], []
        for names, base in whole:
            parts: dict[tuple[float, float], list[str]] = {}
            for name in names:
                parts.setdefault(_factors(multipliers.get(name)), []).append(name)
            # The plain rate comes first, since the first group's is the one that is reported.
            for rate, decay in sorted(parts, key=lambda factors: factors[0] != 1):
                arguments = {**base.arguments, "lr": base.arguments["lr"] * rate}
                if "weight_decay" in arguments:
                    arguments["weight_decay"] *= decay
                self.groups.append(parts[rate, decay])
                self._options.append(optimizer_options.validate(self.kind, arguments, self.device))

    @property
    def model(self) -> Model:
        if not isinstance(self.parents[0], Model):
            raise InvalidArgumentError("this optimizer trains tensors, not a model; use Step")
        return self.parents[0]

    def with_parameters(self, names: Collection[str]) -> "Optimizer":
        """A new optimizer, made as this one was, that also trains these of the model's."""
        named = self.model.parameters.items()
        wanted = {name: p for name, p in named if name in names or name in self.parameters}
        return Optimizer(self.parents, wanted, self._request)

    def nbytes(self) -> int:
        """The gradients and the state, counted from the start although they come with a step."""
        return sum(
            (1 + each.state_copies) * self.parameters[name].nbytes
            for names, each in zip(self.groups, self._options, strict=True)
            for name in names
        )

    def group(self, number: int) -> dict[str, Any]:
        if not 0 <= number < len(self.groups):
            raise InvalidArgumentError(f"there is no group {number} among {len(self.groups)}")
        group: dict[str, Any] = self.native.param_groups[number]
        return group

    def assign(self, number: int, message: OptimizerOptions) -> None:
        self.group(number)
        new = optimizer_options.resolve(
            message, self.kind, optimizer_options.defaults_of(self.kind), self.device
        )
        if self.native.state and not new.can_follow(self._options[number]):
            raise InvalidArgumentError(
                "these options need other state than the optimizer has built up; make a new one"
            )
        self.set_group(number, new)

    def set_group(self, number: int, new: optimizer_options.Options) -> None:
        self.group(number).update(new.arguments)
        self._options[number] = new

    def continue_at(self, rate: float) -> None:
        """Give every group this rate, and scale what is left of a schedule to go on from it."""
        earlier = [group["lr"] for group in self.native.param_groups]

        def scaled(number: int, value: float) -> float:
            return float(value * rate / earlier[number]) if earlier[number] else rate

        for number, group in enumerate(self.native.param_groups):
            for key in group.keys() & {"initial_lr", "max_lr", "min_lr"}:
                group[key] = scaled(number, group[key])
            group["lr"] = rate
        if self.schedule:
            state = self.schedule.native.state_dict()
            change_rates(state, scaled, ("base_lrs", "_last_lr", "max_lrs"))
            self.schedule.native.load_state_dict(state)

    def zero_grad(self) -> None:
        for parameter in self.parameters.values():
            parameter.grad = None
        self.window = Window()

    def update(
        self, loss: float | None = None, closure: Callable[[], float] | None = None
    ) -> float | None:
        """Clip, step, and advance the scheduler. Returns the gradients' norm if it was clipped."""
        stepped_too = self.schedule if self.schedule and not self.schedule.per_epoch else None
        if stepped_too and stepped_too.needs_metric and loss is None and not closure:
            raise InvalidArgumentError(
                "this update has no loss for the scheduler; step it by epoch"
            )
        if self.kind == "lbfgs" and not closure:
            raise InvalidArgumentError("LBFGS evaluates the loss several times, so use TrainStep")
        with failing_as(ExecutionError, "the update failed"):
            trained = [] if closure else self._with_gradients()
            if trained and self.is_guarded:
                self.check_gradients()
                self._reserve_memory()
            with STACK.active("optimizer"):
                norm = self._clip(trained)
                with self._decaying_by_sign() if self.recipe.l1_decay else nullcontext():
                    searched_from = private_api.unprofiled_step(self.native, closure)
        self.steps += 1
        self.window = Window()
        if stepped_too:
            stepped_too.step(loss if searched_from is None else float(searched_from))
        return norm

    def non_finite_gradient(self) -> str:
        """The name of the first, if there is one."""
        gradients = {name: p.grad for name, p in self.parameters.items() if p.grad is not None}
        with private_api.without_modes() if STACK.modes else nullcontext():
            return _first_non_finite(gradients)

    def check_gradients(self) -> None:
        if name := self.non_finite_gradient():
            raise NotFiniteError(
                f"the gradient of {name!r} is not finite, so nothing was changed; look for NaN or "
                "infinity in the batch, or run the step under the nan mode"
            )

    def check_weights(self) -> None:
        """Finite gradients can still overflow the weights."""
        with failing_as(ExecutionError, "the weights cannot be checked"):
            name = _first_non_finite(self._finite)
        if name:
            raise NotFiniteError(
                f"training has made {name!r} not finite; lower the rate, and go back to a "
                "checkpoint or load the model again"
            )

    def _reserve_memory(self) -> None:
        """Fail now if the step would run out: PyTorch allocates between its writes to weights.

        The memory is never touched, and is free again for the step, so this costs microseconds.
        """
        kept = scratch = 0.0
        for group, options in zip(self.native.param_groups, self._options, strict=True):
            sizes = [0]
            for parameter in group["params"]:
                if (gradient := parameter.grad) is not None:
                    sizes.append(
                        sum(each.nbytes for each in private_api.sparse_parts(gradient))
                        if gradient.is_sparse
                        else parameter.nbytes
                    )
                    new = 0 if self.native.state.get(parameter) else options.state_copies
                    kept += (new + self.recipe.l1_decay) * parameter.nbytes
            at_once = sum(sizes) if options.updates_all_at_once else max(sizes)
            scratch = max(scratch, options.scratch_copies * at_once)
        if kept + scratch:
            torch.empty(int(kept + scratch) + _SPARE_BYTES, dtype=torch.uint8, device=self.device)

    def _with_gradients(self) -> list[torch.Tensor]:
        """PyTorch checks each group as it comes to it, when it has already updated the earlier."""
        trained = []
        for name, parameter in self.parameters.items():
            if parameter.grad is not None:
                sparse = parameter.grad.is_sparse
                if (
                    self.kind not in _TAKE_SPARSE_GRADIENTS
                    if sparse
                    else self.kind == "sparse_adam"
                ):
                    layout = "sparse" if sparse else "dense"
                    raise InvalidArgumentError(
                        f"{self.kind} cannot use the {layout} gradient of {name!r}"
                    )
                if sparse and (self.recipe.clip_norm or self.recipe.clip_value):
                    raise InvalidArgumentError(
                        f"the gradient of {name!r} is sparse, and PyTorch cannot clip that"
                    )
                trained.append(parameter)
        if not trained:
            raise InvalidArgumentError("no parameter has a gradient; call Backward, or send them")
        return trained

    @contextmanager
    def _decaying_by_sign(self) -> Iterator[None]:
        """Add L1's term to the gradients, and keep PyTorch from adding L2's."""
        decays = [(group, group["weight_decay"]) for group in self.native.param_groups]
        for group, decay in decays:
            for parameter in group["params"] if decay else ():
                if parameter.grad is not None:
                    parameter.grad = parameter.detach().sign().mul_(decay).add_(parameter.grad)
        try:
            for group, _ in decays:
                group["weight_decay"] = 0
            yield
        finally:
            for group, decay in decays:
                group["weight_decay"] = decay

    def _clip(self, trained: list[torch.Tensor]) -> float | None:
        if self.recipe.HasField("clip_value"):
            utils.clip_grad_value_(trained, self.recipe.clip_value)
        if not self.recipe.HasField("clip_norm"):
            return None
        norm = utils.get_total_norm([each.grad for each in trained if each.grad is not None])
        if not math.isfinite(value := norm.item()):
            raise NotFiniteError(f"the gradients' norm is {value}, so nothing was changed")
        utils.clip_grads_with_norm_(trained, self.recipe.clip_norm, norm)
        return value


def _first_non_finite(tensors: Mapping[str, torch.Tensor]) -> str:
    """A sum reads each element once and copies none. It can overflow, so it only clears them."""
    parts = [each.detach() for each in tensors.values()]
    if parts and not parts[0].is_cpu:  # A few kernels for all, and one wait for the device.
        parts = [utils.get_total_norm([each.sum() if each.is_sparse else each for each in parts])]
    sums = [each.sum() for each in parts]
    if cmath.isfinite(sum(each.item() for each in sums)):
        return ""
    return next((name for name, each in tensors.items() if not is_finite(each)), "")


def _factors(multipliers: pb.Multipliers | None) -> tuple[float, float]:
    """For the rate, and for the weight decay."""
    given = {field.name: value for field, value in multipliers.ListFields()} if multipliers else {}
    return given.get("lr", 1.0), given.get("weight_decay", 1.0)


def _checked(recipe: pb.Recipe, kind: str) -> pb.Recipe:
    clips = [name for name in ("clip_norm", "clip_value") if recipe.HasField(name)]
    for name in clips:
        if not getattr(recipe, name) > 0:
            raise InvalidArgumentError(f"{name} must be above 0, not {getattr(recipe, name)}")
    if kind == "lbfgs" and (clips or recipe.accumulate > 1):
        raise InvalidArgumentError("LBFGS needs exact gradients, so it cannot clip or accumulate")
    if recipe.l1_decay and "weight_decay" not in optimizer_options.defaults_of(kind):
        raise InvalidArgumentError(f"{kind} has no weight_decay, so it cannot take l1_decay")
    checked = pb.Recipe(accumulate=1)
    checked.MergeFrom(recipe)
    return checked
