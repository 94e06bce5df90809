"""Runs parts of a graph as eager functions, so that inputs and outputs can stay on a device."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

import tensorflow as tf

from outboard_workers.tensorflow.base import private_api
from outboard_workers.tensorflow.base.arrays import EagerTensor
from outboard_workers.tensorflow.base.devices import HOST
from outboard_workers.tensorflow.base.errors import graph_failure
from outboard_workers.tensorflow.graphdef import rewrites
from outboard_workers.tensorflow.graphdef.rewrites import NodeDef
from outboard_workers.tensorflow.model.prepared_graph import VARIABLE_OPS, Program

Function: TypeAlias = Callable[[Sequence[EagerTensor]], Sequence[EagerTensor]]


class Executor:
    """Owns one model's variables and tables, which all its functions share."""

    def __init__(self, program: Program, device: str) -> None:
        self._program = program
        self._device = device
        self._resources: dict[str, EagerTensor] = {}
        handles = []
        for node in program.state:
            if not private_api.op_definition(node.op).output_arg[0].is_ref:
                handles.append(f"{node.name}:0")
            elif not node.device:  # TensorFlow 1's state is found by name, on one fixed device.
                node.device = device if node.op in VARIABLE_OPS else HOST
        # Made once and passed in, so that no function places a variable somewhere else.
        self._create = self.compile({}, handles)
        self._resources = dict(zip(handles, self._create([]), strict=True))

    def compile(
        self,
        feeds: Mapping[str, Any],
        fetches: Sequence[str],
        extra: Sequence[NodeDef] = (),
        xla: bool = False,
    ) -> Function:
        """``feeds`` has a tf.TensorSpec for each fed tensor. A fetch of "^name" only runs an op."""
        if not fetches:
            return lambda _: []
        nodes = {**self._program.nodes, **{node.name: node for node in extra}}
        reached = rewrites.needed(nodes, fetches, [*feeds, *self._resources])
        mentioned = {rewrites.full_name(name) for node in reached for name in node.input}
        resources = {k: v for k, v in self._resources.items() if k in mentioned or k in fetches}
        part = rewrites.subgraph(self._program.graph, reached)
        given = {**resources, **feeds}
        stand_ins = rewrites.cut(
            part, {name: each.dtype.as_datatype_enum for name, each in given.items()}
        )
        wanted = [stand_ins.get(name, name) for name in fetches]
        count = sum(not name.startswith("^") for name in fetches)

        def body(*arguments: Any) -> list[Any]:
            values = {**resources, **dict(zip(feeds, arguments, strict=True))}
            found = tf.graph_util.import_graph_def(
                part,
                input_map={stand_ins[k]: tf.convert_to_tensor(v) for k, v in values.items()},
                return_elements=[name.removeprefix("^") for name in wanted],
                name="",
            )
            targets = [each for each in found or () if isinstance(each, tf.Operation)]
            outputs = [each for each in found or () if not isinstance(each, tf.Operation)]
            with tf.control_dependencies(targets):
                return outputs + [tf.constant(True)] * (bool(targets) or not outputs)

        function = tf.compat.v1.wrap_function(body, list(feeds.values()))
        if xla:
            compiled = tf.function(function.__call__, jit_compile=True, autograph=False)
            function = compiled.get_concrete_function(*feeds.values())
        call, device, ops = private_api.flat_call(function), self._device, self._program.ops

        def run(inputs: Sequence[EagerTensor]) -> Sequence[EagerTensor]:
            try:
                with tf.device(device):
                    return call(inputs)[:count]
            except tf.errors.OpError as error:
                raise graph_failure(error, ops) from None

        return run

    def close(self) -> None:
        for handle in self._resources.values():
            with suppress(tf.errors.OpError):
                tf.raw_ops.DestroyResourceOp(resource=handle)
        self._resources.clear()
