"""Turns an OutboardError into a gRPC status."""

from typing import NoReturn

import grpc
from google.rpc import error_details_pb2, status_pb2

from outboard import wire
from outboard.errors import OutboardError

DOMAIN = "outboard"
# Clients drop trailers past 8 KiB, and the message travels twice, once percent-encoded.
_MAX_MESSAGE_BYTES = 1400  # Limit: An error's message, past which it is truncated
_MAX_VALUE_BYTES = 200  # Limit: A value of an error's metadata, past which it is truncated


def abort(context: grpc.ServicerContext, error: OutboardError) -> NoReturn:
    message = _one_line(error.message)
    # A header takes only printable ASCII, and these values may quote users' files.
    metadata = {
        key: ascii(value)[1:-1][:_MAX_VALUE_BYTES].strip() for key, value in error.metadata.items()
    }
    status = status_pb2.Status(code=error.code.value[0], message=message)
    status.details.add().Pack(
        error_details_pb2.ErrorInfo(reason=error.reason, domain=DOMAIN, metadata=metadata)
    )
    context.set_trailing_metadata(
        (
            ("grpc-status-details-bin", status.SerializeToString()),
            (wire.REASON_TRAILER, error.reason),
            *((wire.METADATA_TRAILER_PREFIX + key, value) for key, value in metadata.items()),
        )
    )
    context.abort(error.code, message)


def _one_line(text: str) -> str:
    """Messages quote users' files, and end up in terminals and logs."""
    words = " ".join(text[: 4 * _MAX_MESSAGE_BYTES].split())
    encoded = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in words).encode()
    if len(encoded) > _MAX_MESSAGE_BYTES:
        encoded = encoded[:_MAX_MESSAGE_BYTES] + b"..."
    return encoded.decode(errors="ignore")
