"""The mode that an exported or traced graph was recorded in, from its operators' arguments."""

from collections.abc import Iterable, Mapping
from typing import Any

#: The arguments that turn an operator's training behaviour on, and their values in eval mode.
EVAL_ARGUMENTS = {"train": False, "training": False, "use_input_stats": False, "dropout_p": 0.0}


def mode_of(operator: str, arguments: Mapping[str, Any]) -> bool | None:
    """True for train mode and False for eval mode, if the call would differ in the other."""
    if operator.endswith("no_training"):
        return False
    if isinstance(rate := arguments.get("dropout_p"), float) and rate:
        return True
    if any(arguments.get(name, True) in (0, None) for name in ("p", "dropout", "running_mean")):
        return None
    flags = (arguments.get(name) for name in EVAL_ARGUMENTS)
    return next((flag for flag in flags if isinstance(flag, bool)), None)


def combined(modes: Iterable[bool | None]) -> bool | None:
    """A graph for training may hold some layers in eval mode, but not the other way round."""
    return max((mode for mode in modes if mode is not None), default=None)
