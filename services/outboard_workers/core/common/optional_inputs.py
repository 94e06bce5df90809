"""Inputs that a call may leave out, and patterns such as ``images_*`` that stand for any number."""

import re
from collections.abc import Sequence
from itertools import count

from outboard.v1.tensor_pb2 import TensorSpec

# Matching two wildcards takes time that grows with the square of a name's length.
_LONGEST_MATCH = 256


def expected_inputs(specs: Sequence[TensorSpec], names: Sequence[str]) -> Sequence[TensorSpec]:
    """The specs that a call with tensors of these names has to fill. "" is an unnamed tensor."""
    if not any(spec.optional for spec in specs):
        return specs
    owners = {name: found[0] for name in names if name and (found := find_input(specs, name))}
    expected: list[TensorSpec] = []

    def next_is_unnamed() -> bool:
        return len(expected) < len(names) and not names[len(expected)]

    for spec in specs:
        if not is_pattern(spec):
            if not spec.optional or spec.name in owners or next_is_unnamed():
                expected.append(spec)
            continue
        expected += (_renamed(spec, name) for name, owner in owners.items() if owner is spec)
        numbered = (spec.name.replace("*", str(number)) for number in count())
        taken = {*owners, *(each.name for each in specs)}
        while next_is_unnamed():
            expected.append(_renamed(spec, next(name for name in numbered if name not in taken)))
    if len(expected) < len(names):  # For the error, which lists the inputs.
        return specs
    return expected


def find_input(specs: Sequence[TensorSpec], name: str) -> tuple[TensorSpec, Sequence[str]] | None:
    """The spec of this name, or else the longest pattern that fits, and what each * stands for."""
    if exact := next((spec for spec in specs if spec.name == name and "*" not in name), None):
        return exact, ()
    patterns = (spec for spec in specs if "*" in spec.name and len(name) <= _LONGEST_MATCH)
    for spec in sorted(patterns, key=lambda spec: -len(spec.name)):
        if match := re.fullmatch("(.+?)".join(map(re.escape, spec.name.split("*"))), name, re.S):
            return spec, match.groups()
    return None


def is_pattern(spec: TensorSpec) -> bool:
    return spec.optional and "*" in spec.name


def _renamed(spec: TensorSpec, name: str) -> TensorSpec:
    return TensorSpec(name=name, dtype=spec.dtype, shape=spec.shape, unknown_rank=spec.unknown_rank)
