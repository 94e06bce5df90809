"""A model that passes strings through two nodes, and the check that they come back whole."""

import numpy as np
from ai_edge_litert import schema_py_generated as lite

from tests.hostile.packing import packed

CASES = [b"plum", b"", b"\0", b"a\0b\0\0", b"\xff" * 300, [b"", b"x\0"], [[b"a"], [b"\0"]]]


def echo():
    """Each node gives the last tensor the shape of the input."""
    ops, types = lite.BuiltinOperator, lite.TensorType
    tensors = [lite.TensorT(name=name, type=types.STRING) for name in ("text", "inner", "same")]
    tensors.append(lite.TensorT(name="shape", type=types.INT32, shape=[0]))
    options = {"builtinOptionsType": lite.BuiltinOptions.ShapeOptions}
    nodes = [
        lite.OperatorT(0, [0], [3], builtinOptions=lite.ShapeOptionsT(types.INT32), **options),
        lite.OperatorT(1, [0, 3], [1]),
        lite.OperatorT(1, [1, 3], [2]),
    ]
    ports = [lite.TensorMapT("text", 0)], [lite.TensorMapT("same", 2)]
    return packed(
        lite.ModelT(
            version=3,
            operatorCodes=[
                lite.OperatorCodeT(op, builtinCode=op) for op in (ops.SHAPE, ops.RESHAPE)
            ],
            subgraphs=[lite.SubGraphT(tensors, inputs=[0], outputs=[2], operators=nodes)],
            buffers=[lite.BufferT()],
            signatureDefs=[lite.SignatureDefT(*ports, "echo")],
        )
    )


def assert_echoes(model, cases=CASES, **options):
    for case in cases:
        given = np.array(case, object)
        np.testing.assert_array_equal(model.run(given, **options)["same"], given, strict=True)
