"""Where each op of a call ran, from a session's trace. An eager function's trace is empty."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from outboard.tensorflow.v1.tensorflow_pb2 import DeviceCopy, OpPlacement, ReportPlacementResponse
from outboard.wire.tensors import Array
from outboard_workers.tensorflow.base.devices import short_name
from outboard_workers.tensorflow.model.signature_export import Session

_SENDS = ("_Send", "_HostSend")
_PLUMBING = frozenset({*_SENDS, "_Recv", "_HostRecv", "_Arg", "_Retval", "NoOp"})
_INLINING_GLUE = re.compile(r"(^|/)Func/|PartitionedCall(_[0-9]+)?$")
_CALLERS = re.compile(r"^((Stateful)?PartitionedCall(_[0-9]+)?/)+")
_ALL_KERNELS = "/stream:all"


def trace(session: Session, inputs: Mapping[str, Array]) -> ReportPlacementResponse:
    options = tf.compat.v1.RunOptions(
        trace_level=tf.compat.v1.RunOptions.FULL_TRACE, output_partition_graphs=True
    )
    for _ in range(2):  # The first call pays for setting up the kernels.
        metadata = tf.compat.v1.RunMetadata()
        session.run(inputs, options=options, run_metadata=metadata)
    return report(metadata)


def report(metadata: Any) -> ReportPlacementResponse:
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
        op = nodes[name].op if name in nodes else labelled
        if op and op not in _PLUMBING and not _INLINING_GLUE.search(name):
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
