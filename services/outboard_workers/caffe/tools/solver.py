"""Translates a solver into the PyTorch worker's optimizer options and recipe."""

import math
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

import numpy as np

from outboard.caffe.v1.caffe_pb2 import TranslateSolverResponse
from outboard.caffe.v1.schema_pb2 import TRAIN, NetParameter, NetState, ParamSpec, SolverParameter
from outboard.errors import InvalidModelError, UnsupportedError
from outboard.pytorch.v1.optimizers_pb2 import OptimizerOptions
from outboard.pytorch.v1.schedulers_pb2 import Scheduler
from outboard.pytorch.v1.training_pb2 import Multipliers, Recipe
from outboard_workers.caffe.layers.convolution import Convolution
from outboard_workers.caffe.layers.linear import InnerProduct
from outboard_workers.caffe.messages import formats
from outboard_workers.caffe.messages.problems import refuse_errors
from outboard_workers.caffe.messages.reflection import mend_strings
from outboard_workers.caffe.messages.upgrade import upgrade_solver
from outboard_workers.caffe.model.loader import Source, take_blobs
from outboard_workers.caffe.model.net import build
from outboard_workers.core.common.inputs import listing

_WHAT = "the solver"
_NUMBERS = ("base_lr", "momentum", "momentum2", "weight_decay", "delta", "rms_decay", "power")
_BATCH_NORM_STATISTICS = 3


def read_solver(content: bytes) -> SolverParameter:
    form = formats.detect(content, _WHAT, SolverParameter)
    parsed = formats.read(content, SolverParameter, form, _WHAT)
    refuse_errors(parsed.problems, "the solver is not valid: ")
    solver: SolverParameter = parsed.message
    mend_strings(solver)
    upgrade_solver(solver)
    _require(solver.HasField("base_lr"), "it has no base_lr, so it may not be a solver at all")
    for name in _NUMBERS:
        _require(0 <= getattr(solver, name) < math.inf, f"its {name} must be 0 or more, and finite")
    _require(math.isfinite(solver.gamma), "its gamma must be finite")
    _require(solver.iter_size > 0, "its iter_size must be above 0")
    _require(solver.regularization_type in ("L1", "L2"), "its regularization_type is L1 or L2")
    return solver


def translate(solver: SolverParameter, net: NetParameter | None) -> TranslateSolverResponse:
    """``net`` is in the current format. Without it, the solver's own is used."""
    net = net or _written_out(solver)
    recipe = Recipe(
        scheduler=_scheduler(solver),
        accumulate=solver.iter_size,
        multipliers=_multipliers(net, solver.train_state) if net else None,
        l1_decay=solver.regularization_type == "L1",
    )
    if solver.clip_gradients >= 0:
        _require(solver.clip_gradients, "its clip_gradients of 0 would discard every gradient")
        # Caffe clips the sum of the batches' gradients, and PyTorch is given their mean.
        recipe.clip_norm = _written(solver.clip_gradients) / solver.iter_size
    return TranslateSolverResponse(
        options=_options(solver),
        recipe=recipe,
        max_iter=max(solver.max_iter, 0),
        notes=_notes(solver, has_net=net is not None),
    )


def _options(solver: SolverParameter) -> OptimizerOptions:
    momentum, eps = _written(solver.momentum), _written(solver.delta)
    betas = {"first": momentum, "second": _written(solver.momentum2)}
    kinds: dict[str, tuple[str, dict[str, Any]]] = {
        "SGD": ("sgd", {"momentum": momentum}),
        "Nesterov": ("sgd", {"momentum": momentum, "nesterov": momentum > 0}),
        "AdaGrad": ("adagrad", {"eps": eps}),
        "RMSProp": ("rmsprop", {"alpha": _written(solver.rms_decay), "eps": eps}),
        "AdaDelta": ("adadelta", {"rho": momentum, "eps": eps}),
        "Adam": ("adam", {"betas": betas, "eps": eps}),
    }
    if solver.type not in kinds:
        raise UnsupportedError(f"the solver's type {solver.type!r} is not one of {listing(kinds)}")
    if solver.type in ("AdaGrad", "RMSProp"):
        _require(not momentum, f"{solver.type} takes no momentum")
    _require(solver.type != "RMSProp" or solver.rms_decay < 1, "its rms_decay must be below 1")
    kind, own = kinds[solver.type]
    common = {"lr": _written(solver.base_lr), "weight_decay": _written(solver.weight_decay)}
    fields: dict[str, Any] = {kind: common | own}
    return OptimizerOptions(**fields)


