"""Reads a NetParameter from text or binary, whichever the file holds."""

import re

from google.protobuf import text_format
from google.protobuf.message import DecodeError

from outboard.caffe.v1.schema_pb2 import NetParameter
from outboard.errors import InvalidModelError
from outboard_workers.core.runtime.text import UTF16_MARKS, decode_text

# A binary net has tags and lengths below 0x20 from its first bytes on.
_CONTROL_BYTE = re.compile(rb"[\x00-\x08\x0e-\x19\x1c-\x1f]")


def is_text(content: bytes) -> bool:
    return content.startswith(UTF16_MARKS) or not _CONTROL_BYTE.search(content, 0, 4096)


def read_net(content: bytes, what: str) -> NetParameter:
    net = _from_text(content, what) if is_text(content) else _from_binary(content, what)
    if not (net.layer or net.layers or net.input):
        raise InvalidModelError(f"{what} has no layers, so it is not a Caffe net")
    if not net.IsInitialized():
        raise InvalidModelError(f"{what} has a clip_param without its min or max")
    return net


def _from_text(content: bytes, what: str) -> NetParameter:
    try:
        return text_format.Parse(decode_text(content), NetParameter())
    except text_format.ParseError as error:
        # The parser's own message starts with the position and may quote a line of any length.
        problem = re.sub(r"^\d+:\d+ : ('.*': )?", "", str(error)).replace("outboard.caffe.v1.", "")
        place = f"line {error.GetLine()}, column {error.GetColumn()}"
        raise InvalidModelError(f"{what} does not parse at {place}: {problem}") from None


def _from_binary(content: bytes, what: str) -> NetParameter:
    try:
        return NetParameter.FromString(content)
    except DecodeError:
        raise InvalidModelError(
            f"{what} is neither a prototxt nor a whole .caffemodel; it may have been cut short"
        ) from None
