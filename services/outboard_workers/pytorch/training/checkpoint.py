"""Checkpoints: one safetensors file, with no pickle in it.

The weights are under their own names, so plain PyTorch can load them. Every other tensor is under
"outboard/N". The metadata holds the version, a JSON document that refers to those tensors, and a
SHA-256 of the document and all tensors.
"""

import glob
import hashlib
import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from google.protobuf.json_format import MessageToDict, ParseDict

from outboard.errors import InvalidArgumentError, InvalidCheckpointError
from outboard.pytorch.v1.training_pb2 import Recipe
from outboard_workers.core.runtime.objects import StoredFile
from outboard_workers.core.runtime.operations import failing_as
from outboard_workers.pytorch.base import devices, private_api
from outboard_workers.pytorch.model import weights
from outboard_workers.pytorch.model.model import Model
from outboard_workers.pytorch.training import optimizer_options, schedulers
from outboard_workers.pytorch.training.loss_scale import LossScale
from outboard_workers.pytorch.training.optimizer import Optimizer, Window

VERSION = 1
_VERSION_KEY, _DOCUMENT_KEY, _DIGEST_KEY = (
    "outboard.checkpoint",
    "outboard.state",
    "outboard.sha256",
)
_PREFIX = "outboard/"
_COUNTERS = ("steps", "batches", "epochs")


def save(
    optimizer: Optimizer, changing: Mapping[str, torch.Tensor] | None = None, job: Any = None
) -> StoredFile:
    """A job saves only the model's ``changing`` tensors, and adds its own state."""
    optimizer.check_weights()  # Or this would replace a checkpoint that is still of use.
    tensors = dict(changing or _weights_of(optimizer))
    window = optimizer.window
    parameters = optimizer.parameters
    state = {
        "kind": optimizer.kind,
        "groups": optimizer.groups,
        "recipe": MessageToDict(optimizer.recipe, preserving_proto_field_name=True),
        "counters": {name: getattr(optimizer, name) for name in _COUNTERS}
        | {"accumulated": window.batches},
        "window": [window.unit, window.weight],
        "options": [_without_params(group) for group in optimizer.native.param_groups],
        "state": {
            n: optimizer.native.state[p]
            for n, p in parameters.items()
            if p in optimizer.native.state
        },
        "gradients": {n: p.grad for n, p in parameters.items() if window.batches},
        "scheduler": optimizer.schedule and optimizer.schedule.native.state_dict(),
        "random": devices.get_random_state(optimizer.device),
    } | ({"job": job} if job else {})
    if optimizer.loss_scale:
        state["loss_scale"] = asdict(optimizer.loss_scale)
    document = json.dumps(_flatten(state, tensors))
    return weights.write(
        tensors,
        {
            _VERSION_KEY: str(VERSION),
            _DOCUMENT_KEY: document,
            _DIGEST_KEY: _digest(document, tensors),
        },
    )


def restore(
    optimizer: Optimizer,
    path: Path,
    keep_options: bool = False,
    changing: Mapping[str, torch.Tensor] | None = None,
) -> Any:
    """With ``keep_options``, those that the optimizer was given beat the checkpoint's.

    Returns what a job added.
    """
    tensors, metadata = weights.read(path)
    if _VERSION_KEY not in metadata:
        raise InvalidCheckpointError(
            "this file has weights but is no checkpoint; load it as weights"
        )
    given, targets = weights_in(tensors, metadata), changing or _weights_of(optimizer)
    weights.compare(targets, given)
    with failing_as(InvalidCheckpointError, "the checkpoint's state is not valid"):
        saved = _unflatten(json.loads(metadata[_DOCUMENT_KEY]), tensors)
        original = optimizer
        if unfrozen := _trained_though_frozen(optimizer, saved):
            optimizer = optimizer.with_parameters(unfrozen)
        for what, theirs, ours in (
            (f"kind of optimizer, {saved['kind']}", saved["kind"], optimizer.kind),
            ("choice or grouping of parameters", saved["groups"], optimizer.groups),
            (
                "scheduler, clipping or accumulation",
                ParseDict(saved["recipe"], Recipe()),
                optimizer.recipe,
            ),
            (
                "type of weights",
                {n: t.dtype for n, t in given.items()},
                {n: targets[n].dtype for n in given},
            ),
        ):
            if theirs != ours:
                raise InvalidCheckpointError(
                    f"the checkpoint has another {what}; make the optimizer as it was made then"
                )
        groups = [_validated(optimizer, group) for group in saved["options"]]
        state = {
            optimizer.parameters[name]: _on_device(
                saved["state"][name], optimizer.parameters[name], group
            )
            for names, group in zip(optimizer.groups, saved["options"], strict=True)
            for name in names
            if name in saved["state"]
        }
        counters = {name: int(saved["counters"][name]) for name in _COUNTERS}
        window = Window(int(saved["counters"]["accumulated"]), *map(float, saved.get("window", ())))
        if min(*counters.values(), window.batches) < 0:
            raise ValueError("a counter is negative")
        # A run that was not in float16 has none.
        loss_scale = optimizer.loss_scale and LossScale(**saved.get("loss_scale", {}))
        gradients = {
            name: _gradient(saved["gradients"].get(name), parameter)
            for name, parameter in optimizer.parameters.items()
        }
        if optimizer.schedule:
            _require_like(saved["scheduler"], optimizer.schedule.native.state_dict(), "scheduler")
        if keep_options:
            groups = _with_given_options(optimizer, saved, groups)
        devices.set_random_state(saved["random"], optimizer.device)  # The last step that can fail.

    weights.overwrite(targets, given)
    # Not load_state_dict, which would round float32 state to the type of its parameter.
    optimizer.native.state.clear()
    optimizer.native.state.update(state)
    for number, group in enumerate(groups):
        optimizer.group(number).update(_without_params(saved["options"][number]))
        optimizer.set_group(number, group)
    if optimizer.schedule:
        optimizer.schedule.native.load_state_dict(saved["scheduler"])
    for name, parameter in optimizer.parameters.items():
        parameter.grad = gradients[name]
    vars(original).update(vars(optimizer), **counters, window=window, loss_scale=loss_scale)
    if unfrozen:
        optimizer.model.freeze(map(glob.escape, unfrozen), unfreeze=True)
    return saved.get("job")


