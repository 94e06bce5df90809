"""Every use of TensorFlow's private Python interfaces."""

from collections.abc import Callable, Sequence
from typing import Any

from tensorflow.python.eager import context
from tensorflow.python.framework import op_def_registry


def devices_are_in_use() -> bool:
    """Whether the first op has fixed the configuration. Every public way to ask would fix it."""
    return bool(context.context()._initialized)


def session_config() -> Any:
    """The ConfigProto that gives a session the same devices as eager ops have."""
    return context.context().config


def op_definition(name: str) -> Any:
    """The OpDef, or None."""
    return op_def_registry.get(name)


def flat_call(function: Any) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """Calls a concrete function on a list of tensors, without binding or checking them."""
    name, captured, count = function.name, function.captured_inputs, len(function.outputs)

    def call(inputs: Sequence[Any]) -> Sequence[Any]:
        outputs: Sequence[Any] = context.context().call_function(name, [*inputs, *captured], count)
        return outputs

    call.function = function  # type: ignore[attr-defined]  # It is registered while it lives.
    return call
