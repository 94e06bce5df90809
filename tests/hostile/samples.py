"""Small, sound files of each kind."""

from ai_edge_litert import schema_py_generated as lite

RULES = b"""# An accelerator.
[[ops]]
op = "CONV_2D"
max_version = 3
dtypes = ["float32"]
constant_dtypes = ["float32", "int32"]
max_rank = 4
constant_inputs = [1, 2]
static_shapes = true

[[ops]]
op = "ADD"
min_rank = 1
"""
SETTINGS = b"""# A published model.
instances = 2
max_batch_size = 8
max_wait_ms = 1.5
device = "cpu"
"""


def chain_of_nodes(count):
    """A TFLite model in which each node negates what the last one made."""
    nodes = [lite.OperatorT(inputs=[n], outputs=[n + 1]) for n in range(count)]
    tensors = [lite.TensorT(shape=[1]) for _ in range(count + 1)]
    negate = lite.BuiltinOperator.NEG
    return lite.ModelT(
        version=3,
        operatorCodes=[lite.OperatorCodeT(deprecatedBuiltinCode=negate, builtinCode=negate)],
        subgraphs=[lite.SubGraphT(tensors, inputs=[0], outputs=[count], operators=nodes)],
        buffers=[lite.BufferT()],
    )
