"""The element types that a framework lacks, and those that it must compute in a wider one."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import numpy as np
import onnx
from onnx import TensorProto, helper

from outboard_workers.interchange.graph import Node
from outboard_workers.interchange.subgraphs import Rewrite, Writer
from outboard_workers.interchange.translation import Specs

Types: TypeAlias = Mapping[str, onnx.TypeProto]

FLOAT8 = frozenset({"float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"})
#: Each holds all the values of the narrower one. A uint64 keeps only its bits.
_WIDER = {
    **dict.fromkeys(("bfloat16", "float16", *FLOAT8), TensorProto.FLOAT),
    **dict.fromkeys(("bool", "int8", "int16", "uint8", "uint16"), TensorProto.INT32),
    **dict.fromkeys(("uint32", "uint64"), TensorProto.INT64),
}
_MOVING = frozenset(
    {"Compress", "Concat", "DepthToSpace", "Expand", "Gather", "GatherElements", "GatherND"}
    | {"Pad", "Slice", "SpaceToDepth", "Split", "Tile"}
)
#: On integers these give the same bits, with a sign or without.
_WRAPPING = frozenset(
    {"Add", "BitwiseAnd", "BitwiseNot", "BitwiseOr", "BitwiseXor", "CumProd", "CumSum", "Einsum"}
    | {"Equal", "MatMul", "Mul", "Neg", "NonZero", "ReduceProd", "ReduceSum", "ReduceSumSquare"}
    | {"Sub", "Sum", "Trilu", "Where"}
)
#: These only compare their inputs, and choose among them.
_ORDERING = frozenset(
    {"ArgMax", "ArgMin", "Clip", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Max", "Min"}
    | {"ReduceMax", "ReduceMin", "TopK", "Unique"}
)
_OTHER_ARITHMETIC = frozenset(
    {"Abs", "Conv", "ConvTranspose", "Div", "Erf", "Gemm", "IsInf", "IsNaN", "Mod", "Pow"}
    | {"PRelu", "Range", "ReduceL1", "ReduceL2", "ReduceMean", "Relu", "ScatterElements"}
    | {"ScatterND", "Sign", "Softmax", "LogSoftmax", "Tanh"}
)
_ARITHMETIC = _WRAPPING | _ORDERING | _OTHER_ARITHMETIC
#: Their powers, sums or coordinates need more than 16 bits, though their results do not.
_IN_FLOAT32 = frozenset(
    {"DeformConv", "Det", "GlobalLpPool", "GridSample", "LpPool", "MeanVarianceNormalization"}
    | {"RoiAlign"}
)
#: Frameworks add or sort to do these, and do neither with truth values.
_NUMBERS_ONLY = frozenset({"ScatterElements", "ScatterND", "Unique"})
#: These may read a packed weight, which is widened before it reaches the framework.
_UNPACKING = ("DequantizeLinear",)


@dataclass(frozen=True)
class ElementTypes:
    """A framework's, by their NumPy names."""

    held: frozenset[str]
    #: Arithmetic on these is done in a wider type.
    computed_wider: frozenset[str]
    #: So is all indexing and joining of these.
    moved_wider: frozenset[str]

    def obstacles(self, node: Node, types: Types) -> Iterator[str]:
        names = dict.fromkeys(_name(types[each]) for each in (*node.inputs, *node.outputs) if each)
        for name in filter(None, names):
            is_left_narrow = name in {*FLOAT8, "uint64"} and node.op in _ARITHMETIC
            is_text = name == "string" and node.op in _ARITHMETIC - {"Equal", "Where"}
            if (name not in self.held and node.op not in _UNPACKING) or is_left_narrow or is_text:
                yield f"on {name}"

    def unfit_port(self, kind: onnx.TypeProto) -> str | None:
        """What a model's input or output is, if it cannot be that."""
        if (form := kind.WhichOneof("value")) not in (None, "tensor_type"):
            return f"of {str(form).replace('_', ' ')}"
        return f"of type {name}" if (name := _name(kind)) and name not in self.held else None

    def widening(self, node: Node, types: Types) -> Rewrite | None:
        if not (narrow := self._narrow_for(node.op)):
            return None
        inputs, outputs = (
            [name if each and (name := _name(types[each])) in narrow else "" for each in side]
            for side in (node.inputs, node.outputs)
        )
        is_typed = all(_name(types[each]) for each in (*node.inputs, *node.outputs) if each)
        return partial(_widen, inputs, outputs) if any(inputs) and is_typed else None

    def _narrow_for(self, op: str) -> frozenset[str]:
        if op in _IN_FLOAT32:
            return frozenset({"bfloat16", "float16"})
        if op not in _ARITHMETIC:
            return self.moved_wider if op in _MOVING else frozenset()
        narrow = self.computed_wider | ({"bool"} if op in _NUMBERS_ONLY else set())
        return narrow - {"uint64"} if op in _OTHER_ARITHMETIC - {"Pow"} else narrow


def has_one_type(node: Node, specs: Specs) -> str | None:
    is_mixed = len({specs[name].dtype for name in node.inputs if specs[name].dtype}) > 1
    return "with inputs of different types" if is_mixed else None


def _widen(inputs: Sequence[str], outputs: Sequence[str], write: Writer, node: Node) -> None:
    """``inputs`` and ``outputs`` have the type of each that is narrow."""

    def in_order(value: str, narrow: str) -> str:
        """With its top bit flipped, an int64 sorts as the uint64 did."""
        if narrow == "uint64" and node.op in _ORDERING:
            return write("Add", value, write.constant(np.iinfo(np.int64).min))
        return value

    operands = [
        in_order(write("Cast", value, to=_WIDER[narrow]), narrow) if narrow else value
        for value, narrow in zip(node.inputs, inputs, strict=True)
    ]
    results = [
        write.name("wide") if narrow else value
        for value, narrow in zip(node.outputs, outputs, strict=True)
    ]
    write(node.op, *operands, outputs=results)
    write.nodes[-1].attribute.extend(node.proto.attribute)
    for wide, value, narrow in zip(results, node.outputs, outputs, strict=True):
        if narrow:
            to = helper.np_dtype_to_tensor_dtype(np.dtype(narrow))
            exact = {"saturate": 0} if narrow in FLOAT8 else {}  # An infinity stays one.
            write("Cast", in_order(wide, narrow), outputs=[value], to=to, **exact)


def _name(kind: onnx.TypeProto) -> str:
    """Empty for what is no tensor of a known type."""
    with suppress(KeyError):
        dtype = helper.tensor_dtype_to_np_dtype(kind.tensor_type.elem_type)
        return "string" if dtype.hasobject else dtype.name
    return ""
