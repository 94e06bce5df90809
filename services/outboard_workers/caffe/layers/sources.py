"""Layers that bring numbers into a net."""

from collections.abc import Sequence
from typing import ClassVar, TypeVar

from outboard.caffe.v1.schema_pb2 import FillerParameter, LayerParameter
from outboard_workers.caffe.layers.base import (
    Bottoms,
    NotInferableError,
    Rearranging,
    Shape,
    Shapes,
    Site,
    Tops,
    UnknownType,
    at_least,
    require,
)

T = TypeVar("T")


class Source(Rearranging, names=()):
    bottoms = 0
    tops: ClassVar[int | range] = at_least(1)
    is_input = True

    def one_each(self, values: Sequence[T], noun: str = "shapes") -> list[T]:
        tops = len(self.layer.top)
        require(len(values) in (1, tops), f"it has {tops} tops and {len(values)} {noun}")
        return list(values) * (tops // len(values))


class Input(Source):
    settings_field = "input_param"

    def shapes(self, bottoms: Bottoms) -> Shapes:
        if not self.settings.shape:
            raise NotInferableError("it declares no shape")
        return Shapes(self.one_each([tuple(shape.dim) for shape in self.settings.shape]))


class DummyData(Source):
    """Constants, or where its fillers are random, an input."""

    settings_field = "dummy_data_param"

    def __init__(self, layer: LayerParameter, phase: int) -> None:
        super().__init__(layer, phase)
        self.is_input = any(filler.type != "constant" for filler in self.settings.data_filler)

    def shapes(self, bottoms: Bottoms) -> Shapes:
        settings = self.settings
        self.one_each(settings.data_filler or [None], "fillers")
        sizes = (settings.num, settings.channels, settings.height, settings.width)
        if any(sizes):
            require(not settings.shape, "it has both shape and num, channels, height or width")
            return Shapes(list(zip(*map(self.one_each, sizes), strict=True)))
        return Shapes(self.one_each([tuple(shape.dim) for shape in settings.shape]))

    def emit(self, site: Site) -> Tops:
        fillers = self.one_each(self.settings.data_filler or [FillerParameter()])
        shapes = self.shapes([]).tops
        return [site.graph.full(s, f.value) for s, f in zip(shapes, fillers, strict=True)]


class MemoryData(Source):
    settings_field = "memory_data_param"
    tops = 2

    def shapes(self, bottoms: Bottoms) -> Shapes:
        settings = self.settings
        images = (settings.batch_size, settings.channels, settings.height, settings.width)
        require(all(images), "batch_size, channels, height and width must be positive")
        return Shapes([images, images[:1]])


class Data(
    Source, names=("AnnotatedData", "Data", "HDF5Data", "ImageData", "VideoData", "WindowData")
):
    def shapes(self, bottoms: Bottoms) -> Shapes:
        raise NotInferableError("its shapes depend on its data set")

    def one_image(self) -> Shape | None:
        """The shape of a batch of one, if the settings tell it. In colour, unless they say not."""
        transform, images = self.layer.transform_param, self.layer.image_data_param
        sizes = [
            (transform.crop_size, transform.crop_size),
            (transform.crop_h, transform.crop_w),
            (transform.resize_param.height, transform.resize_param.width),
            (images.new_height, images.new_width),
        ]
        channels = 1 if transform.force_gray or not images.is_color else 3
        if transform.mean_value[1:]:
            channels = len(transform.mean_value)
        return next(((1, channels, *size) for size in sizes if all(size)), None)


class Python(UnknownType):
    """Its code is not in the file. With no bottoms it reads data, which the caller can feed."""

    settings_field = "python_param"

    def __init__(self, layer: LayerParameter, phase: int) -> None:
        super().__init__(layer, phase)
        self.is_input = not layer.bottom

    @property
    def cause(self) -> str:
        return f"it runs the Python class {self.settings.module}.{self.settings.layer}"
