"""Reads and assigns a model's variables, whether TensorFlow 1's or 2's."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import tensorflow as tf

from outboard.errors import OutboardError
from outboard.v1.tensor_pb2 import TensorSpec
from outboard_workers.tensorflow.base.arrays import EagerTensor, describe
from outboard_workers.tensorflow.graphdef.rewrites import NodeDef
from outboard_workers.tensorflow.model.function_runner import Executor, Function

#: For each action, the op on a resource variable and the op on a reference variable.
_OPS = {
    "check": ("VarIsInitializedOp", "IsVariableInitialized"),
    "read": ("ReadVariableOp", "DeepCopy"),
    "assign": ("AssignVariableOp", "Assign"),
}
_TYPE_ATTRIBUTE = {"VarIsInitializedOp": "", "DeepCopy": "T", "Assign": "T"}
_KEPT_FUNCTIONS = 32


class Variables:
    def __init__(self, nodes: Mapping[str, NodeDef], executor: Executor) -> None:
        #: Replaced whenever a value may have changed.
        self.version = object()
        self._nodes = nodes
        self._executor = executor
        self._functions: dict[tuple[str, ...], Function] = {}
        has_value = self._function("check", list(nodes))([])
        described = (
            describe(name, node.attr["dtype"].type, node.attr["shape"].shape)
            for (name, node), initialized in zip(nodes.items(), has_value, strict=True)
            if initialized.numpy()
        )
        #: Those that have a value, of a type that can be sent.
        self.specs: dict[str, TensorSpec] = {spec.name: spec for spec in described if spec.dtype}

    def read(self, names: Sequence[str]) -> Sequence[EagerTensor]:
        return self._function("read", names)([])

    def assign(self, values: Mapping[str, EagerTensor]) -> None:
        self._function("assign", list(values))(list(values.values()))
        self.touch()

    def touch(self) -> None:
        self.version = object()

    def close(self) -> None:
        """A reference variable cannot be destroyed, only emptied."""
        types = {n: node.attr["dtype"].type for n, node in self._nodes.items() if _is_ref(node)}
        with suppress(OutboardError):  # Releasing never fails.
            self.assign({n: tf.zeros([0], dtype) for n, dtype in types.items() if n in self.specs})

    def _function(self, action: str, names: Sequence[str]) -> Function:
        key = (action, *names)
        if key not in self._functions:
            if len(self._functions) >= _KEPT_FUNCTIONS:
                self._functions.clear()
            self._functions[key] = self._executor.compile(
                *plan(action, [self._nodes[n] for n in names])
            )
        return self._functions[key]


def plan(
    action: str, variables: Sequence[NodeDef]
) -> tuple[dict[str, Any], list[str], list[NodeDef]]:
    """The feeds, the fetches and the new nodes that do one thing to each variable."""
    feeds, nodes = {}, []
    for index, variable in enumerate(variables):
        op, dtype = _OPS[action][_is_ref(variable)], variable.attr["dtype"].type
        node = tf.compat.v1.NodeDef(name=f"outboard_{action}_{index}", op=op, input=[variable.name])
        if attribute := _TYPE_ATTRIBUTE.get(op, "dtype"):
            node.attr[attribute].type = dtype
        if action == "assign":
            node.input.append(f"outboard_value_{index}:0")
            node.attr["validate_shape"].b = False
            feeds[node.input[1]] = tf.TensorSpec(None, dtype)
        nodes.append(node)
    return feeds, [f"^{node.name}" if feeds else f"{node.name}:0" for node in nodes], nodes


def _is_ref(variable: NodeDef) -> bool:
    return bool(variable.op != "VarHandleOp")
