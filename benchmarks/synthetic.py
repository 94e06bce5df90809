"""TFLite files with any graph. Their nodes are custom ops, so they partition and do not run."""

from collections.abc import Sequence

import flatbuffers
from ai_edge_litert import schema_py_generated as schema

from outboard_workers.litert.formats.graph import Graph


def model_of(graph: Graph, op: str = "Op", names: Sequence[str] = ()) -> bytes:
    """A node with a side effect is given a resource to read. Tensor 0 is the input."""
    resource = 1 + max(
        (n for node in graph.nodes for n in (*node.inputs, *node.outputs)), default=0
    )
    tensors = [
        schema.TensorT(shape=[1, 4], name=name)
        for name in (*names, *[None] * (resource - len(names)))
    ]
    operators = [
        schema.OperatorT(
            inputs=[*node.inputs, *[resource] * node.might_have_side_effect],
            outputs=list(node.outputs),
        )
        for node in graph.nodes
    ]
    subgraph = schema.SubGraphT(
        tensors=[*tensors, schema.TensorT(shape=[1], type=schema.TensorType.RESOURCE)],
        inputs=[0],
        outputs=list(graph.outputs),
        operators=operators,
    )
    custom = schema.BuiltinOperator.CUSTOM
    model = schema.ModelT(
        version=3,
        operatorCodes=[
            schema.OperatorCodeT(deprecatedBuiltinCode=custom, builtinCode=custom, customCode=op)
        ],
        subgraphs=[subgraph],
        buffers=[schema.BufferT()],
    )
    if graph.control_edges is not None:
        numbers = [1, 1, len(graph.control_edges), *(2 * n for e in graph.control_edges for n in e)]
        assert max(numbers) < 0x80, "each number is written as a varint of one byte"
        model.buffers.append(schema.BufferT(data=numbers))
        model.metadata = [schema.MetadataT(name="model_control_dependencies", buffer=1)]
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())
