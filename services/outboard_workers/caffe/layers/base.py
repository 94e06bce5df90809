"""What a layer type says about itself, and the checks that the types share."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, NamedTuple, Protocol, TypeAlias

import numpy as np

from outboard.caffe.v1.schema_pb2 import TEST, FillerParameter, LayerParameter
from outboard.wire.tensors import MAX_RANK, Array
from outboard_workers.caffe.layers.onnx_builder import Dims, Graph, Value

Shape: TypeAlias = tuple[int, ...]
Bottoms: TypeAlias = Sequence[Shape]
Tops: TypeAlias = Value | Sequence[Value]
#: "unsafe": Caffe allows it, and overwrites numbers that it has yet to read.
InPlace: TypeAlias = Literal["safe", "unsafe", "refused"]

LOWEST = float(np.finfo(np.float32).min)


class LayerError(Exception):
    """Caffe would refuse the layer. The message need not name it."""


class NotInferableError(Exception):
    """The layer may be valid, but its shapes are not in the file."""


class NotConvertibleError(Exception):
    """The layer is valid, and has no form in ONNX."""


@dataclass
class Shapes:
    #: It may list more than the layer has, if the last are optional.
    tops: list[Shape]
    params: list[Shape] = field(default_factory=list)
    #: An axis of the tops whose size depends on the numbers in the bottoms.
    counted_axis: int | None = None
    #: Its ONNX form holds for these heights and widths alone.
    fixed_size: bool = False
    #: One item of a batch affects another's result.
    mixes_items: bool = False


class Affine(NamedTuple):
    """``x * scale + shift``, with one number of each for every place along an axis."""

    axis: int
    scale: Array
    shift: Array


class Site(Protocol):
    """A layer's place in the graph that is being built."""

    @property
    def graph(self) -> Graph: ...

    @property
    def bottoms(self) -> Sequence[Value]: ...

    @property
    def top_shapes(self) -> Sequence[Dims]: ...

    @property
    def arrays(self) -> Sequence[Array]:
        """The layer's learned blobs."""

    @property
    def states(self) -> list[Value]:
        """Its ``kept_states`` after the last pass, to replace with this one's. Empty: zeros."""

    def param(self, index: int, array: Array | None = None) -> Value:
        """A learned blob as an initializer, or under its name, ``array`` in its place."""


class LayerType:
    """One layer's behaviour. The defaults are those of a layer that works on each element.

    A subclass registers itself under its own name, or under the ``names`` of its class statement.
    """

    registry: ClassVar[dict[str, type["LayerType"]]] = {}

    #: The field of LayerParameter that holds its settings.
    settings_field: ClassVar[str] = ""
    bottoms: ClassVar[int | range] = 1
    tops: ClassVar[int | range] = 1
    in_place: ClassVar[InPlace] = "unsafe"
    #: Its tops are fed by the caller.
    is_input: bool = False
    #: Its first axis is time, and its second the batch.
    is_sequential: ClassVar[bool] = False

    def __init_subclass__(cls, names: Sequence[str] | None = None) -> None:
        cls.registry.update(dict.fromkeys([cls.__name__] if names is None else names, cls))

    def __init__(self, layer: LayerParameter, phase: int) -> None:
        self.layer = layer
        self.testing = (layer.phase if layer.HasField("phase") else phase) == TEST
        self.settings: Any = getattr(layer, self.settings_field, None)

    def shapes(self, bottoms: Bottoms) -> Shapes:
        """Also checks the settings, as Caffe does when it sets the layer up."""
        return Shapes([bottoms[0]])

    def emit(self, site: Site) -> Tops:
        raise NotConvertibleError("it has no form in ONNX")

    def flops(self, bottoms: Bottoms, shapes: Shapes) -> int:
        """Two for a multiplication with its addition, and one for any other step on a number."""
        return math.prod(shapes.tops[0]) if shapes.tops else 0

    def fillers(self) -> list[FillerParameter]:
        """What Caffe puts in each learned blob before it loads weights."""
        return []

    @property
    def shares_memory(self) -> bool:
        """Its tops are its bottom's own memory, so work in place on one changes them all."""
        return False

    @property
    def kept_states(self) -> Sequence[str]:
        """What it keeps from one pass to the next. Each is shaped as one step of its top."""
        return ()

    def as_affine(self, arrays: Sequence[Array], bottom: Shape) -> Affine | str | None:
        """For folding: what it computes, or why it is not that simple. None: it never is."""
        return None

    def absorb(self, arrays: Sequence[Array], affine: Affine, top: Shape) -> list[Array] | str:
        """For folding: its weights and bias with ``affine`` after them, or why not."""
        return "is not a convolution, a deconvolution or an inner product"

    def require_testing(self) -> None:
        if not self.testing:
            raise NotConvertibleError("it is random in the TRAIN phase; load the net for TEST")

    def infer(self, bottoms: Bottoms) -> Shapes:
        shapes = self.shapes(bottoms)
        del shapes.tops[len(self.layer.top) :]
        for shape in (*shapes.tops, *shapes.params):
            require(len(shape) <= MAX_RANK, f"it would make a blob of more than {MAX_RANK} axes")
            if min(shape, default=0) < 0:
                raise LayerError(f"it would make a blob of the impossible shape {list(shape)}")
        return shapes

    def check_counts(self) -> None:
        for noun, count, allowed in (
            ("bottoms", len(self.layer.bottom), self.bottoms),
            ("tops", len(self.layer.top), self.tops),
        ):
            counts = allowed if isinstance(allowed, range) else range(allowed, allowed + 1)
            endless = counts.stop == sys.maxsize
            wanted = f"{counts.start} or more" if endless else " or ".join(map(str, counts))
            require(count in counts, f"it has {count} {noun}, and takes {wanted}")


