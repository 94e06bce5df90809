"""One signature as a SavedModel of its own, for the tools that need a session or a folder."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tensorflow as tf

from outboard.wire.tensors import Array
from outboard_workers.tensorflow.base import private_api
from outboard_workers.tensorflow.base.arrays import to_shape
from outboard_workers.tensorflow.base.errors import graph_failure
from outboard_workers.tensorflow.formats import loader
from outboard_workers.tensorflow.graphdef import rewrites
from outboard_workers.tensorflow.model.prepared_graph import EntryPoint, Program

_MAIN_OP = "outboard_initialize"


def of(
    program: Program, entry: EntryPoint, device: str, shapes: Mapping[str, Sequence[int]]
) -> Any:
    """The MetaGraphDef. With a device, ops that have no pin go there. Without, pins are dropped."""
    initializers = _initializers_for(program, entry)
    roots = [*entry.fetches, *entry.feeds, *initializers]
    meta_graph = tf.compat.v1.MetaGraphDef()
    meta_graph.meta_info_def.tags.append(tf.saved_model.SERVING)
    if saver := program.saver:
        meta_graph.saver_def.CopyFrom(saver)
        roots += [saver.filename_tensor_name, saver.save_tensor_name, saver.restore_op_name]
    nodes = rewrites.needed(program.nodes, roots)
    graph = meta_graph.graph_def
    graph.CopyFrom(rewrites.subgraph(program.graph, nodes))
    graph.node.add(name=_MAIN_OP, op="NoOp", input=initializers)
    meta_graph.collection_def["saved_model_main_op"].node_list.value.append(_MAIN_OP)
    for node in graph.node if device else rewrites.every_node(graph):
        node.device = device and (node.device or device)

    signature, copied = meta_graph.signature_def[entry.name], rewrites.by_name(graph.node)
    for name in {node.name for node in program.state} & copied.keys():
        if "shared_name" in copied[name].attr:  # The converter takes this for the node's name.
            copied[name].attr["shared_name"].s = name.encode()
    for side, ports in ((signature.inputs, entry.inputs), (signature.outputs, entry.outputs)):
        for port in ports:
            info = side[port.spec.name]
            info.name, info.dtype = port.tensor, port.dtype
            info.tensor_shape.CopyFrom(to_shape(port.spec).as_proto())
    for name, sizes in shapes.items():
        info, shape = signature.inputs[name], tf.TensorShape(sizes).as_proto()
        info.tensor_shape.CopyFrom(shape)
        node = copied[rewrites.node_of(info.name)]
        if node.op.startswith("Placeholder"):
            node.attr["shape"].shape.CopyFrom(shape)
            node.attr.pop("_output_shapes", None)
    if len(batch_sizes := {sizes[0] for sizes in shapes.values() if sizes}) == 1:
        _fix_batch_size(graph, batch_sizes.pop())
    return meta_graph


def _initializers_for(program: Program, entry: EntryPoint) -> list[str]:
    """Only those of the state that it uses, since TFLite cannot express an unread table."""
    state = {node.name for node in program.state}

    def state_of(fetches: Sequence[str]) -> set[str]:
        return state.intersection(node.name for node in rewrites.needed(program.nodes, fetches))

    steps, groups = {}, list(program.initializers)
    for name in groups:  # The list grows as it is walked.
        if (node := program.nodes[rewrites.node_of(name)]).op == "NoOp":
            groups += [each for each in node.input if each not in groups]
        else:
            steps[name] = state_of([name])
    kept, used = [], state_of(entry.fetches)
    while wanted := [name for name, touched in steps.items() if touched & used]:
        kept += wanted
        used = used.union(*map(steps.pop, wanted))
    return kept


def _fix_batch_size(graph: rewrites.GraphDef, size: int) -> None:
    """A recurrent layer's lists keep the dynamic batch size of its trace, as a constant."""
    for nodes in (graph.node, *(function.node_def for function in graph.library.function)):
        shapes = {
            rewrites.node_of(tensor)
            for node in nodes
            if node.op.startswith("TensorList")
            for arg, tensor in zip(
                private_api.op_definition(node.op).input_arg, node.input, strict=False
            )
            if arg.name == "element_shape"
        }
        for node in nodes:
            if node.name in shapes and node.op == "Const":
                sizes = tf.make_ndarray(node.attr["value"].tensor)
                if sizes.ndim == 1 and sizes.size > 1 and sizes[0] == -1:
                    sizes[0] = size
                    node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(sizes))


@dataclass(frozen=True)
class Session:
    """A signature of a trusted SavedModel, with variables of its own."""

    session: Any
    signature: Any
    ops: Mapping[str, str]

    def run(self, inputs: Mapping[str, Array], **tracing: Any) -> dict[str, Any]:
        fetches = {name: info.name for name, info in self.signature.outputs.items()}
        return self.fetch(fetches, inputs, **tracing)

    def fetch(
        self, fetches: Mapping[str, Any], inputs: Mapping[str, Array], **tracing: Any
    ) -> dict[str, Any]:
        feeds = {self.signature.inputs[name].name: array for name, array in inputs.items()}
        try:
            outputs: dict[str, Any] = self.session.run(fetches, feeds, **tracing)
        except tf.errors.OpError as error:
            raise graph_failure(error, self.ops) from None
        return outputs


@contextmanager
def opened(folder: Path, signature: str, optimize: bool = True) -> Iterator[Session]:
    """Without ``optimize``, TensorFlow inlines functions, and folds and fuses nothing."""
    config = private_api.session_config()
    if not optimize:
        config.graph_options.optimizer_options.opt_level = tf.compat.v1.OptimizerOptions.L0
        config.graph_options.rewrite_options.optimizers.append("function")
    # Every pin names a device that exists, so this only moves ops that have no kernel there.
    config.allow_soft_placement = True
    config.isolate_session_state = True
    meta_graph = loader.read_graph(folder, ())
    tags = list(meta_graph.meta_info_def.tags)
    # Ops with no pin would go to any GPU, and a reference for a conversion would be in TF32.
    if not any("GPU" in node.device for node in rewrites.every_node(meta_graph.graph_def)):
        config.device_count["GPU"] = 0
    del meta_graph  # It may hold all the weights.
    with tf.Graph().as_default(), tf.compat.v1.Session(config=config) as session:
        loaded = tf.compat.v1.saved_model.load(session, tags, str(folder))
        ops = {node.name: node.op for node in rewrites.every_node(loaded.graph_def)}
        yield Session(session, loaded.signature_def[signature], ops)
