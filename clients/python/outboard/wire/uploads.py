"""The name of the shared memory through which a client on the worker's host uploads."""

import hashlib
from pathlib import Path

from outboard import wire


def staging_path(lease_id: str) -> Path:
    """The worker removes it when the lease ends. Other users see it, so it hides the lease's id."""
    digest = hashlib.sha256(lease_id.encode()).hexdigest()
    return Path(wire.SHARED_MEMORY_FOLDER, wire.UPLOAD_KEY_PREFIX + digest[:32])
