"""Layers with no bottoms."""

from collections.abc import Sequence
from typing import TypeVar

from outboard.caffe.v1.schema_pb2 import LayerParameter
from outboard_workers.caffe.layers.registry import (
    NotInferableError,
    Shape,
    Shapes,
    at_least,
    layer_type,
    require,
)

T = TypeVar("T")


@layer_type("Input", bottoms=0, tops=at_least(1))
def declared_input(layer: LayerParameter, bottoms: Sequence[Shape]) -> Shapes:
    shapes = [tuple(shape.dim) for shape in layer.input_param.shape]
    if not shapes:
        raise NotInferableError("it declares no shape")
    return Shapes(_one_each(shapes, layer))


@layer_type("DummyData", bottoms=0, tops=at_least(1))
def dummy_data(layer: LayerParameter, bottoms: Sequence[Shape]) -> Shapes:
    settings = layer.dummy_data_param
    if settings.shape:
        return Shapes(_one_each([tuple(shape.dim) for shape in settings.shape], layer))
    sizes = (settings.num, settings.channels, settings.height, settings.width)
    return Shapes(list(zip(*(_one_each(list(size), layer) for size in sizes), strict=True)))


@layer_type("MemoryData", bottoms=0, tops=2)
def memory_data(layer: LayerParameter, bottoms: Sequence[Shape]) -> Shapes:
    settings = layer.memory_data_param
    batch = settings.batch_size
    return Shapes([(batch, settings.channels, settings.height, settings.width), (batch,)])


@layer_type("Parameter", bottoms=0)
def parameter(layer: LayerParameter, bottoms: Sequence[Shape]) -> Shapes:
    shape = tuple(layer.parameter_param.shape.dim)
    return Shapes([shape], [shape])


@layer_type(
    "AnnotatedData",
    "Data",
    "HDF5Data",
    "ImageData",
    "VideoData",
    "WindowData",
    bottoms=0,
    tops=at_least(1),
)
def data_set(layer: LayerParameter, bottoms: Sequence[Shape]) -> Shapes:
    raise NotInferableError("its shapes depend on its data set")


def _one_each(values: list[T], layer: LayerParameter) -> list[T]:
    tops = len(layer.top)
    require(len(values) in (1, tops), f"it has {tops} tops and {len(values)} shapes")
    return values * (tops // len(values))