def weights_in(
    tensors: Mapping[str, torch.Tensor], metadata: Mapping[str, str]
) -> dict[str, torch.Tensor]:
    """The weights of a safetensors file. If it is a checkpoint, it is verified first."""
    if _VERSION_KEY in metadata:
        if metadata[_VERSION_KEY] != str(VERSION):
            raise InvalidCheckpointError(
                f"this worker reads checkpoints of version {VERSION}, and this one is of version "
                f"{metadata[_VERSION_KEY]}; upgrade the worker"
            )
        if metadata.get(_DIGEST_KEY) != _digest(metadata.get(_DOCUMENT_KEY, ""), tensors):
            raise InvalidCheckpointError("the checkpoint is damaged: its checksum does not match")
    return {name: tensor for name, tensor in tensors.items() if not name.startswith(_PREFIX)}


def _trained_though_frozen(optimizer: Optimizer, saved: Mapping[str, Any]) -> set[str]:
    """A run goes on as it began, even with arrays that the model's file leaves frozen."""
    owner = optimizer.parents[0]
    frozen = owner.frozen_by_file if isinstance(owner, Model) else set()
    return frozen.intersection(name for group in saved["groups"] for name in group)


def _weights_of(optimizer: Optimizer) -> dict[str, torch.Tensor]:
    owner = optimizer.parents[0]
    named = (
        owner.module.state_dict(keep_vars=True)
        if isinstance(owner, Model)
        else optimizer.parameters
    )
    if any(name.startswith(_PREFIX) for name in named):
        raise InvalidArgumentError(f"a checkpoint keeps names that start with {_PREFIX} for itself")
    return dict(named)


def _without_params(group: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in group.items() if name != "params"}


def _validated(optimizer: Optimizer, group: Mapping[str, Any]) -> optimizer_options.Options:
    defaults = optimizer_options.defaults_of(optimizer.kind)
    arguments = {name: group.get(name, default) for name, default in defaults.items()}
    try:
        optimizer_options.to_message(optimizer.kind, arguments)  # PyTorch takes values of any type.
        return optimizer_options.validate(optimizer.kind, arguments, optimizer.device)
    except InvalidArgumentError as error:
        raise ValueError(error.message) from None


def _with_given_options(
    optimizer: Optimizer, saved: dict[str, Any], before: list[optimizer_options.Options]
) -> list[optimizer_options.Options]:
    """Changes ``saved``. A schedule goes on from where it was, as if it began at the given rate."""
    groups, factors = [], []
    for number, theirs in enumerate(saved["options"]):
        ours, factor = optimizer.group(number), 1.0
        given = {name: ours[name] for name in optimizer.given_options}
        if "base_momentum" in ours:  # The scheduler sets it.
            given = {name: given[name] for name in given.keys() - {"momentum", "betas"}}
        if "lr" in given and "initial_lr" in ours:
            if not theirs["initial_lr"] and ours["initial_lr"]:
                raise InvalidCheckpointError("the checkpoint's schedule is for a rate of 0")
            factor = ours["initial_lr"] / (theirs["initial_lr"] or 1)
            given |= {"lr": theirs["lr"] * factor, "initial_lr": ours["initial_lr"]}
        theirs.update(given)
        groups.append(_validated(optimizer, theirs))
        factors.append(factor)
        if saved["state"] and not groups[-1].can_follow(before[number]):
            raise InvalidCheckpointError(
                "these options need other state than the checkpoint has; leave them as they were"
            )
    if optimizer.schedule:
        schedulers.change_rates(saved["scheduler"], lambda group, rate: rate * factors[group])
    return groups


