"""A picture's bytes as RGB pixels, as transformers' pipelines read them."""

import io
import warnings

from PIL import Image, ImageOps, UnidentifiedImageError

from outboard.errors import InvalidArgumentError, LimitExceededError
from outboard_workers.core.runtime.operations import failing_as

MAX_PIXELS = 64 << 20  # Limit: Pixels in a picture (LIMIT_EXCEEDED)
#: A picture is scaled up by its short side, so a thin one would take any amount of memory.
MAX_ASPECT = 200  # Limit: A picture's long side, in times its short side (LIMIT_EXCEEDED)
_FORMATS = ("JPEG", "PNG", "WEBP")


def decode(data: bytes, what: str = "the picture") -> Image.Image:
    """Turned as its EXIF data says. Transparency is dropped, and an animation is one frame."""
    with (
        failing_as(InvalidArgumentError, f"{what} is damaged"),
        warnings.catch_warnings(action="ignore"),
    ):
        _open(data, what).verify()  # Decoding does not read a PNG's checksums.
        return ImageOps.exif_transpose(_open(data, what)).convert("RGB")


def _open(data: bytes, what: str) -> Image.Image:
    too_many = f"more than {MAX_PIXELS:,} pixels; scale it down"
    try:
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
    except UnidentifiedImageError:
        raise InvalidArgumentError(
            f"{what} is not a JPEG, PNG or WebP file, or its header is damaged; send the file's "
            "own bytes"
        ) from None
    except Image.DecompressionBombError:
        raise LimitExceededError(f"{what} has {too_many}") from None
    size = f"{what} is {image.width} by {image.height}"
    if image.width * image.height > MAX_PIXELS:
        raise LimitExceededError(f"{size}, which is {too_many}")
    if max(image.size) > MAX_ASPECT * min(image.size):
        raise LimitExceededError(f"{size}, so one side is over {MAX_ASPECT} times the other")
    return image
