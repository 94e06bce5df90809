"""Judges nodes by a user's description of an accelerator."""

import json
from collections import defaultdict
from collections.abc import Iterator
from difflib import get_close_matches
from pathlib import Path

from google.protobuf import json_format

from outboard.errors import InvalidArgumentError
from outboard.tflite.v1.partition_pb2 import Rule, Rules
from outboard.wire.text import decode_text, peek_text
from outboard_workers.core.common.settings_files import JSON_ERRORS, check_settings_size, parse_toml
from outboard_workers.litert.formats import op_names
from outboard_workers.litert.formats.graph import OMITTED
from outboard_workers.litert.formats.model_file import Subgraph


def read(path: Path) -> Rules:
    try:
        check_settings_size(path.stat().st_size)
        is_json = peek_text(content := path.read_bytes()).lstrip().startswith("{")
        fields = json.loads(decode_text(content)) if is_json else parse_toml(content)
        return json_format.ParseDict(fields, Rules())
    except JSON_ERRORS as error:
        raise InvalidArgumentError(
            f"the rules file is not valid TOML or JSON rules: {error}"
        ) from None


def op_named(name: str) -> str:
    """The op as the worker spells it. A misspelt one would quietly match nothing."""
    prefix, colon, custom = name.strip().partition(":")
    if colon and prefix.upper() in ("CUSTOM", "BUILTIN"):
        return f"{prefix.upper()}:{custom}"
    if (upper := name.strip().upper()) in op_names.OPS.values():
        return upper
    near = get_close_matches(upper[:100], op_names.OPS.values())
    raise InvalidArgumentError(
        f"there is no op {name!r}; the nearest are {near}, or write CUSTOM:NAME"
    )


def judge(subgraph: Subgraph, rules: Rules) -> dict[int, str]:
    """The reason for each node that no rule allows."""
    by_op = defaultdict(list)
    for position, rule in enumerate(rules.ops, 1):
        if not rule.op.strip():
            raise InvalidArgumentError(f'rule {position} names no op; add op = "NAME"')
        by_op[op_named(rule.op)].append(rule)
        for dtype in (*rule.dtypes, *rule.constant_dtypes):
            if dtype.lower() not in op_names.TYPES.values():
                raise InvalidArgumentError(
                    f"the rule for {rule.op} names the unknown type {dtype!r}"
                )
    if not by_op:
        raise InvalidArgumentError('the rules name no op; add an [[ops]] table with op = "NAME"')
    reasons = {}
    for node, op in enumerate(subgraph.ops):
        objections = [next(_objections(rule, subgraph, node), "") for rule in by_op.get(op, ())]
        if all(objections):
            reasons[node] = "; or ".join(objections) or f"the rules have no {op}"
    return reasons


def _objections(rule: Rule, subgraph: Subgraph, index: int) -> Iterator[str]:
    node, (_, version) = subgraph.graph.nodes[index], subgraph.codes[index]
    if version < rule.min_version or (rule.HasField("max_version") and version > rule.max_version):
        yield f"version {version} is outside the rule's range"
    for position, number in enumerate(node.inputs):
        if (
            position in rule.constant_inputs
            and number != OMITTED
            and not subgraph.tensors[number].constant
        ):
            yield f"input {position} is not constant"
    for side, numbers in (("input", node.inputs), ("output", node.outputs)):
        for position, number in enumerate(numbers):
            if number == OMITTED:
                continue
            info, dtype, where = (
                subgraph.tensors[number],
                subgraph.types[number],
                f"{side} {position}",
            )
            allowed = [
                each.lower() for each in (rule.constant_dtypes if info.constant else rule.dtypes)
            ]
            if allowed and dtype not in allowed:
                yield f"{where} is {dtype}, not {' or '.join(allowed)}"
            if info.constant:
                continue
            rank = len(info.spec.shape)
            if rank < rule.min_rank or (rule.HasField("max_rank") and rank > rule.max_rank):
                yield f"{where} has rank {rank}, outside the rule's range"
            if rule.static_shapes and -1 in info.spec.shape:
                yield f"{where} has the dynamic shape {list(info.spec.shape)}"
