"""The parts of a built net: its layers, the blobs between them, and what they have learned."""

from dataclasses import dataclass, field

from outboard.wire.tensors import Array
from outboard_workers.caffe.layers.base import LayerType, Shape, Shapes
from outboard_workers.caffe.messages.problems import Problem, Severity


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
