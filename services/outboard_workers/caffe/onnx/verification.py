"""Holds what is made from a net, its ONNX or its folded form, to the net's own results."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TypeAlias

import numpy as np

from outboard.errors import InvalidArgumentError, UnsupportedError
from outboard.v1.tensor_pb2 import DATA_TYPE_FLOAT32, Tensor, TensorSpec
from outboard.v1.verification_pb2 import Verification, VerifyOptions
from outboard.wire.tensors import Array
from outboard_workers.caffe.layers.detection import DetectionOutput
from outboard_workers.caffe.layers.selection import ArgMax
from outboard_workers.caffe.model.net import Net
from outboard_workers.caffe.onnx.dynamic_shapes import DynamicAxes
from outboard_workers.caffe.onnx.exporter import Cut
from outboard_workers.caffe.onnx.runner import Runner
from outboard_workers.core.runtime.agreement import Values
from outboard_workers.core.runtime.context import Context
from outboard_workers.core.runtime.verification import Verifier, unverified
from outboard_workers.interchange import reading
from outboard_workers.interchange.graph import Graph
from outboard_workers.interchange.reference import Reference

#: Gives these blobs, for a sample.
_Run: TypeAlias = Callable[[Sequence[str], Values], Values]


class Check:
    """Made before the work starts, as its ``Verifier`` is."""

    def __init__(
        self,
        cut: Cut,
        options: VerifyOptions,
        context: Context,
        bind: Callable[[Sequence[Tensor]], Values],
        dynamic_batch: bool = True,
    ) -> None:
        self._cut, self._obstacle = cut, ""
        specs = []
        try:
            cut.check()
            axes = DynamicAxes(cut.steps, cut.inputs, batch=dynamic_batch, image=False)
            for version in cut.inputs:
                shape = [-1 if size is None else size for size in axes.dims(version)]
                specs.append(TensorSpec(name=version.blob, dtype=DATA_TYPE_FLOAT32, shape=shape))
        except (InvalidArgumentError, UnsupportedError) as error:
            self._obstacle = error.message
        self._verifier = Verifier(options, specs, context, bind=bind)

    def of_file(self, path: Path, expose_state: bool) -> Verification:
        def run(blobs: Sequence[str], sample: Values) -> Values:
            graph = reading.read(path)
            # An input keeps its name, so an output that was written over it has another.
            names = {v.blob: o.name for v, o in zip(self._cut.outputs, graph.outputs, strict=False)}
            wanted = [names.get(blob, blob) for blob in blobs]
            feeds = {**sample, **(self._first_states(graph, sample) if expose_state else {})}
            return dict(zip(blobs, Reference(graph.cut(wanted)).run(feeds).values(), strict=True))

        return self._against(run, list(self._cut.net.blobs))

    def of_net(self, other: Net) -> Verification:
        return self._against(partial(_run, other), list(other.blobs))

    def _first_states(self, graph: Graph, sample: Values) -> Values:
        net = self._cut.net.resized({name: array.shape for name, array in sample.items()})
        states = Cut(net, [version.blob for version in self._cut.outputs]).states
        inputs = graph.inputs[len(graph.inputs) - len(states) :]
        return {
            value.name: np.zeros((step.writes[0].shape or ())[1:], np.float32)
            for value, (step, _) in zip(inputs, states, strict=True)
        }

    def _against(self, converted: _Run, its_blobs: Sequence[str]) -> Verification:
        if self._obstacle and not self._verifier.samples:
            return unverified(self._obstacle)
        net, outputs = self._cut.net, _steady_outputs(self._cut)
        common = set(its_blobs) - net.inputs.keys()
        inner = [
            version
            for step in self._cut.steps
            for version in step.writes
            if version.blob in common and version is net.blobs[version.blob]
        ]

        def layers(sample: Values) -> Iterator[tuple[str, Array, Array]]:
            blobs = [version.blob for version in inner]
            before, after = _run(net, blobs, sample), converted(blobs, sample)
            return ((v.producer.name, before[v.blob], after[v.blob]) for v in inner)

        def source(sample: Values) -> Values:
            try:
                return _run(net, outputs, sample)
            except InvalidArgumentError as error:
                if self._verifier.samples:
                    raise
                raise UnsupportedError(error.message) from None  # Another batch size may do.

        return self._verifier.check(source, partial(converted, outputs), layers)


def _run(net: Net, blobs: Sequence[str], sample: Values) -> Values:
    """With a runner of its own, so that no session or state outlives the check."""
    return Runner(net).run(sample, blobs)


def _steady_outputs(cut: Cut) -> list[str]:
    """A layer that picks winners gives way to its bottoms, as rounding decides its near ties."""
    blobs = []
    for version in cut.outputs:
        picks = isinstance(version.producer.behaviour, DetectionOutput | ArgMax)
        reads = version.producer.reads if picks else []
        inner = [v for v in reads if v is cut.net.blobs[v.blob] and v.blob not in cut.net.inputs]
        blobs += [each.blob for each in inner or [version]]
    return list(dict.fromkeys(blobs))
