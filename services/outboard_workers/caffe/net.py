"""Builds a net as Caffe does: selects its layers, connects their blobs and infers every shape.

Nothing here raises for a bad net. Each problem is recorded, and the rest is still built.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from outboard.caffe.v1.schema_pb2 import TEST, LayerParameter, NetState, NetStateRule
from outboard.errors import InvalidArgumentError
from outboard.wire.tensors import Array, element_count
from outboard_workers.caffe import fillers, forks
from outboard_workers.caffe.layers.base import (
    LayerError,
    LayerType,
    NotInferableError,
    Shape,
    Shapes,
    UnknownType,
    behaviour_of,
)
from outboard_workers.caffe.layers.losses import Loss
from outboard_workers.caffe.layers.reshaping import Overwritten
from outboard_workers.caffe.messages.reflection import suggestion
from outboard_workers.caffe.problems import Problem, Severity
from outboard_workers.caffe.source import Source
from outboard_workers.core.runtime.inputs import listing

_MAX_ELEMENTS = 2**31 - 1


@dataclass(eq=False)
class Version:
    """A blob between two writes. Each layer that works in place makes another."""

    blob: str
    producer: "Layer"
    shape: Shape | None = None
    #: The caller feeds it.
    is_input: bool = False
    readers: list["Layer"] = field(default_factory=list)


@dataclass(eq=False)
class Param:
    """A learned blob. Layers that share one have the same object."""

    #: The first layer that has it, and its place there.
    name: str
    shape: Shape
    values: Array | None = None
    is_shared: bool = False


@dataclass(eq=False)
class Layer:
    behaviour: LayerType
    line: int = 0
    reads: list[Version] = field(default_factory=list)
    writes: list[Version] = field(default_factory=list)
    #: None where they cannot be inferred.
    shapes: Shapes | None = None
    params: list[Param] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    #: Something unknown, here or upstream, may explain what looks like a mistake.
    in_doubt: bool = False

    def __post_init__(self) -> None:
        self.definition = self.behaviour.layer
        self.name = self.definition.name

    @property
    def bottom_shapes(self) -> list[Shape]:
        return [version.shape for version in self.reads if version.shape is not None]

    @property
    def param_shapes(self) -> list[Shape]:
        return self.shapes.params if self.shapes else [param.shape for param in self.params]

    @property
    def arrays(self) -> list[Array] | None:
        """Its learned blobs, or None if any has no numbers."""
        pairs = zip(self.params, self.param_shapes, strict=True)
        arrays = [param.values.reshape(shape) for param, shape in pairs if param.values is not None]
        return arrays if len(arrays) == len(self.params) else None

    @property
    def flops(self) -> int:
        return self.behaviour.flops(self.bottom_shapes, self.shapes) if self.shapes else 0

    def problem(self, severity: Severity, message: str) -> Problem:
        return Problem(severity, message, self.line, self.name, self.definition.type)

    def report(self, severity: Severity, message: str) -> None:
        self.problems.append(self.problem(severity, message))
        self.in_doubt |= severity == Severity.BLOCKER

    def refuse(self, message: str) -> None:
        self.report(Severity.BLOCKER if self.in_doubt else Severity.ERROR, message)


class Net:
    """It never changes. Other weights or input shapes make another, which shares the arrays."""

    def __init__(self, source: Source, state: NetState, input_shapes: Mapping[str, Shape]) -> None:
        self.source, self.state, self.input_shapes = source, state, input_shapes
        self.layers: list[Layer] = []
        #: The layers, and the writes that reach other blobs through shared memory.
        self.steps: list[Layer] = []
        #: Each blob as it is after a whole pass.
        self.blobs: dict[str, Version] = {}
        self.inputs: dict[str, Version] = {}
        self.own_problems = [Problem(*each) for each in forks.net_findings(source.definition)]
        #: For each blob, a layer that has read it since it was last written.
        self._readers: dict[str, str] = {}
        self._memory: dict[str, list[str]] = {}
        self._shared: dict[str, Param] = {}
        self._unparsed = {p.layer for p in source.problems if p.severity == Severity.ERROR}
        for shape in input_shapes.values():
            element_count(shape)
        for index, definition in enumerate(source.definition.layer):
            # Caffe writes a phase on each layer of a snapshot, whose rules it has applied already.
            if (source.is_binary and definition.HasField("phase")) or _is_selected(
                definition, state
            ):
                line = source.lines[index] if source.lines else 0
                self._add(Layer(behaviour_of(definition, state.phase), line))
        self._load_weights()
        if pinned := [e.name for e in self.layers if e.behaviour.testing != (state.phase == TEST)]:
            note = f"{len(pinned)} layers, from {pinned[0]!r} on, set their own phase, and keep it"
            self.own_problems.append(Problem(Severity.WARNING, note))
        for name in input_shapes.keys() - self.inputs.keys():
            raise InvalidArgumentError(
                f"the net has no input {name!r}; its inputs are {listing(self.inputs)}"
            )

    @property
    def outputs(self) -> list[str]:
        return sorted(self.blobs.keys() - self._readers.keys())

    @property
    def blob_shapes(self) -> dict[str, Shape | None]:
        """With the top that Caffe gives a loss that has none, under the name that Caffe shows."""
        shapes = {name: version.shape for name, version in self.blobs.items()}
        if any(isinstance(e.behaviour, Loss) and not e.writes for e in self.layers):
            shapes["(automatic)"] = ()
        return shapes

    @property
    def problems(self) -> list[Problem]:
        of_layers = (problem for layer in self.layers for problem in layer.problems)
        return sorted([*self.source.problems, *self.own_problems, *of_layers], key=lambda p: p.line)

    @property
    def params(self) -> list[Param]:
        return list(dict.fromkeys(param for layer in self.layers for param in layer.params))

    def layer(self, name: str) -> Layer:
        """Of several with one name, the first that learns anything, which gets the weights."""
        if not (named := [layer for layer in self.layers if layer.name == name]):
            hint = suggestion(name, (layer.name for layer in self.layers))
            raise InvalidArgumentError(f"the net has no layer {name!r}{hint}")
        return next((layer for layer in named if layer.params), named[0])

    def resized(self, shapes: Mapping[str, Shape]) -> "Net":
        if all(name in self.inputs and self.inputs[name].shape == shapes[name] for name in shapes):
            return self
        return Net(self.source, self.state, {**self.input_shapes, **shapes})

    def upstream(self, wanted: Iterable[Version]) -> tuple[list[Layer], list[Version]]:
        """The steps and the inputs that some blobs depend on."""
        needed, steps = set(wanted), []
        for step in reversed(self.steps):
            if any(version in needed and not version.is_input for version in step.writes):
                needed.update(step.reads)
                steps.append(step)
        return steps[::-1], [version for version in self.inputs.values() if version in needed]

    def layers_among(self, steps: Iterable[Layer]) -> list[Layer]:
        wanted = set(steps)
        return [layer for layer in self.layers if layer in wanted]

    def _add(self, layer: Layer) -> None:
        for finding in forks.layer_findings(layer.behaviour, self.source.is_binary):
            layer.report(*finding)
        if self._connect(layer):
            self._infer(layer)
        self.layers.append(layer)
        self.steps.append(layer)
        definition, tops = layer.definition, layer.shapes.tops if layer.shapes else []
        self._readers.update(dict.fromkeys(definition.bottom, layer.name))
        for index, name in enumerate(definition.top):
            version = Version(name, layer, tops[index] if tops else None)
            # What a layer cannot compute, the caller may feed.
            feedable = not (definition.bottom or layer.params) or not layer.shapes
            fed = feedable and name in self.input_shapes and name not in self.blobs
            if fed or layer.behaviour.is_input:
                version.shape, version.is_input = self.input_shapes.get(name, version.shape), True
                self.inputs[name] = version
            layer.writes.append(version)
            self._write(version)

    def _connect(self, layer: Layer) -> bool:
        """Whether it is wired as Caffe requires."""
        definition, behaviour, before = layer.definition, layer.behaviour, len(layer.problems)
        for name in definition.bottom:
            if version := self.blobs.get(name):
                layer.reads.append(version)
                version.readers.append(layer)
                layer.in_doubt |= version.producer.in_doubt and not version.is_input
            else:
                layer.report(Severity.ERROR, self._missing(name))
        for index, name in enumerate(definition.top):
            in_place = definition.bottom[index : index + 1] == [name]
            if (name in self.blobs and not in_place) or name in definition.top[:index]:
                layer.report(Severity.ERROR, f"its top {name!r} has already been produced")
            elif in_place and (name in self._readers or definition.bottom[:].count(name) > 1):
                other = self._readers.get(name, layer.name)
                message = f"it works in place on {name!r}, which layer {other!r} also reads"
                layer.report(Severity.ERROR, message)
            elif in_place and behaviour.in_place == "refused":
                layer.report(Severity.ERROR, "it cannot work in place")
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
        others = (each for each in self.source.definition.layer if bottom in each.top)
        if any(not _is_selected(other, self.state) for other in others):
            hint = " in this phase, level and stage"
        else:
            hint = suggestion(bottom, self.blobs)
        return f"no earlier layer produces its bottom {bottom!r}{hint}"

    def _infer(self, layer: Layer) -> None:
        behaviour, definition = layer.behaviour, layer.definition
        try:
            behaviour.check_counts()
            if len(layer.bottom_shapes) < len(layer.reads) and not isinstance(
                behaviour, UnknownType
            ):
                return None
            shapes = behaviour.infer(layer.bottom_shapes)
            for shape in (*shapes.tops, *shapes.params):
                if math.prod(size or 1 for size in shape) > _MAX_ELEMENTS:
                    raise LayerError(f"a blob of shape {list(shape)} passes Caffe's limit of 2^31")
        except LayerError as error:
            return layer.refuse(str(error))
        except NotInferableError as cause:
            missing = [name for name in definition.top if name not in self.input_shapes]
            if not behaviour.is_input:
                close = suggestion(definition.type, LayerType.registry.keys() - {definition.type})
                layer.report(Severity.BLOCKER, f"{cause}{close}")
            elif missing:
                layer.report(Severity.WARNING, f"{cause}; give input shapes for {listing(missing)}")
            return None
        layer.shapes = shapes
        if behaviour.in_place == "unsafe" and set(definition.top) & set(definition.bottom):
            note = "Caffe may overwrite its bottom while reading it; here it gets a top of its own"
            layer.report(Severity.WARNING, note)
        return self._make_params(layer, shapes.params)

    def _make_params(self, layer: Layer, shapes: list[Shape]) -> None:
        specs = layer.definition.param
        if len(specs) > len(shapes):
            layer.refuse(f"it has {len(specs)} of param for {len(shapes)} learned blobs")
        for filler in layer.behaviour.fillers()[: len(shapes)]:
            if filler.type not in fillers.KNOWN:
                layer.report(Severity.WARNING, f"unknown filler type {filler.type!r}")
        for index, shape in enumerate(shapes):
            param = Param(f"{layer.name}.{index}", shape)
            if index < len(specs) and (spec := specs[index]).name:
                owner = self._shared.setdefault(spec.name, param)
                loosely = spec.share_mode == spec.PERMISSIVE
                if owner.shape == shape or (loosely and math.prod(owner.shape) == math.prod(shape)):
                    owner.is_shared |= owner is not param
                    param = owner
                else:
                    layer.refuse(
                        f"it shares {spec.name!r}, of shape {list(owner.shape)}, and needs "
                        f"{list(shape)}"
                    )
            layer.params.append(param)

    def _write(self, version: Version) -> None:
        name, layer = version.blob, version.producer
        self._readers.pop(name, None)
        if name in self.blobs:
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
        step, before = Layer(Overwritten(definition, self.state.phase)), self.blobs[name]
        step.reads, step.writes = [content, before], [Version(name, step, before.shape)]
        if content.shape is not None and before.shape is not None:
            step.shapes = Shapes([before.shape])
        content.readers.append(step)
        self.steps.append(step)
        self.blobs[name] = step.writes[0]

    def _load_weights(self) -> None:
        """As in Caffe, layers match by name, and those that only the weights have are ignored."""
        by_name = {layer.name: layer for layer in reversed(self.layers)}
        by_name |= {layer.name: layer for layer in reversed(self.layers) if layer.params}
        for name, stored in self.source.weights.items():
            if not (layer := by_name.get(name)):
                continue
            if not layer.shapes:
                layer.params = [Param(f"{name}.{i}", b.shape) for i, b in enumerate(stored)]
            if len(stored) != len(layer.params):
                layer.refuse(
                    f"it takes {len(layer.params)} blobs, and the weights have {len(stored)}"
                )
                continue
            for index, (blob, shape) in enumerate(zip(stored, layer.param_shapes, strict=True)):
                if blob.flaw:
                    layer.report(Severity.ERROR, f"its blob {index} {blob.flaw}")
                elif layer.shapes and not blob.fits(shape):
                    layer.refuse(
                        f"its blob {index} has shape {list(blob.shape)} in the weights and "
                        f"{list(shape)} in the net"
                    )
                else:
                    layer.params[index].values = blob.values
        if self.source.weights:
            for layer in self.layers:
                if layer.arrays is None and not layer.problems:
                    _fill(layer)


def _fill(layer: Layer) -> None:
    """Caffe leaves a layer that the weights lack as its fillers made it, and says nothing."""
    unset = [
        (param, fillers.fill(filler, param.shape))
        for param, filler in zip(layer.params, layer.behaviour.fillers(), strict=False)
        if param.values is None
    ]
    if any(values is None for _, values in unset):
        return layer.report(Severity.BLOCKER, "the weights lack it, and its filler is random")
    for param, values in unset:
        param.values = values
    return layer.report(Severity.WARNING, "the weights lack it, so it keeps its fillers' numbers")


def _is_selected(layer: LayerParameter, state: NetState) -> bool:
    if layer.include and layer.exclude:
        return True  # So that it is reported in every state.
    if layer.include:
        return any(_meets(state, rule) for rule in layer.include)
    return not any(_meets(state, rule) for rule in layer.exclude)


def _meets(state: NetState, rule: NetStateRule) -> bool:
    stages = set(state.stage)
    return (
        (not rule.HasField("phase") or rule.phase == state.phase)
        and (not rule.HasField("min_level") or state.level >= rule.min_level)
        and (not rule.HasField("max_level") or state.level <= rule.max_level)
        and stages.issuperset(rule.stage)
        and stages.isdisjoint(rule.not_stage)
    )
