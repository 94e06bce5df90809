"""The Scan of opset 8, whose values have a batch axis. ONNX's converter would drop that axis."""

from collections.abc import Sequence

import numpy as np
import onnx
from onnx import TensorProto, helper

from outboard_workers.interchange.graph import Graph, Node
from outboard_workers.interchange.subgraphs import Writer, rewritten


def as_loops(graph: Graph) -> Graph:
    """Each such Scan becomes a Loop over the batch, around one over the sequence."""
    return rewritten(graph, {"Scan": _scan}) if graph.opset < 9 else graph


def _scan(write: Writer, node: Node) -> None:
    lengths, *inputs = node.inputs
    body: onnx.GraphProto = node.attributes["body"]
    count = len(inputs) - node.attributes["num_scan_inputs"]
    directions = node.attributes.get("directions") or [0] * (len(inputs) - count)
    zero, one = (write.constant(np.int64(number)) for number in (0, 1))
    item, step = write.name("item"), write.name("step")

    def taken(start: int) -> list[onnx.NodeProto]:
        """The nodes written since then, which go in a body."""
        write.nodes, nodes = write.nodes[:start], write.nodes[start:]
        return nodes

    shape = write("Shape", inputs[-1])
    batch, longest = write("Gather", shape, zero), write("Gather", shape, one)
    outer = len(write.nodes)
    own = [write("Gather", name, item) for name in inputs]
    length = write("Gather", lengths, item) if lengths else longest
    inner = len(write.nodes)
    for sequence, backward, element in zip(
        own[count:], directions, body.input[count:], strict=True
    ):
        place = write("Sub", write("Sub", length, one), step) if backward else step
        write("Gather", sequence, place, outputs=[element.name])
    steps = _body(write, step, [*taken(inner), *body.node], body.input[:count], body.output)
    steps.initializer.extend(body.initializer)
    results = [write.name("result") for _ in body.output]
    write("Loop", length, "", *own[:count], outputs=results, body=steps)
    if lengths:
        results[count:] = [_padded(write, rows, length, longest) for rows in results[count:]]
    items = _body(write, item, taken(outer), [], [onnx.ValueInfoProto(name=n) for n in results])
    write("Loop", batch, "", outputs=node.outputs, body=items)


def _padded(write: Writer, rows: str, length: str, longest: str) -> str:
    """With rows of zeros after the end of a short sequence, in the few ops that opset 8 has."""
    missing = write("Unsqueeze", write("Sub", longest, length), axes=[0])
    firsts = write("Expand", write.constant(np.zeros(1, np.int64)), missing)
    copies = write("Gather", rows, firsts)
    return write("Concat", rows, write("Sub", copies, copies), axis=0)


def _body(
    write: Writer,
    index: str,
    nodes: Sequence[onnx.NodeProto],
    states: Sequence[onnx.ValueInfoProto],
    outputs: Sequence[onnx.ValueInfoProto],
) -> onnx.GraphProto:
    going, goes_on = (
        helper.make_tensor_value_info(write.name("going"), TensorProto.BOOL, ()) for _ in range(2)
    )
    return helper.make_graph(
        [*nodes, helper.make_node("Identity", [going.name], [goes_on.name])],
        index,
        [helper.make_tensor_value_info(index, TensorProto.INT64, ()), going, *states],
        [goes_on, *outputs],
    )
