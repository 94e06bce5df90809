"""Reads from a TensorFlow graph how closely to check it, and what inputs exercise it."""

import math
from collections.abc import Sequence

import tensorflow as tf

from outboard.v1.tensor_pb2 import TensorSpec
from outboard_workers.core.runtime.agreement import tolerance_for
from outboard_workers.core.runtime.trials import Traits
from outboard_workers.tensorflow.graphdef.rewrites import NodeDef, node_of

_BRANCHING = ("If", "StatelessIf", "Case", "StatelessCase", "Switch")
_COMPARISONS = ("Equal", "NotEqual", "Greater", "GreaterEqual", "Less", "LessEqual")
_NUMBERS = (tf.float32, tf.float64, tf.int32, tf.int64)
_MOST_THRESHOLDS = 3


def traits_of(nodes: Sequence[NodeDef], inputs: Sequence[TensorSpec]) -> Traits:
    """Values are not followed through functions, so any input may decide any branch."""
    names = [spec.name for spec in inputs]
    branches = any(node.op in _BRANCHING for node in nodes)
    return Traits(
        _tolerance(nodes),
        thresholds=dict.fromkeys(names, _thresholds(nodes)),
        deciding=names if branches else (),
    )


def _tolerance(nodes: Sequence[NodeDef]) -> float:
    if any(node.op.startswith(("FakeQuant", "QuantizeAndDequantize")) for node in nodes):
        return math.inf  # The converter makes such a model a quantized one.
    types = {node.attr[key].type for node in nodes for key in ("T", "DstT") if key in node.attr}
    return tolerance_for(tf.as_dtype(each).name for each in types if each)


def _thresholds(nodes: Sequence[NodeDef]) -> list[float]:
    compared = {node_of(name) for node in nodes if node.op in _COMPARISONS for name in node.input}
    constants = (n.attr["value"].tensor for n in nodes if n.op == "Const" and n.name in compared)
    scalars = (each for each in constants if not each.tensor_shape.dim and each.dtype in _NUMBERS)
    numbers = dict.fromkeys(float(tf.make_ndarray(each)) for each in scalars)
    return [each for each in numbers if 0 < abs(each) < 2**31][:_MOST_THRESHOLDS]