def _gradient(saved: torch.Tensor | None, parameter: torch.Tensor) -> torch.Tensor | None:
    if saved is None:
        return None
    if (saved.shape, saved.dtype) != (parameter.shape, parameter.dtype):
        raise ValueError("a gradient does not fit its parameter")
    return _laid_out_as(parameter, saved)


def _laid_out_as(parameter: torch.Tensor, saved: torch.Tensor) -> torch.Tensor:
    """Kernels round differently when their operands' strides differ."""
    if parameter.is_contiguous() or saved.is_sparse or saved.shape != parameter.shape:
        return saved.to(parameter.device)
    return torch.empty_like(parameter, dtype=saved.dtype).copy_(saved)


def _require_like(saved: Any, ours: Any, name: str) -> None:
    """A scheduler takes whatever state it is given, and fails at a later step."""
    for kind in (dict, list | tuple, int | float, str):
        if isinstance(ours, kind) and not isinstance(saved, kind):
            raise TypeError(f"{name} is a {type(saved).__name__}")
    if isinstance(ours, dict):
        for key in ours.keys() & saved.keys():
            _require_like(saved[key], ours[key], key)
    elif isinstance(ours, list | tuple):
        for pair in zip(saved, ours, strict=True):
            _require_like(*pair, f"an element of {name}")


def _on_device(state: Any, parameter: torch.Tensor, group: Mapping[str, Any], key: str = "") -> Any:
    if isinstance(state, dict):
        return {k: _on_device(v, parameter, group, k) for k, v in state.items()}
    if isinstance(state, list):
        return [_on_device(each, parameter, group) for each in state]
    # PyTorch counts on the CPU, unless a kernel does the counting.
    stays = key in ("step", "mu_product") and not (group.get("fused") or group.get("capturable"))
    return _laid_out_as(parameter, state) if torch.is_tensor(state) and not stays else state


def _digest(document: str, tensors: Mapping[str, torch.Tensor]) -> str:
    digest = hashlib.sha256(document.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(json.dumps([name, str(tensor.dtype), list(tensor.shape)]).encode())
        flat = tensor.detach().cpu().contiguous().view(-1)
        digest.update(flat.view(torch.uint8).numpy().data if flat.numel() else b"")
    return digest.hexdigest()


def _flatten(value: Any, tensors: dict[str, torch.Tensor]) -> Any:
    """As JSON in which each object is a tag, because JSON has no tuples or integer keys."""
    if isinstance(value, torch.Tensor) and value.is_sparse:
        # Coalescing would add its elements in another order than an undisturbed run does.
        return {"sparse": _flatten([*private_api.sparse_parts(value), list(value.shape)], tensors)}
    if isinstance(value, torch.Tensor):
        tensors[name := f"{_PREFIX}{len(tensors)}"] = value
        return {"tensor": name}
    if isinstance(value, dict):
        pairs = [[key, _flatten(item, tensors)] for key, item in value.items()]
        return {"counter" if isinstance(value, Counter) else "dict": pairs}
    if isinstance(value, list | tuple):
        items = [_flatten(item, tensors) for item in value]
        return {"tuple": items} if isinstance(value, tuple) else items
    return value


def _unflatten(value: Any, tensors: Mapping[str, torch.Tensor]) -> Any:
    if isinstance(value, list):
        return [_unflatten(item, tensors) for item in value]
    if isinstance(value, int) and value.bit_length() > 63:
        raise ValueError("a number is out of range")
    if not isinstance(value, dict):
        return value
    ((tag, content),) = value.items()
    if tag == "tensor":
        return tensors[content].clone()  # Off the file's memory map.
    items = _unflatten(content, tensors)
    if tag == "sparse":
        return torch.sparse_coo_tensor(*items, check_invariants=True)
    if tag == "tuple":
        return tuple(items)
    if not all(isinstance(key, str | int) for key, _ in items):
        raise TypeError("a key is neither a string nor an integer")
    return (Counter if tag == "counter" else dict)(dict(items))
