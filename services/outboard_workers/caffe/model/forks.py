"""Tells the unknown fields that could change a net's results from those that cannot."""

from collections.abc import Iterator

from google.protobuf.message import Message

from outboard.caffe.v1.schema_pb2 import NetParameter
from outboard_workers.caffe.layers.base import LayerType, UnknownType
from outboard_workers.caffe.messages import formats
from outboard_workers.caffe.messages.problems import Severity
from outboard_workers.caffe.messages.reflection import Suggest, walk
from outboard_workers.caffe.messages.unknown import Unknown, unknown_fields

# NVCaffe's and Intel's choices of kernel, precision and logging. Here all is float32. On the net,
# most have "default_" in front.
_HARMLESS = {
    "backward_math",
    "backward_type",
    "bn_stats_batch_size",
    "conv_algos_override",
    "cudnn_convolution_algo_seeker",
    "cudnn_math_override",
    "debug",
    "engine",
    "forward_math",
    "forward_type",
    "global_grad_scale",
    "global_grad_scale_adaptive",
    "reduce_buckets",
}
_RULES = ("include", "exclude")


def net_findings(net: NetParameter, suggest: Suggest) -> Iterator[tuple[Severity, str]]:
    for path, part in (((), net), (("state",), net.state)):
        for unknown in unknown_fields(part):
            yield _finding(path, part, unknown, suggest, is_read=True)


def layer_findings(
    behaviour: LayerType, is_binary: bool, suggest: Suggest
) -> Iterator[tuple[Severity, str]]:
    """Only the layer itself, its rules and its own settings are read on the way forward."""
    computes = not (behaviour.is_input or isinstance(behaviour, UnknownType))
    for path, part in walk(behaviour.layer):
        is_own = not path or (path[0] == behaviour.settings_field and "filler" not in path[-1])
        for unknown in unknown_fields(part):
            is_rule = bool(path) and path[0] in _RULES
            yield _finding(path, part, unknown, suggest, is_read=is_rule or (computes and is_own))
    if is_binary and behaviour.settings is not None:
        yield from ((Severity.BLOCKER, clash) for clash in formats.clashes(behaviour.settings))


def _finding(
    path: tuple[str, ...], part: Message, unknown: Unknown, suggest: Suggest, is_read: bool
) -> tuple[Severity, str]:
    fields, name = part.DESCRIPTOR.fields_by_name, ".".join((*path, unknown.name))
    if unknown.name in fields:
        what = f"unknown value in {'.'.join((*path, unknown.text))}"
    else:
        what = f"unknown field {name}{suggest(unknown.name, fields)}"
    if is_read and unknown.name.removeprefix("default_") not in _HARMLESS:
        return Severity.BLOCKER, f"{what}, which could change the result"
    return Severity.WARNING, f"{what}, which is kept and has no effect here"
