"""TensorFlow's errors as Outboard's, with the op that failed."""

import re
from collections.abc import Mapping

import tensorflow as tf

from outboard.errors import ExecutionError, OutboardError, OutOfSpaceError

_NODE = re.compile(r"\{\{node ([^}\s]+)\}\}")
# What TensorFlow adds for its own tracebacks, and the hints that only it can follow.
_NOISE = re.compile(r"\[\[.*?\]\]|\{\{function_node [^}]*\}\}|\[Op:.*|\nHint: [^\n]*", re.S)


def explain(error: Exception) -> str:
    text = getattr(error, "message", None) or str(error) or repr(error)
    return " ".join(_NODE.sub(r"\1", _NOISE.sub(" ", text)).split())


def op_failure(error: Exception, op: str, node: str = "") -> OutboardError:
    where = f"{op} at node {node!r}" if node else op
    return _kind(error)(f"{where} failed: {explain(error)}", {"op": op})


def graph_failure(error: Exception, ops: Mapping[str, str]) -> OutboardError:
    """``ops`` has the op of each node. Inlining puts callers' names before a node's own."""
    for node in _NODE.findall(str(error)):
        parts = node.split("/")
        for start in range(len(parts)):
            if op := ops.get(name := "/".join(parts[start:])):
                return op_failure(error, op, name)
    return _kind(error)(f"the model failed: {explain(error)}")


def _kind(error: Exception) -> type[OutboardError]:
    exhausted = isinstance(error, tf.errors.ResourceExhaustedError)
    return OutOfSpaceError if exhausted else ExecutionError
