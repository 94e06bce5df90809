"""Selects a net's layers, and connects each to the blobs that it reads and writes."""

from collections import Counter
from collections.abc import Mapping

from outboard.caffe.v1.schema_pb2 import LayerParameter, NetState
from outboard.errors import LimitExceededError
from outboard_workers.caffe.layers.base import Shape, Shapes, behaviour_of
from outboard_workers.caffe.layers.reshaping import Overwritten
from outboard_workers.caffe.messages.problems import Severity
from outboard_workers.caffe.messages.reflection import first_suggestions
from outboard_workers.caffe.model import forks
from outboard_workers.caffe.model.loader import Source
from outboard_workers.caffe.model.nodes import Layer, Version
from outboard_workers.caffe.model.phases import is_selected
from outboard_workers.caffe.model.shape_inference import Shaper

MAX_CONNECTIONS = 100_000  # Limit: Bottoms and tops in a net (LIMIT_EXCEEDED)


class Wiring:
    def __init__(self, source: Source, state: NetState, input_shapes: Mapping[str, Shape]) -> None:
        self.layers: list[Layer] = []
        self.steps: list[Layer] = []
        self.blobs: dict[str, Version] = {}
        self.inputs: dict[str, Version] = {}
        #: For each blob, a layer that has read it since it was last written.
        self.readers: dict[str, str] = {}
        self.suggest = first_suggestions()
        self._state, self._input_shapes, self._is_binary = state, input_shapes, source.is_binary
        self._shaper = Shaper(input_shapes, self.suggest)
        self._connections = 0
        #: For each blob, all that are the same memory.
        self._memory: dict[str, list[str]] = {}
        self._unparsed = {p.layer for p in source.problems if p.severity == Severity.ERROR}
        definitions = source.definition.layer
        self._in_other_states = {
            top for each in definitions if not is_selected(each, state) for top in each.top
        }
        for index, definition in enumerate(definitions):
            # Caffe writes a phase on each layer of a snapshot, whose rules it has applied already.
            is_snapshot = source.is_binary and definition.HasField("phase")
            if is_snapshot or is_selected(definition, state):
                line = source.lines[index] if source.lines else 0
                self._add(Layer(behaviour_of(definition, state.phase), line))

    def _add(self, layer: Layer) -> None:
        definition = layer.definition
        self._count(len(definition.bottom) + len(definition.top))
        for finding in forks.layer_findings(layer.behaviour, self._is_binary, self.suggest):
            layer.report(*finding)
        if self._connect(layer):
            self._shaper.infer(layer)
        self.layers.append(layer)
        self.steps.append(layer)
        self.readers.update(dict.fromkeys(definition.bottom, layer.name))
        tops = layer.shapes.tops if layer.shapes else []
        for index, name in enumerate(definition.top):
            version = Version(name, layer, tops[index] if tops else None)
            # What a layer cannot compute, the caller may feed.
            feedable = not (definition.bottom or layer.params) or not layer.shapes
            fed = feedable and name in self._input_shapes and name not in self.blobs
            if fed or layer.behaviour.is_input:
                version.shape, version.is_input = self._input_shapes.get(name, version.shape), True
                self.inputs[name] = version
            layer.writes.append(version)
            self._write(version)

    def _count(self, connections: int) -> None:
        self._connections += connections
        if self._connections > MAX_CONNECTIONS:
            raise LimitExceededError(
                f"a net has at most {MAX_CONNECTIONS} bottoms and tops, with those that work in "
                "place reaches through shared memory"
            )

    def _connect(self, layer: Layer) -> bool:
        """Whether it is wired as Caffe requires."""
        definition, before = layer.definition, len(layer.problems)
        for name in definition.bottom:
            if version := self.blobs.get(name):
                layer.reads.append(version)
                version.readers.append(layer)
                layer.in_doubt |= version.producer.in_doubt and not version.is_input
            else:
                layer.report(Severity.ERROR, self._missing(name))
        self._check_tops(layer)
        for count, noun, blobs in (
            (len(definition.loss_weight), "loss_weight", definition.top or [""]),
            (len(definition.propagate_down), "propagate_down", definition.bottom),
        ):
            if count not in (0, len(blobs)):
                layer.report(Severity.ERROR, f"it has {count} of {noun} for {len(blobs)} blobs")
        if definition.include and definition.exclude:
            layer.report(Severity.ERROR, "it has both include and exclude rules")
        if not definition.type and layer.name not in self._unparsed:
            layer.report(Severity.ERROR, "it has no type")
        return len(layer.problems) == before and layer.name not in self._unparsed

    def _missing(self, bottom: str) -> str:
        if bottom in self._in_other_states:
            hint = " in this phase, level and stage"
        else:
            hint = self.suggest(bottom, self.blobs)
        return f"no earlier layer produces its bottom {bottom!r}{hint}"

    def _check_tops(self, layer: Layer) -> None:
        bottoms, earlier = layer.definition.bottom, set()
        reads = Counter(bottoms)
        for index, name in enumerate(layer.definition.top):
            in_place = bottoms[index : index + 1] == [name]
            if (name in self.blobs and not in_place) or name in earlier:
                layer.report(Severity.ERROR, f"its top {name!r} has already been produced")
            elif in_place and (name in self.readers or reads[name] > 1):
                other = self.readers.get(name, layer.name)
                message = f"it works in place on {name!r}, which layer {other!r} also reads"
                layer.report(Severity.ERROR, message)
            elif in_place and layer.behaviour.in_place == "refused":
                layer.report(Severity.ERROR, "it cannot work in place")
            earlier.add(name)

    def _write(self, version: Version) -> None:
        name, layer = version.blob, version.producer
        self.readers.pop(name, None)
        if name in self.blobs:
            self._count(len(self._memory[name]) - 1)
            for other in self._memory[name]:
                if other != name:
                    self._overwrite(other, version)
        elif layer.behaviour.shares_memory and layer.reads:
            self._memory[name] = self._memory[layer.reads[0].blob]
            self._memory[name].append(name)
        else:
            self._memory[name] = [name]
        self.blobs[name] = version

    def _overwrite(self, name: str, content: Version) -> None:
        definition = LayerParameter(name=content.producer.name, top=[name])
        step, before = Layer(Overwritten(definition, self._state.phase)), self.blobs[name]
        step.reads, step.writes = [content, before], [Version(name, step, before.shape)]
        if content.shape is not None and before.shape is not None:
            step.shapes = Shapes([before.shape])
        content.readers.append(step)
        self.steps.append(step)
        self.blobs[name] = step.writes[0]
