import numpy as np
import tensorflow as tf

from tests.support import fails

A = np.random.default_rng(0).random((4, 6), np.float32)
IMAGE = A.reshape(1, 4, 6, 1)
CALLS = [
    ("MatMul", {"a": A, "b": A}, {"transpose_b": True}),
    ("AddV2", {"x": A.astype(np.float64), "y": 1}, {}),
    ("Sum", {"input": A, "axis": [1]}, {"keep_dims": True}),
    ("Cast", {"x": A}, {"DstT": np.float16}),
    ("ConcatV2", {"values": [A, A], "axis": 1}, {}),
    ("Split", {"axis": 1, "value": A}, {"num_split": 3}),
    ("TopKV2", {"input": A, "k": 2}, {}),
    ("ArgMax", {"input": A, "dimension": 0}, {}),
    (
        "Conv2D",
        {"input": IMAGE, "filter": IMAGE[0, :2, :2, None]},
        {"strides": [1] * 4, "padding": "SAME"},
    ),
    ("LeakyRelu", {"features": -A}, {"alpha": 0.5}),
    ("EnsureShape", {"input": A}, {"shape": [4, 6]}),
    ("IdentityN", {"input": [A, np.int8([1])]}, {}),
    ("StringUpper", {"input": np.array([b"a\0"], object)}, {}),
    ("Range", {"start": 0, "limit": 5, "delta": 2}, {}),
    ("Sqrt", {"x": [4.0]}, {}),
]


def test_ops_equal_tensorflows_now_or_on_a_stream(worker):
    stream = worker.stream("CPU:1")
    for name, inputs, attributes in CALLS:
        wanted = tf.nest.flatten(getattr(tf.raw_ops, name)(**inputs, **attributes))
        for op in (worker.op, stream.op):
            got = tf.nest.flatten(op(name, *inputs.values(), **attributes))
            assert [each.dtype for each in got] == [each.dtype.name for each in wanted], name
            for ours, theirs in zip(got, wanted, strict=True):
                np.testing.assert_array_equal(ours.numpy(), theirs.numpy(), name, strict=True)


def test_inputs_go_by_name_too(worker):
    indices, data = [np.int32([1]), np.int32([0])], [np.float32([7]), np.float32([8])]
    stitched = worker.op("DynamicStitch", {"indices": indices, "data": data})
    assert stitched.numpy().tolist() == [8, 7]


def test_mistakes_are_named(worker):
    for name, inputs, attributes, cause in [
        ("Matmul", [A, A], {}, "nearest are .*'MatMul'"),
        ("MatMul", [A], {}, r"do not match MatMul\(a: T, b: T"),
        ("MatMul", [A, A.astype(np.float64)], {}, "'b' of MatMul must be float32"),
        ("MatMul", [A, A], {"transposed": True}, "takes no attribute 'transposed'"),
        ("MatMul", [A, A], {"transpose_a": "yes"}, "must be bool"),
        ("Cast", [A], {}, "needs attribute 'DstT'"),
        ("Cast", [A], {"DstT": "float7"}, "must be type"),
        ("Split", [0, A], {"num_split": 10**9}, "at most 10000"),
        ("AddN", [], {}, "at least one"),
        ("DynamicStitch", [A, A], {}, "name its inputs"),
    ]:
        with fails("INVALID_ARGUMENT", cause):
            worker.op(name, *inputs, **attributes)
    with fails("EXECUTION_FAILED", "Sqrt failed"):
        worker.op("Sqrt", np.int32([4]))


def test_ops_that_reach_outside_or_hold_state_are_not_offered(worker, tmp_path):
    offered = {op.name for op in worker.ops()}
    assert len(offered) > 500
    for name in ("ReadFile", "WriteFile", "PrintV2", "PyFunc", "Abort", "VarHandleOp", "While"):
        assert name not in offered
        with fails("UNSUPPORTED", f"{name} is not offered"):
            worker.op(name, str(tmp_path / "file"))
    (cast,) = worker.ops("cast")
    assert cast.signature == "Cast(x: SrcT; DstT: type, Truncate: bool = ...) -> y: DstT"