class Rearranging(LayerType, names=()):
    """A layer that only moves numbers."""

    def flops(self, bottoms: Bottoms, shapes: Shapes) -> int:
        return 0


class UnknownType(LayerType, names=()):
    bottoms = tops = range(sys.maxsize)
    in_place = "safe"

    def shapes(self, bottoms: Bottoms) -> Shapes:
        raise NotInferableError(self.cause)

    @property
    def cause(self) -> str:
        return f"unknown layer type {self.layer.type!r}"


def behaviour_of(layer: LayerParameter, phase: int) -> LayerType:
    return LayerType.registry.get(layer.type, UnknownType)(layer, phase)


def at_least(count: int) -> range:
    return range(count, sys.maxsize)


def require(condition: object, problem: str) -> None:
    if not condition:
        raise LayerError(problem)


def canonical_axis(axis: int, shape: Dims) -> int:
    if not -len(shape) <= axis < len(shape):
        raise LayerError(f"a blob of shape {list(shape)} has no axis {axis}")
    return axis % len(shape)


def as_image(shape: Shape) -> tuple[int, int, int, int]:
    """Number, channels, height and width, as Caffe's older layers read any blob."""
    require(len(shape) <= 4, f"its bottom has shape {list(shape)}, and it takes at most 4 axes")
    number, channels, height, width = (*shape, 1, 1, 1, 1)[:4]
    return number, channels, height, width


def require_image(shape: Shape) -> tuple[int, int, int, int]:
    require(len(shape) == 4, f"its bottom has shape {list(shape)}, and needs 4 axes")
    return as_image(shape)


def resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def aligned(array: Array, axis: int, rank: int) -> Array:
    """So that it broadcasts against a blob of that rank, from that axis on."""
    return array.reshape(array.shape + (1,) * (rank - axis - array.ndim)) if array.ndim else array


def filler_or(settings: Any, name: str, value: float) -> FillerParameter:
    return getattr(settings, name) if settings.HasField(name) else FillerParameter(value=value)


def absorbed(weights: Array, scale: Array, arrays: Sequence[Array], affine: Affine) -> list[Array]:
    """``scale`` is that of ``affine``, shaped to broadcast against ``weights``."""
    bias = arrays[1] if arrays[1:] else 0
    return [(weights * scale).reshape(arrays[0].shape), bias * affine.scale + affine.shift]
