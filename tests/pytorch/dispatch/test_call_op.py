import numpy as np
import pytest
import torch

import outboard
from tests.support import fails

X = torch.arange(6.0).reshape(2, 3)


def download(value):
    if isinstance(value, outboard.Tensor | torch.Tensor):
        array = value.numpy()
        return array.dtype, array.tolist()
    return [download(each) for each in value] if isinstance(value, tuple | list) else value


@pytest.mark.parametrize(
    ("name", "args", "kwargs", "expected"),
    [
        ("add", (X, X), {"alpha": 2}, 3 * X),
        ("aten::mul.Scalar", (X, 1j), {}, X * 1j),
        ("aten.sub.Tensor", (X, 1), {}, X - 1),
        ("sum", (X, 0), {"dtype": "float64"}, X.double().sum(0)),
        ("max", (X, 1), {}, X.max(1)),
        ("cat", ([X, X],), {"dim": 1}, torch.cat([X, X], 1)),
        ("split", (X, 2, 1), {}, X.split(2, 1)),
        ("index", (X, [None, torch.tensor([2, 0])]), {}, X[:, [2, 0]]),
        ("div", (X, 4), {"rounding_mode": "floor"}, (X / 4).floor()),
        (
            "zeros",
            ([2],),
            {"dtype": np.dtype("int8"), "device": "cpu", "layout": "strided"},
            torch.zeros(2, dtype=torch.int8),
        ),
        ("t", (X,), {}, X.T),
        ("to_sparse", (X,), {}, X),
        ("equal", (X, X), {}, True),
        ("item", (X[1, 1],), {}, 4.0),
    ],
)
def test_results_equal_pytorchs(ob, name, args, kwargs, expected):
    assert download(ob.pytorch.op(name, *args, **kwargs)) == download(expected)


def test_gradients_flow_through_ops(ob):
    op, x = ob.pytorch.op, ob.pytorch.place([1.0, 2.0], requires_grad=True)
    assert ob.pytorch.grad(x) is None
    ob.pytorch.backward(op("sum", op("mul", x, x)))
    assert ob.pytorch.grad(x).tolist() == [2, 4]
    stale = op("sum", op("mul", x, x))
    x.view(0, 1).fill(5)
    with fails("EXECUTION_FAILED", "modified by an inplace operation"):
        ob.pytorch.backward(stale)


def test_views_and_in_place_results_share_their_arguments_memory(ob):
    x = ob.pytorch.tensor(X)
    turned, same = ob.pytorch.op("t", x), ob.pytorch.op("add_", x, 1)
    assert ob.pytorch.memory().live_bytes == X.nbytes
    assert turned.numpy().tolist() == (X + 1).T.tolist()
    turned.copy_from(X.T)
    assert same.numpy().tolist() == X.tolist()
    x.deallocate()
    assert ob.pytorch.memory().live_handles == 0


def test_schemas_can_be_looked_up(ob):
    (op,) = ob.pytorch.ops("add.Tensor")
    assert op.schema == str(torch.ops.aten.add.Tensor._schema)
    assert [(a.name, a.keyword_only) for a in op.arguments][1:] == [
        ("other", False),
        ("alpha", True),
    ]
    everything = ob.pytorch.ops()
    assert len(everything) > 2500
    assert not any(word in op.schema for op in everything for word in ("Storage", "filename"))


@pytest.mark.parametrize(
    "name",
    [
        "from_file",
        "aten::save",
        "_print",
        "set_",
        "set_data",
        "resize_",
        "_unsafe_view",
        "record_stream",
    ],
)
def test_ops_that_reach_files_or_raw_storage_are_refused(ob, name):
    with fails("UNSUPPORTED", "files or raw memory"):
        ob.pytorch.op(name, X)


def test_mistakes_are_named(ob):
    with fails("INVALID_ARGUMENT", "nearest are.*softmax"):
        ob.pytorch.op("sofmax", X)
    with fails("INVALID_ARGUMENT", r"aten::relu\(Tensor self\)"):
        ob.pytorch.op("relu", X, 2)
    with fails("EXECUTION_FAILED", "cannot be multiplied"):
        ob.pytorch.op("mm", X, X)
    with fails("DEVICE_NOT_FOUND"):
        ob.pytorch.op("ones", [1], device="cuda:99")
