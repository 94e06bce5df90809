"""What the client and the workers agree on, beyond the generated messages."""

from typing import Final

from outboard.v1.constants_pb2 import Protocol

#: Each worker and its usual port.
WORKERS: Final = {
    "pytorch": 7701,
    "tensorflow": 7702,
    "tflite": 7703,
    "caffe": 7704,
}
#: A worker's usual HTTP port is this far above that.
HTTP_PORT_OFFSET: Final = 1000

#: Where Linux keeps POSIX shared memory.
SHARED_MEMORY_FOLDER: Final = "/dev/shm"
#: Begins the name of the object through which a client on the worker's host uploads.
UPLOAD_KEY_PREFIX: Final = "outboard-upload-"

#: To the health service, "" is readiness and this is liveness.
LIVENESS_SERVICE: Final = "liveness"

PROTOCOL: Final = Protocol()
LEASE_HEADER: Final = PROTOCOL.lease_header
SEQUENCE_HEADER: Final = PROTOCOL.sequence_header
REQUEST_ID_HEADER: Final = PROTOCOL.request_id_header
REASON_TRAILER: Final = PROTOCOL.reason_trailer
METADATA_TRAILER_PREFIX: Final = PROTOCOL.metadata_trailer_prefix
#: The metadata of a failure that should end by itself.
TRANSIENT: Final = {PROTOCOL.transient_key: "true"}
INLINE_BYTES: Final = PROTOCOL.inline_bytes
MAX_MESSAGE_BYTES: Final = PROTOCOL.max_message_bytes  # Limit: One message (LIMIT_EXCEEDED)
