"""Writes bundles. The one module of the client that imports a framework, and only when called."""

import inspect
import io
import warnings
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch

from outboard._client.files import FilePath
from outboard._client.outputs import replacing
from outboard.errors import InvalidArgumentError, InvalidModelError
from outboard.pytorch import bundle
from outboard.pytorch._formats import exported_format
from outboard.wire.structures import batch_axes, leaves, plain, rebuild


def export(module: Any, example: Any, path: FilePath, dynamic_shapes: Any) -> None:
    if not isinstance(module, torch.nn.Module):
        raise InvalidArgumentError(f"expected a torch.nn.Module, not a {type(module).__name__}")
    both_modes = exported_format(path) == "bundle"
    given = _arguments(module, example)
    inputs, shapes = _as_tensors(given, module), dynamic_shapes or None
    if dynamic_shapes is None:
        inputs, shapes = _with_dynamic_batch(inputs)
    modes = {part: part.training for part in module.modules()}
    pinned = [part for part in modes if not part.training] if module.training else []

    def program(training: bool) -> bundle.Program:
        module.train(training)
        for part in pinned:
            part.training = False
        return _trace(module, inputs, shapes)

    with ExitStack() as stack:
        for part, training in modes.items():
            stack.callback(setattr, part, "training", training)
        # The file takes and gives plain structures, since a class would need its library to load.
        stack.enter_context(
            module.register_forward_pre_hook(
                lambda _, *flat: rebuild(flat, given), prepend=True, with_kwargs=True
            )
        )
        stack.enter_context(
            module.register_forward_hook(lambda _, __, result: plain(result, _unless_cache))
        )
        with replacing(path) as file:
            if both_modes:
                bundle.write(file, program, _serialize)
            else:
                file.write(_serialize(program(False)))


def _serialize(program: bundle.Program) -> memoryview:
    torch.export.save(program, saved := io.BytesIO())  # It seeks, and aborts on a full disk.
    return saved.getbuffer()


def _arguments(module: torch.nn.Module, example: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if not isinstance(example, Mapping):
        return example if type(example) is tuple else (example,), {}
    parameters = inspect.signature(module.forward).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    if not takes_any and parameters.keys().isdisjoint(example):  # The dict is itself the argument.
        return (example,), {}
    # In the signature's order, which is what inputs that are sent with no names will follow.
    return (), {name: example[name] for name in (*parameters, *example) if name in example}


def _as_tensors(given: Any, module: torch.nn.Module) -> Any:
    float_types = {each.dtype for each in module.parameters() if each.is_floating_point()}
    seen: set[int] = set()

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray):
            narrowed = leaf.dtype.name == "float64" and len(float_types) == 1  # NumPy's default.
            native = np.array(leaf, leaf.dtype.newbyteorder("="), order="C")
            return torch.tensor(native, dtype=next(iter(float_types)) if narrowed else None)
        if torch.is_tensor(leaf) and id(leaf) in seen:
            return leaf.clone()  # Or the graph would read one input in place of both.
        seen.add(id(leaf))
        return leaf

    return plain(given, convert)


def _with_dynamic_batch(inputs: Any) -> tuple[Any, Any]:
    tensors = [leaf for _, leaf in leaves(inputs) if torch.is_tensor(leaf)]
    axes = dict(zip(map(id, tensors), batch_axes([each.shape for each in tensors]), strict=True))
    shapes = torch.export.ShapesCollection()

    def convert(leaf: Any) -> Any:
        if (axis := axes.get(id(leaf))) is None:
            return leaf
        # Export fixes a size of 1. The copy also keeps a view's whole base out of the file.
        copied = torch.cat([leaf.detach()] * (2 if len(leaf) == 1 and not axis else 1))
        # A later axis may be as long as the batch by chance, so the module decides.
        shapes[copied] = {axis: torch.export.Dim.AUTO if axis else torch.export.Dim.DYNAMIC}
        return copied

    return plain(inputs, convert), shapes


def _trace(module: torch.nn.Module, inputs: Any, shapes: Any) -> Any:
    args, kwargs = inputs
    try:
        return torch.export.export(module, args, kwargs, dynamic_shapes=shapes)
    except Exception as error:
        cause = " ".join(str(error).split())[:600] or repr(error)
        mode = "train" if module.training else "eval"
        raise InvalidModelError(f"torch.export fails in {mode} mode: {cause}") from error


def _unless_cache(leaf: Any) -> Any:
    """Hugging Face's decoders return their attention cache, which no graph can."""
    if type(leaf).__module__ != "transformers.cache_utils":
        return leaf
    warnings.warn(f"the {type(leaf).__name__} is left out of the model's outputs", stacklevel=1)
    return None
