"""TensorFlow's raw ops by name. A call's results are typed before it runs, so it can be queued."""

import difflib
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import tensorflow as tf
from google.protobuf.struct_pb2 import Value

from outboard.errors import InvalidArgumentError, UnsupportedError
from outboard.v1 import tensor_pb2 as pb
from outboard.wire.tensors import DataTypeCode, dtype_name
from outboard_workers.core.common.inputs import listing
from outboard_workers.core.runtime.context import Context
from outboard_workers.core.runtime.operations import failing_as
from outboard_workers.tensorflow.base import private_api
from outboard_workers.tensorflow.base.arrays import EagerTensor, code_of, describe
from outboard_workers.tensorflow.base.errors import op_failure
from outboard_workers.tensorflow.base.tensors import Operand, operand
from outboard_workers.tensorflow.graphdef import unsafe_ops

MAX_RESULTS = 10_000  # Limit: Results of one op (INVALID_ARGUMENT)
_UNCHECKED = ("LSTMBlockCell", "LSTMBlockCellGrad")
_OPAQUE_TYPES = (tf.resource.as_datatype_enum, tf.variant.as_datatype_enum)


@cache
def offered() -> list[str]:
    return sorted(n for n in dir(tf.raw_ops) if private_api.op_definition(n) and not _objection(n))


def signature(name: str) -> str:
    """Such as "Cast(x: SrcT; DstT: type, Truncate: bool = False) -> y: DstT"."""
    op = private_api.op_definition(name)

    def tensors(args: Sequence[Any]) -> str:
        return ", ".join(
            f"{arg.name}: {arg.type_attr or arg.type_list_attr or tf.as_dtype(arg.type).name}"
            + ("[]" if _is_list(arg) else "")
            for arg in args
        )

    attributes = ", ".join(
        f"{attr.name}: {attr.type}" + (" = ..." if attr.HasField("default_value") else "")
        for attr in _free_attributes(op).values()
    )
    arguments = "; ".join(filter(None, (tensors(op.input_arg), attributes)))
    return f"{name}({arguments}) -> {tensors(op.output_arg) or 'nothing'}"


def plain(value: Value) -> Any:
    kind = value.WhichOneof("kind")
    if kind == "list_value":
        return [plain(item) for item in value.list_value.values]
    return getattr(value, kind) if kind in ("number_value", "string_value", "bool_value") else None


class Call:
    """An op with its operands and attributes, checked against its definition."""

    def __init__(
        self,
        name: str,
        inputs: Sequence[pb.Tensor],
        attributes: Mapping[str, Any],
        context: Context,
    ) -> None:
        self._op = _find(name)
        self._groups = _group(self._op, inputs)
        #: The attributes that were given, and those that the operands imply.
        self._bound = _read_attributes(self._op, attributes)
        with failing_as(UnsupportedError, "TensorFlow has no such type"):
            self.operands = self._take_operands(context)
        self.results = [
            describe(f"{arg.name}:{index}" if _is_list(arg) else arg.name, dtype, None)
            for arg in self._op.output_arg
            for index, dtype in enumerate(self._types_of(arg))
        ]

    def run(self, tensors: Sequence[EagerTensor], device: str) -> list[EagerTensor]:
        try:
            return private_api.execute(
                self._op.name, device, tensors, self._bound, len(self.results)
            )
        except (tf.errors.OpError, TypeError, ValueError, OverflowError) as error:
            raise op_failure(error, self._op.name) from None

    def _take_operands(self, context: Context) -> list[Operand]:
        """Typed tensors go first, so that plain numbers can take their types."""
        pairs = [(a, t) for a, g in zip(self._op.input_arg, self._groups, strict=True) for t in g]
        taken: dict[int, Operand] = {}
        for index in sorted(range(len(pairs)), key=lambda index: _is_untyped(pairs[index][1])):
            arg, tensor = pairs[index]
            known = arg.type or self._bound.get(arg.type_attr)
            wanted = code_of(known) if known else self._natural_type(arg, tensor)
            taken[index] = operand(
                tensor, context, f"input {arg.name!r} of {self._op.name}", wanted
            )
            if arg.type_attr:
                self._bound[arg.type_attr] = _tensorflow_type(taken[index].dtype)
        operands = [taken[index] for index in range(len(pairs))]
        for arg in filter(_is_list, self._op.input_arg):
            types = [each.dtype for (a, _), each in zip(pairs, operands, strict=True) if a == arg]
            if arg.number_attr:
                self._bound[arg.number_attr] = len(types)
            else:
                self._bound[arg.type_list_attr] = list(map(_tensorflow_type, types))
        return operands

    def _natural_type(self, arg: Any, tensor: pb.Tensor) -> DataTypeCode:
        """As tf.constant types Python's numbers, within what the op allows."""
        if not _is_untyped(tensor):
            return pb.DATA_TYPE_UNSPECIFIED
        if tensor.dtype not in (pb.DATA_TYPE_UNSPECIFIED, pb.DATA_TYPE_FLOAT64, pb.DATA_TYPE_INT64):
            return tensor.dtype
        attr = next((a for a in self._op.attr if a.name == arg.type_attr), None)
        allowed = attr.allowed_values.list.type if attr else ()
        integers = [tf.int32, tf.int64]
        choices = [*integers, tf.float32] if tensor.dtype == pb.DATA_TYPE_INT64 else [tf.float32]
        fitting = (t for t in (*choices, *integers) if t.as_datatype_enum in allowed)
        return code_of(next(fitting, choices[0]))

    def _types_of(self, arg: Any) -> list[Any]:
        if arg.type_list_attr:
            return list(self._value_of(arg.type_list_attr))
        count = self._value_of(arg.number_attr) if arg.number_attr else 1
        if count > MAX_RESULTS:
            raise InvalidArgumentError(f"an op gives at most {MAX_RESULTS} results, not {count}")
        return [arg.type or self._value_of(arg.type_attr)] * int(count)

    def _value_of(self, name: str) -> Any:
        if name in self._bound:
            return self._bound[name]
        attr = next(attr for attr in self._op.attr if attr.name == name)
        if not attr.HasField("default_value"):
            raise InvalidArgumentError(f"{self._op.name} needs at least one tensor in each list")
        default = attr.default_value
        single = {"int": default.i, "type": default.type}
        return self._bound.setdefault(name, single.get(attr.type, list(default.list.type)))


