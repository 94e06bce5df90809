"""From an ONNX file to a model that has been checked against onnxruntime."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import onnx

from outboard.errors import InvalidArgumentError, UnsupportedError
from outboard.tensorflow.v1.tensorflow_pb2 import LoadModelRequest
from outboard.v1.tensor_pb2 import TensorSpec
from outboard.v1.verification_pb2 import Verification
from outboard.wire.tensors import Array
from outboard_workers.core.common.inputs import listing
from outboard_workers.core.runtime.agreement import Values
from outboard_workers.core.runtime.context import Context
from outboard_workers.core.runtime.trials import Run
from outboard_workers.core.runtime.verification import Verifier, skipped
from outboard_workers.interchange.graph import Graph
from outboard_workers.interchange.reading import read, upgraded
from outboard_workers.interchange.reference import Reference, as_given
from outboard_workers.interchange.traits import traits_of
from outboard_workers.tensorflow.base.arrays import to_numpy, to_tensor, with_shapes
from outboard_workers.tensorflow.formats.loader import Source
from outboard_workers.tensorflow.model.model import Model, Options
from outboard_workers.tensorflow.onnx import saved_model
from outboard_workers.tensorflow.onnx.fusions import fused
from outboard_workers.tensorflow.onnx.ops import TRANSLATIONS
from outboard_workers.tensorflow.onnx.values import Order, channels_last


def load(
    path: Path, request: LoadModelRequest, options: Options, context: Context
) -> tuple[Model, Verification]:
    importer = _Importer(path, request, context)
    model = Model(importer.build, options, context.handles.make_room)
    try:
        return model, importer.verify(model)
    except BaseException:
        model.close()
        raise


class _Importer:
    """Making one refuses all that can be seen to be wrong before any work."""

    def __init__(self, path: Path, request: LoadModelRequest, context: Context) -> None:
        if request.inputs or request.tags:
            raise InvalidArgumentError("an ONNX graph takes no tags, and no names of inputs")
        self._context, self._channels_last = context, request.channels_last
        self._given = read(path, request.outputs, upgrade=False)
        self._upgraded = upgraded(self._given)
        self._graph = TRANSLATIONS.lowered(self._upgraded)
        self._inputs = with_shapes(
            [*map(self._port, self._graph.input_specs)], request.input_shapes
        )
        if untyped := [spec.name for spec in self._inputs if not spec.dtype]:
            raise UnsupportedError(f"the input {listing(untyped)} is no tensor of a known type")
        if shapeless := [spec.name for spec in self._inputs if spec.unknown_rank]:
            raise InvalidArgumentError(f"give input_shapes for {listing(shapeless)}")
        self._verifier = Verifier(request.verify, self._inputs, context)
        self._traits = traits_of(self._upgraded)

    def build(self, folder: Path) -> Source:
        traits = replace(self._traits, conditions=None)  # Those would keep the graph's weights.
        return replace(self._save(fused(self._graph), folder), traits=traits)

    def verify(self, model: Model) -> Verification:
        if self._verifier.skip:
            return skipped()
        reference, warnings = as_given(self._given, self._upgraded)
        probe = self._traits.conditions
        report = self._verifier.check(
            partial(self._in_our_order, reference.run),
            partial(_run, model),
            partial(self._layers, reference.graph),
            replace(self._traits, conditions=probe and partial(self._in_our_order, probe)),
        )
        report.warnings.extend(warnings)
        return report

    def _layers(self, source: Graph, sample: Values) -> Iterator[tuple[str, Array, Array]]:
        """From a second model, in which each node's result is an output."""
        graph, made = (
            fused(self._graph),
            {name for node in source.nodes for name in node.outputs if name},
        )
        layers = {node.outputs[0]: node.name for node in graph.nodes if node.outputs[0] in made}
        graph = replace(graph, outputs=[onnx.ValueInfoProto(name=name) for name in layers])
        model = Model(partial(self._save, graph), Options(), self._context.handles.make_room)
        with closing(model):
            got = _run(model, sample)
        wanted = self._in_our_order(Reference(source.cut(list(layers))).run, sample)
        return ((layer, wanted[name], got[name]) for name, layer in layers.items())

    def _save(self, graph: Graph, folder: Path) -> Source:
        return saved_model.save(
            graph, self._inputs, self._order, folder, self._context.check_cancelled
        )

    def _order(self, rank: int) -> Order:
        return channels_last(rank) if self._channels_last and rank == 4 else tuple(range(rank))

    def _port(self, spec: TensorSpec) -> TensorSpec:
        spec.shape[:] = [spec.shape[axis] for axis in self._order(len(spec.shape))]
        return spec

    def _in_our_order(self, run: Run, sample: Values) -> Values:
        """onnxruntime, with the model's own order of axes on both sides."""
        inputs = {n: a.transpose([*np.argsort(self._order(a.ndim))]) for n, a in sample.items()}
        return {n: a.transpose(self._order(a.ndim)) for n, a in run(inputs).items()}


def _run(model: Model, sample: Values) -> Values:
    entry = model.entry_point("")
    outputs = model.function(entry)([to_tensor(sample[spec.name]) for spec in entry.specs])
    return {
        port.spec.name: to_numpy(each) for port, each in zip(entry.outputs, outputs, strict=True)
    }
