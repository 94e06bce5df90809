"""Where each op of a call ran, from a session's trace. An eager function's trace is empty."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import tensorflow as tf

from outboard.tensorflow.v1.tensorflow_pb2 import DeviceCopy, OpPlacement, ReportPlacementResponse
from outboard.wire.tensors import Array
from outboard_workers.tensorflow.base.devices import short_name
from outboard_workers.tensorflow.formats import loader
from outboard_workers.tensorflow.graphdef import rewrites
from outboard_workers.tensorflow.model import signature_export

_SENDS = ("_Send", "_HostSend")
_ONEDNN_PREFIX = re.compile(r"^_Mkl(Native)?")
#: oneDNN merges each of these with the op before it, whatever the session's options.
_MERGED_BY_ONEDNN = ("BiasAdd", "BiasAddGrad", "Conv2D", "Conv3D", "MaxPool3D")
_CALLERS = re.compile(r"^((Stateful)?PartitionedCall(_[0-9]+)?/)+")
_ALL_KERNELS = "/stream:all"


def trace(
    saved_model: Path, signature: str, inputs: Mapping[str, Array]
) -> ReportPlacementResponse:
    """Of the ops as they were written. It changes the SavedModel, which must be a copy."""
    meta_graph = loader.read_graph(saved_model, ())
    nodes = rewrites.every_node(meta_graph.graph_def)
    written = {(node.name, node.op) for node in nodes if node.op != "NoOp"}
    _keep_apart(meta_graph.graph_def)
    loader.write_graph(saved_model, meta_graph)
    options = tf.compat.v1.RunOptions(
        trace_level=tf.compat.v1.RunOptions.FULL_TRACE, output_partition_graphs=True
    )
    with signature_export.opened(saved_model, signature, optimize=False) as session:
        for _ in range(2):  # The first call pays for setting up the kernels.
            metadata = tf.compat.v1.RunMetadata()
            session.run(inputs, options=options, run_metadata=metadata)
    return _report(metadata, written)


def _keep_apart(graph: rewrites.GraphDef) -> None:
    """Puts an Identity before each op that oneDNN would merge."""
    bodies = [(graph.node, ""), *((each.node_def, ":output:0") for each in graph.library.function)]
    for nodes, port in bodies:
        for node in [each for each in nodes if each.op in _MERGED_BY_ONEDNN]:
            name = f"{node.name}/outboard_input"
            identity = nodes.add(name=name, op="Identity", input=node.input[:1], device=node.device)
            identity.attr["T"].CopyFrom(node.attr["T"])
            node.input[0] = name + port


def _report(metadata: Any, written: Collection[tuple[str, str]]) -> ReportPlacementResponse:
    """``written`` has the name and op of each of the model's own nodes."""
    nodes = {node.name: node for graph in metadata.partition_graphs for node in graph.node}
    runs, kernel_nanos = defaultdict(list), Counter[str]()
    for device in metadata.step_stats.dev_stats:
        for stats in device.node_stats:
            if device.device.endswith(_ALL_KERNELS):  # These are named "node:Op".
                kernel_nanos[stats.node_name.partition(":")[0]] += _nanos(stats)
            elif device.device.startswith("/job:") and device.device.count("/") == 4:
                runs[stats.node_name, short_name(device.device)].append(stats)

    ops = []
    for (name, device), each in sorted(runs.items(), key=lambda run: run[1][0].all_start_nanos):
        # Nodes of a function that was not inlined have only a label: "name = Op(inputs)".
        labelled = each[0].timeline_label.rpartition(" = ")[2].partition("(")[0]
        op = _ONEDNN_PREFIX.sub("", nodes[name].op if name in nodes else labelled)
        parts = name.split("/")  # Inlining puts the caller's name before a node's own.
        if any(("/".join(parts[start:]), op) in written for start in range(len(parts))):
            ops.append(
                OpPlacement(name=_CALLERS.sub("", name), op=op, device=device, runs=len(each))
            )
            ops[-1].time.FromNanoseconds(kernel_nanos[name] or sum(map(_nanos, each)))

    copies = []
    for node in nodes.values():
        if node.op in _SENDS:
            source, destination = (
                short_name(node.attr[key].s.decode()) for key in ("send_device", "recv_device")
            )
            producer, _, slot = node.input[0].partition(":")
            size = sum(
                _size(output.tensor_description)
                for stats in runs.get((producer, source), ())
                for output in stats.output
                if output.slot == int(slot or 0)
            )
            if size:  # An empty tensor only carries a control dependency.
                producer = _CALLERS.sub("", producer)
                copies.append(
                    DeviceCopy(tensor=producer, source=source, destination=destination, bytes=size)
                )
    return ReportPlacementResponse(ops=ops, copies=copies)


def _nanos(stats: Any) -> int:
    return int(stats.all_end_rel_nanos or stats.all_end_rel_micros * 1000)


def _size(description: Any) -> int:
    dtype = tf.as_dtype(description.dtype).base_dtype
    if dtype in (tf.string, tf.resource, tf.variant):
        return int(description.allocation_description.requested_bytes)
    return int(tf.TensorShape(description.shape).num_elements() * dtype.size)