def _find(name: str) -> Any:
    op = private_api.op_definition(name) if name.isidentifier() else None
    if op and (objection := _objection(name)):
        raise UnsupportedError(f"{name} is not offered, because it {objection}", {"op": name})
    if not (op and hasattr(tf.raw_ops, name)):
        close = difflib.get_close_matches(name[:100], offered(), 3)
        advice = f"; the nearest are {listing(close)}" if close else ""
        raise InvalidArgumentError(f"TensorFlow has no op {name!r}{advice}")
    return op


@cache
def _objection(name: str) -> str:
    op = private_api.op_definition(name)
    if hazard := unsafe_ops.possible_hazard(name):
        return hazard
    # A staging area is found by its shared name, and reading an empty one never returns.
    if any(attr.name == "shared_name" for attr in op.attr) or any(
        arg.is_ref or arg.type in _OPAQUE_TYPES for arg in (*op.input_arg, *op.output_arg)
    ):
        return "works on a resource, and not on plain tensors"
    if name in _UNCHECKED:
        return "ends the process when a shape is wrong"
    if any("func" in attr.type or "tensor" in attr.type for attr in op.attr):
        return "takes a function or a tensor as an attribute"
    return ""


def _group(op: Any, inputs: Sequence[pb.Tensor]) -> list[list[pb.Tensor]]:
    """The tensors of each of the op's inputs."""
    names, lists = [arg.name for arg in op.input_arg], list(filter(_is_list, op.input_arg))
    if any(tensor.name for tensor in inputs):
        groups = [[tensor for tensor in inputs if tensor.name == name] for name in names]
    elif len(lists) > 1:
        raise InvalidArgumentError(f"{op.name} takes several lists, so name its inputs")
    else:
        remaining, spare = list(inputs), max(len(inputs) - len(names) + 1, 0)
        groups = []
        for arg in op.input_arg:
            count = spare if _is_list(arg) else 1
            groups.append(remaining[:count])
            del remaining[:count]
    fits = all(_is_list(a) or len(g) == 1 for a, g in zip(op.input_arg, groups, strict=True))
    if not fits or sum(map(len, groups)) != len(inputs):
        raise InvalidArgumentError(f"the inputs do not match {signature(op.name)}")
    return groups


def _free_attributes(op: Any) -> dict[str, Any]:
    """Those that the inputs do not imply."""
    implied = {n for a in op.input_arg for n in (a.type_attr, a.type_list_attr, a.number_attr)}
    return {attr.name: attr for attr in op.attr if attr.name not in implied}


def _read_attributes(op: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    free = _free_attributes(op)
    required = {name for name, attr in free.items() if not attr.HasField("default_value")}
    for problem, names in (("takes no", given.keys() - free), ("needs", required - given.keys())):
        if names:
            raise InvalidArgumentError(
                f"{op.name} {problem} attribute {min(names)!r}; it is {signature(op.name)}"
            )
    attributes = {}
    for name, value in given.items():
        with failing_as(InvalidArgumentError, f"attribute {name!r} must be {free[name].type}"):
            attributes[name] = _convert(value, free[name].type)
    return attributes


def _convert(value: Any, kind: str) -> Any:
    if kind.startswith("list(") and isinstance(value, list):
        return [_convert(item, kind[5:-1]) for item in value]
    if kind == "shape":
        return (
            None if value is None else [n if n >= 0 else None for n in _convert(value, "list(int)")]
        )
    if kind == "type" and isinstance(value, str):
        return tf.as_dtype(value).as_datatype_enum
    if kind == "int" and isinstance(value, float) and value.is_integer():
        return int(value)
    if type(value) is {"float": float, "bool": bool, "string": str}.get(kind):
        return value
    raise ValueError(f"{value!r} is not")


def _is_list(arg: Any) -> bool:
    return bool(arg.number_attr or arg.type_list_attr)


def _is_untyped(tensor: pb.Tensor) -> bool:
    return tensor.convert or not (tensor.dtype or tensor.HasField("handle"))


def _tensorflow_type(code: DataTypeCode) -> int:
    return int(tf.as_dtype(dtype_name(code)).as_datatype_enum)
