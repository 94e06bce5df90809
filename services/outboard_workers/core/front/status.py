"""Turns an OutboardError into a gRPC status."""

from typing import NoReturn

import grpc
from google.rpc import error_details_pb2, status_pb2

from outboard import wire
from outboard.errors import OutboardError
from outboard_workers.core.front.calls import one_line

DOMAIN = "outboard"
_MAX_VALUE_BYTES = 200  # Limit: A value of an error's metadata, past which it is truncated


def abort(context: grpc.ServicerContext, error: OutboardError) -> NoReturn:
    message = one_line(error.message)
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
