"""A SavedModel's graph, screened and made ready to run beside other models."""

import secrets
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf.meta_graph_pb2 import AssetFileDef

from outboard.errors import DeviceNotFoundError, InvalidModelError
from outboard.tensorflow.v1.tensorflow_pb2 import Signature
from outboard.v1.tensor_pb2 import TensorSpec
from outboard.wire.tensors import Array
from outboard_workers.tensorflow.base import devices, private_api
from outboard_workers.tensorflow.base.arrays import describe
from outboard_workers.tensorflow.formats import signature_order
from outboard_workers.tensorflow.graphdef import rewrites, safety_checks
from outboard_workers.tensorflow.graphdef.rewrites import NodeDef
from outboard_workers.tensorflow.graphdef.safety_checks import Entry, Purpose

CHECKPOINT = Path("variables/variables")
VARIABLE_OPS = ("VarHandleOp", "VariableV2", "Variable")

_INIT_SIGNATURE = "__saved_model_init_op"
_INIT_COLLECTIONS = ("saved_model_main_op", "legacy_init_op", "table_initializer")


@dataclass(frozen=True)
class Port:
    """One input or output of a signature."""

    spec: TensorSpec
    tensor: str
    #: A DataType of TensorFlow's, which has some that cannot be sent.
    dtype: int


@dataclass(frozen=True)
class EntryPoint:
    name: str
    inputs: Sequence[Port]
    outputs: Sequence[Port]
    defaults: Mapping[str, Array]

    @property
    def specs(self) -> list[TensorSpec]:
        """Of the inputs."""
        return [port.spec for port in self.inputs]

    @property
    def feeds(self) -> list[str]:
        return [port.tensor for port in self.inputs]

    @property
    def fetches(self) -> list[str]:
        return [port.tensor for port in self.outputs]

    def describe(self) -> Signature:
        return Signature(
            name=self.name,
            inputs=self.specs,
            outputs=[port.spec for port in self.outputs],
            optional_inputs=sorted(self.defaults),
        )


class Program:
    """Only the graph is used. The Python objects that a SavedModel describes are never revived."""

    def __init__(self, meta_graph: Any, folder: Path, clear_devices: bool) -> None:
        self.graph = meta_graph.graph_def
        safety_checks.screen_ops(self.graph)
        self.nodes = rewrites.by_name(self.graph.node)
        self.entry_points = {
            name: self._entry_point(meta_graph, name)
            for name in sorted(meta_graph.signature_def)
            if not name.startswith("__saved_model_")
        }
        if not self.entry_points:
            raise InvalidModelError(
                "the SavedModel has no signatures; pass signatures= to tf.saved_model.save"
            )
        self.initializers = [f"^{rewrites.node_of(name)}" for name in _initializers(meta_graph)]
        self.saver = meta_graph.saver_def if meta_graph.saver_def.restore_op_name else None
        asset_variables = self._inline_assets(meta_graph, folder)
        safety_checks.screen_paths(self.graph, self._entries(folder), folder)

        #: The nodes that stand for state that outlasts a call: variables, tables and the like.
        self.state = [node for node in self.graph.node if _holds_state(node)]
        self.variables = {
            node.name: node
            for node in self.state
            if node.op in VARIABLE_OPS and node.name not in asset_variables
        }
        for node in self.state:
            if any(attr.name == "shared_name" for attr in private_api.op_definition(node.op).attr):
                node.attr["shared_name"].s = node.name.lstrip("_").encode()
        rewrites.make_unique(self.graph, f"_{secrets.token_hex(6)}")
        self._resolve_devices(clear_devices)
        #: The op of each node, for error messages.
        self.ops = {node.name: node.op for node in rewrites.every_node(self.graph)}

    def nodes_of(self, fetches: Sequence[str], feeds: Sequence[str] = ()) -> list[NodeDef]:
        """All that a call may run, in functions too."""
        top = rewrites.needed(self.nodes, fetches, feeds)
        functions = rewrites.Library(self.graph).reached_from(top)
        return [*top, *(node for function in functions for node in function.node_def)]

    def _entries(self, folder: Path) -> Iterator[Entry]:
        yield Entry(self.initializers, {})
        for each in self.entry_points.values():
            yield Entry(each.fetches, dict.fromkeys(each.feeds))
        if self.saver:
            prefix = {rewrites.full_name(self.saver.filename_tensor_name): folder / CHECKPOINT}
            yield Entry([f"^{rewrites.node_of(self.saver.restore_op_name)}"], prefix)
            yield Entry([f"^{rewrites.node_of(self.saver.save_tensor_name)}"], prefix, Purpose.SAVE)

    def _entry_point(self, meta_graph: Any, name: str) -> EntryPoint:
        given = meta_graph.signature_def[name].defaults
        defaults = {key: np.asarray(tf.make_ndarray(value)) for key, value in given.items()}

        def ports(side: Literal["inputs", "outputs"]) -> list[Port]:
            infos = signature_order.in_order(meta_graph, name, side)
            return [port for key, info in infos.items() for port in _ports(key, info)]

        inputs = sorted(ports("inputs"), key=lambda port: port.spec.name in defaults)
        return EntryPoint(name, inputs, ports("outputs"), defaults)

    def _inline_assets(self, meta_graph: Any, folder: Path) -> set[str]:
        """Make each asset's path a constant, which screening can follow.

        TensorFlow 2 passes the path through a variable. Returns the names of those variables.
        """
        paths = {}
        for asset in _assets(meta_graph):
            name = rewrites.node_of(asset.tensor_info.name)
            if name in self.nodes:
                paths[name] = f"{folder}/assets/{asset.filename}"
                rewrites.constant(self.nodes[name], paths[name])
        assignments = [node.input for node in self.graph.node if node.op == "AssignVariableOp"]
        counts = Counter(inputs[0] for inputs in assignments)
        variables = {
            variable: paths[value]
            for variable, value, *_ in assignments
            if value in paths and counts[variable] == 1
        }
        for node in self.graph.node:
            if node.op == "ReadVariableOp" and node.input[0] in variables:
                rewrites.constant(node, variables[node.input[0]])
        return set(variables)

    def _resolve_devices(self, clear: bool) -> None:
        """Pins lose their job and task, since there is one process."""
        running = [name for each in self.entry_points.values() for name in each.fetches]
        essential = {node.device for node in self.nodes_of(running)}
        resolved = {"": ""}
        for node in rewrites.every_node(self.graph):
            if node.device not in resolved:
                resolved[node.device] = "" if clear else _pin(node, node.device in essential)
            node.device = resolved[node.device]


