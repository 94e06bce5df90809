"""CallOp reaches thousands of kernels. Each gets arguments of its types, with wrong values."""

import re
from random import Random

import numpy as np
import pytest

from outboard.wire import tensors
from tests.hostile.rpcs import scripts
from tests.hostile.rpcs.trial import Trial
from tests.support import SEED, SOAK

_SHAPES = [
    (),
    (0,),
    (1,),
    (2,),
    (3,),
    (2, 3),
    (3, 3),
    (2, 0),
    (1, 2, 3),
    (1, 2, 3, 3),
    (1, 2, 2, 2, 2),
]
#: PyTorch's own helpers, which trust their callers. The manual says that they can crash.
_UNCHECKED = re.compile(r"^aten::(_[^_]|.*_backward)")
_INTEGERS = [0, 0, 1, 1, 1, 2, 2, 3, -1, -3, 100]


def _tensor(random, dtype, shape):
    if shape is None or random.random() < 0.4:
        shape = random.choice(_SHAPES)
    dtype = tensors.numpy_dtype(tensors.dtype_named(dtype))
    value = b"a" if dtype.hasobject else np.int64(random.choice(_INTEGERS)).astype(dtype)
    return scripts.tensor(np.full(shape, value, dtype))


def _aten_value(random, name, kind, shape):
    outer, _, inner = kind.removesuffix("]").partition("[")
    if outer == "Optional":
        return {} if random.random() < 0.5 else _aten_value(random, name, inner, shape)
    if outer == "List":
        count = random.choice([0, 1, 2, 2, 3])
        return {"list": {"values": [_aten_value(random, name, inner, shape) for _ in range(count)]}}
    if kind == "Tensor":
        whole = re.search("ind|idx|offset|target|length|size|pivot|count", name)
        dtype = random.choice(["int64" if whole else "float32"] * 8 + ["int64", "bool"])
        return {"tensor": _tensor(random, dtype, shape)}
    return {
        "bool": {"boolean": random.random() < 0.5},
        "str": {"text": random.choice(["", "none", "sum", "mean", "constant", "L"])},
        "ScalarType": {"text": random.choice(["float32", "int64", "bool", "qint8", "complex64"])},
        "Layout": {"text": random.choice(["strided", "sparse_coo", "sparse_csr"])},
        "MemoryFormat": {"text": random.choice(["contiguous_format", "channels_last"])},
        "Device": {"text": "cpu"},
    }.get(kind, {"integer": random.choice(_INTEGERS)})


def _aten_call(random, op):
    shape = random.choice(_SHAPES)
    given = [each for each in op.arguments if not each.has_default or random.random() < 0.4]
    return {
        "kwargs": {each.name: _aten_value(random, each.name, each.type, shape) for each in given}
    }


def _raw_op_call(random, op):
    operands, _, attributes = re.fullmatch(r"\w+\((.*)\) -> .*", op.signature)[1].partition("; ")
    if re.search(r": (int|type|shape|list)\b| = ", operands):  # It has only attributes.
        operands, attributes = "", operands
    shape, inputs, settings = random.choice(_SHAPES), [], {}
    for name, kind, has_default in re.findall(r"(\w+): ([\w()\[\]]+)( =)?", attributes):
        integers = random.choices(_INTEGERS, k=random.choice([0, 2, 4, 4, 5]))
        value = {
            "type": random.choice(["float32", "int32"]),
            "list(type)": ["float32"],
            "string": random.choice(["", "SAME", "VALID"]),
            "bool": random.random() < 0.5,
        }.get(kind, integers if kind.startswith(("list", "shape")) else random.choice(_INTEGERS))
        if not has_default or (kind != "string" and random.random() < 0.3):
            settings[name] = value
    for name, kind, is_list in re.findall(r"(\w+): (\w+)(\[\])?", operands):
        for _ in range(random.choice([1, 2]) if is_list else 1):
            inputs.append(_tensor(random, "string" if kind == "string" else "float64", shape))
            inputs[-1].name, inputs[-1].convert = name, True  # The worker picks the type.
    return {"inputs": inputs, "attributes": settings}


@pytest.mark.parametrize(
    ("worker", "call"), [("pytorch", _aten_call), ("tensorflow", _raw_op_call)]
)
def test_wrong_values_for_each_op(stages, worker, call):
    with Trial(stages(worker), scripts.core) as trial:
        listed = trial.scene.ask("ListOps").responses[0].ops
        ops = [op for op in listed if not _UNCHECKED.search(op.name)]
        for op in ops if SOAK else Random(SEED).sample(ops, 150):
            worked = False
            for number in range(4):
                fields = call(Random(f"{SEED} {op.name} {number}"), op)
                request = trial.scene.request("CallOp", name=op.name, **fields)
                worked |= bool(trial.attempt(request, depth=0 if worked else 1))
    assert trial.outcomes["OK"] > trial.outcomes.total() / 10