def _scheduler(solver: SolverParameter) -> Scheduler | None:
    policy, gamma, power = solver.lr_policy, _written(solver.gamma), _written(solver.power)
    # Caffe passes at most one stepvalue in each iteration.
    milestones = accumulate(solver.stepvalue, lambda last, each: max(each, last + 1), initial=-1)
    policies: dict[str, dict[str, Any]] = {
        "fixed": {},
        "step": {"step": {"step_size": solver.stepsize, "gamma": gamma}},
        "exp": {"exponential": {"gamma": gamma}},
        "inv": {"inverse": {"gamma": gamma, "power": power}},
        "multistep": {"multi_step": {"milestones": list(milestones)[1:], "gamma": gamma}},
        "poly": {"polynomial": {"total_iters": solver.max_iter, "power": power}},
        "sigmoid": {"sigmoid": {"gamma": gamma, "midpoint": solver.stepsize}},
    }
    _require(policy, f"it needs an lr_policy, one of {listing(policies)}")
    if policy not in policies:
        raise UnsupportedError(
            f"the solver's lr_policy {policy!r} is not one of {listing(policies)}"
        )
    _require(policy != "step" or solver.stepsize > 0, "the step policy needs a stepsize above 0")
    _require(policy != "poly" or solver.max_iter > 0, "the poly policy needs a max_iter above 0")
    if policy == "fixed" or (policy == "multistep" and not solver.stepvalue):
        return None
    _require(gamma >= 0 or policy in ("poly", "sigmoid"), "its gamma must be 0 or more")
    return Scheduler(**policies[policy])


def _written_out(solver: SolverParameter) -> NetParameter | None:
    net = solver.train_net_param if solver.HasField("train_net_param") else solver.net_param
    take_blobs(net)
    return net if net.layer else None


def _multipliers(definition: NetParameter, asked: NetState) -> dict[str, Multipliers]:
    """A training net's shapes depend on its data, so this goes by the definition alone."""
    state = NetState(phase=TRAIN)
    state.MergeFrom(asked)
    shared: dict[str, ParamSpec] = {}
    specs: dict[str, ParamSpec] = {}
    for layer in build(Source(definition), state, {}).layers:
        own = list(layer.definition.param)
        if not own and isinstance(layer.behaviour, Convolution | InnerProduct):
            own = [ParamSpec()]
        first = _BATCH_NORM_STATISTICS if layer.definition.type == "BatchNorm" else 0
        for index, spec in enumerate(own[first:], first):
            merged = shared.setdefault(spec.name, ParamSpec()) if spec.name else ParamSpec()
            merged.MergeFrom(spec)  # Any of the layers that share a blob may set its multipliers.
            specs[f"{layer.name}.{index}"] = merged
    return {
        name: Multipliers(lr=_written(spec.lr_mult), weight_decay=_written(spec.decay_mult))
        for name, spec in specs.items()
    }


def _notes(solver: SolverParameter, has_net: bool) -> Iterator[str]:
    if not has_net:
        named = solver.train_net or solver.net
        hint = f"; the solver names {named!r}" if named else ""
        yield f"no net was given, so every lr_mult and decay_mult is 1{hint}"
    if solver.type in ("SGD", "Nesterov") and solver.momentum and _scheduler(solver):
        yield (
            "Caffe's momentum holds past updates, each at the rate of its time, and PyTorch's "
            "holds past gradients, so a change of rate takes its full effect at once"
        )
    if solver.type == "Adam":
        yield (
            "Caffe adds delta before Adam's bias correction, and PyTorch after it, so early steps "
            "are larger for gradients that are about as small as delta"
        )
    if solver.weights:
        yield f"the solver's weights are not loaded: {listing(solver.weights)}"


def _written(number: float) -> float:
    """0.01, where a float32 holds 0.009999999776."""
    return float(str(np.float32(number)))


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise InvalidModelError(f"the solver is not valid: {problem}")