def _pin(node: NodeDef, essential: bool) -> str:
    spec = tf.DeviceSpec.from_string(node.device)
    try:
        named = f"{spec.device_type}:{spec.device_index or 0}"
        return devices.find_device(named) if spec.device_type else ""
    except DeviceNotFoundError as error:
        if not essential:
            return ""
        raise DeviceNotFoundError(
            f"the graph pins node {node.name!r} to a device, and {error.message}; load it with "
            "clear_devices to ignore its pins"
        ) from None


def _ports(key: str, info: Any) -> Iterator[Port]:
    if info.HasField("coo_sparse"):
        sparse = info.coo_sparse
        for part, tensor, dtype, shape in (
            ("indices", sparse.indices_tensor_name, tf.int64.as_datatype_enum, [None, None]),
            ("values", sparse.values_tensor_name, info.dtype, [None]),
            ("dense_shape", sparse.dense_shape_tensor_name, tf.int64.as_datatype_enum, [None]),
        ):
            yield Port(describe(f"{key}/{part}", dtype, shape), rewrites.full_name(tensor), dtype)
    elif info.HasField("composite_tensor"):
        for index, component in enumerate(info.composite_tensor.components):
            yield from _ports(f"{key}/{index}", component)
    elif info.dtype:
        declared = info.tensor_shape if info.HasField("tensor_shape") else None
        dtype = tf.as_dtype(info.dtype).base_dtype.as_datatype_enum
        yield Port(describe(key, dtype, declared), rewrites.full_name(info.name), dtype)


def _initializers(meta_graph: Any) -> list[str]:
    if _INIT_SIGNATURE in meta_graph.signature_def:
        return [info.name for info in meta_graph.signature_def[_INIT_SIGNATURE].outputs.values()]
    for key in _INIT_COLLECTIONS:
        if key in meta_graph.collection_def:
            return list(meta_graph.collection_def[key].node_list.value)
    return []


def _assets(meta_graph: Any) -> list[Any]:
    if meta_graph.asset_file_def or "saved_model_assets" not in meta_graph.collection_def:
        return list(meta_graph.asset_file_def)
    packed = meta_graph.collection_def["saved_model_assets"].any_list.value
    return [AssetFileDef.FromString(each.value) for each in packed]


def _holds_state(node: NodeDef) -> bool:
    op = private_api.op_definition(node.op)
    if not (op and op.is_stateful and not op.input_arg and len(op.output_arg) == 1):
        return False
    return bool(op.output_arg[0].is_ref or op.output_arg[0].type == tf.resource.as_datatype_enum)
