"""Runs a small signature in a session, on the caller's thread.

An eager call hands the graph to a thread pool, which makes a call of one of MTCNN's face detectors
take a third more CPU time. The session has its own copy of the variables, so this is only for
signatures that change nothing.
"""

from collections.abc import Iterable, Sequence

import tensorflow as tf

from outboard.wire.tensors import Array
from outboard_workers.tensorflow.base import private_api
from outboard_workers.tensorflow.base.arrays import as_array, size_of, to_numpy
from outboard_workers.tensorflow.base.devices import HOST
from outboard_workers.tensorflow.base.errors import graph_failure
from outboard_workers.tensorflow.graphdef import rewrites
from outboard_workers.tensorflow.graphdef.rewrites import NodeDef
from outboard_workers.tensorflow.model.prepared_graph import VARIABLE_OPS, EntryPoint, Program
from outboard_workers.tensorflow.model.variables import Variables, plan

MAX_NODES = 256
MAX_BYTES = 4 << 20

_STATEFUL_READERS = frozenset(
    {*VARIABLE_OPS, "ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape"}
    | {"StatefulPartitionedCall", "If", "Case", "While", "Assert"}
)


class SessionRunner:
    def __init__(self, program: Program, entry: EntryPoint, variables: Variables) -> None:
        self._variables, self._ops = variables, program.ops
        self._version: object = None
        nodes = rewrites.needed(program.nodes, entry.fetches, entry.feeds)
        used = [node for node in nodes if node.op in VARIABLE_OPS]
        self._names = [node.name for node in used]
        values, assignments, extra = plan("assign", used)
        part = rewrites.subgraph(program.graph, [*nodes, *extra])
        dtypes = {name: spec.dtype.as_datatype_enum for name, spec in values.items()}
        stand_ins = rewrites.cut(part, dtypes | {port.tensor: port.dtype for port in entry.inputs})
        with tf.Graph().as_default() as graph:
            tf.graph_util.import_graph_def(part, name="")
        config = private_api.session_config()
        config.device_count["GPU"] = 0
        self._session = tf.compat.v1.Session(graph=graph, config=config)
        self._assignments = [rewrites.node_of(name) for name in assignments]
        self._values = [stand_ins[name] for name in values]
        self._call = private_api.inline_callable(
            self._session,
            [stand_ins[name] for name in entry.feeds],
            [stand_ins.get(name, name) for name in entry.fetches],
        )

    def __call__(self, inputs: Iterable[Array]) -> list[Array]:
        if (version := self._variables.version) is not self._version:
            values = map(to_numpy, self._variables.read(self._names))
            self._session.run(self._assignments, dict(zip(self._values, values, strict=True)))
            self._version = version
        try:
            return list(map(as_array, self._call(*inputs)))
        except tf.errors.OpError as error:
            raise graph_failure(error, self._ops) from None


def only_reads(nodes: Iterable[NodeDef]) -> bool:
    """A random op counts as writing, since it advances its generator."""
    for name in {node.op for node in nodes} - _STATEFUL_READERS:
        op = private_api.op_definition(name)  # None for a function, whose own nodes are listed.
        if op and (op.is_stateful or any(arg.is_ref for arg in op.input_arg)):
            return False
    return True


def session_runner_for(
    program: Program, entry: EntryPoint, variables: Variables
) -> SessionRunner | None:
    nodes = program.nodes_of(entry.fetches, entry.feeds)
    names = [node.name for node in nodes if node.op in VARIABLE_OPS]
    suitable = (
        0 < len(nodes) <= MAX_NODES
        and only_reads(nodes)
        and all(node.device in ("", HOST) for node in nodes)
        and all(port.spec.dtype for port in entry.outputs)
        and all(name in variables.specs for name in names)
        and _size(nodes, variables, names) <= MAX_BYTES
    )
    return SessionRunner(program, entry, variables) if suitable else None


def _size(nodes: Iterable[NodeDef], variables: Variables, names: Sequence[str]) -> int:
    return sum(int(node.ByteSize()) for node in nodes) + sum(map(size_of, variables.read(names)))
