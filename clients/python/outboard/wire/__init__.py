"""What the client and the workers agree on, beyond the generated messages."""

from typing import Final

#: Each worker and its usual port.
WORKERS: Final = {
    "pytorch": 7701,
    "tensorflow": 7702,
    "tflite": 7703,
    "caffe": 7704,
}

#: Where Linux keeps POSIX shared memory.
SHARED_MEMORY_FOLDER: Final = "/dev/shm"
#: Begins the name of the object through which a client on the worker's host uploads.
UPLOAD_KEY_PREFIX: Final = "outboard-upload-"

LEASE_HEADER: Final = "outboard-lease"
SEQUENCE_HEADER: Final = "outboard-sequence"
#: A caller may send one. A failure returns it, or the worker's own, as a trailer.
REQUEST_ID_HEADER: Final = "x-request-id"
#: To the health service, "" is readiness and this is liveness.
LIVENESS_SERVICE: Final = "liveness"
REASON_TRAILER: Final = "outboard-reason"
#: Followed by a key of the ErrorInfo's metadata.
METADATA_TRAILER_PREFIX: Final = "outboard-error-"

#: Tensor and file bytes that one call sends by value, each way. Under gRPC's default of 4 MiB.
INLINE_BYTES: Final = 3 << 20
MAX_MESSAGE_BYTES: Final = 128 << 20  # Limit: One message (LIMIT_EXCEEDED)
