"""The link between the front and one runtime process.

The two take turns. A turn is a small frame on a socket, with its payload in memory that both have
mapped, so one buffer serves both directions and its pages are reused from call to call.

A unary call is CALL, then REPLY or ERROR. In a stream, whoever wants a message sends NEXT and gets
ITEM or END; the front may send ABORT instead. REPLY or ERROR ends a stream too.
Before it answers an ITEM, the front may make unary calls of out-of-band methods.
"""

import enum
import fcntl
import json
import mmap
import os
import select
import socket
import struct
import sys
import tempfile
from dataclasses import dataclass
from typing import Literal, TypeAlias

from outboard import wire
from outboard.errors import LimitExceededError, OutboardError
from outboard.wire.sizes import format_size
from outboard.wire.tensors import Bytes

_FRAME = struct.Struct("=BqQ")
# At the buffer's start: whether the running call is cancelled or asked to pause, and its number.
_CALL = struct.Struct("=??Q")
_PAYLOAD_START = mmap.PAGESIZE
_BUFFER_BYTES = _PAYLOAD_START + wire.MAX_MESSAGE_BYTES
# Pages past this are given back after use. Chunks and inline tensors stay below it.
_KEPT_BYTES = 4 << 20
# More than a status carries. A message may quote a request, and the front keeps it for retries.
_ERROR_CHARACTERS = 6000

ProcessKind: TypeAlias = Literal["lease", "model", "job", "pool"]


class Kind(enum.IntEnum):
    START = enum.auto()
    CALL = enum.auto()
    NEXT = enum.auto()
    ITEM = enum.auto()
    END = enum.auto()
    ABORT = enum.auto()
    #: The number is the microseconds that the call took.
    REPLY = enum.auto()
    ERROR = enum.auto()
    #: From the fork server, when the process has ended. The number is its exit code.
    EXIT = enum.auto()
    #: In place of any answer: the process cannot go on, and ends. The payload says why.
    FAULT = enum.auto()


@dataclass(frozen=True)
class Start:
    """The payload of START, as JSON. The answer is a REPLY whose number is the process id."""

    kind: ProcessKind
    #: Which lease, model or job, for people.
    name: str
    scratch: str
    max_bytes: int
    max_physical_bytes: int
    max_handles: int
    #: Whether its client may attach shared memory.
    shares_memory: bool
    #: The most that it could ever use: its quota, or else the worker's whole budget.
    memory_limit: int

    @property
    def leased(self) -> bool:
        return self.kind == "lease"


def create_channel() -> tuple[socket.socket, socket.socket]:
    """On a stream, Linux would also wake each reader whenever the other end read its frame."""
    return socket.socketpair(
        type=socket.SOCK_SEQPACKET if sys.platform == "linux" else socket.SOCK_STREAM
    )


def create_buffer(workspace_bytes: int = 0) -> int:
    """A descriptor for the shared memory. It has no name, and only touched pages take space."""
    if sys.platform == "linux":
        descriptor = os.memfd_create("outboard-link", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        os.ftruncate(descriptor, _BUFFER_BYTES + workspace_bytes)
        # If the runtime could shrink it, the front would die of SIGBUS.
        fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
        return descriptor
    with tempfile.TemporaryFile() as file:
        file.truncate(_BUFFER_BYTES + workspace_bytes)
        return os.dup(file.fileno())


def exit_frame(code: int) -> bytes:
    return _FRAME.pack(Kind.EXIT, code, 0)


def pack_error(error: OutboardError) -> bytes:
    return json.dumps([error.reason, error.message[:_ERROR_CHARACTERS], error.metadata]).encode()


def unpack_error(payload: Bytes) -> OutboardError:
    return OutboardError.from_reason(*json.loads(bytes(payload)))


class Link:
    def __init__(self, channel: socket.socket, buffer: int) -> None:
        self.socket = channel
        self._memory = mmap.mmap(buffer, _BUFFER_BYTES)
        self._payload = memoryview(self._memory)[_PAYLOAD_START:]
        self._grown = False
        #: More shared memory, if the buffer has any, which lasts as long as it is referred to.
        self.workspace: mmap.mmap | None = None
        if beyond := os.fstat(buffer).st_size - _BUFFER_BYTES:
            self.workspace = mmap.mmap(buffer, beyond, offset=_BUFFER_BYTES)

    def send(self, kind: Kind, payload: Bytes = b"", number: int = 0) -> None:
        length = len(payload)
        if length > wire.MAX_MESSAGE_BYTES:
            raise LimitExceededError(
                f"a message of {format_size(length)} is past the limit of "
                f"{format_size(wire.MAX_MESSAGE_BYTES)}; ask for less at a time"
            )
        self._payload[:length] = payload
        self._grown |= length > _KEPT_BYTES
        self.socket.sendall(_FRAME.pack(kind, number, length))

    def receive(self) -> tuple[int, memoryview, int]:
        """The next frame's kind, payload and number. The payload lasts until the next ``send``."""
        try:
            frame = self.socket.recv(_FRAME.size)
        except ConnectionResetError:  # It left a frame unread. That news comes ahead of its own.
            frame = self.socket.recv(_FRAME.size)
        if len(frame) != _FRAME.size:
            raise ConnectionResetError("the other end has gone")
        kind, number, length = _FRAME.unpack(frame)
        self._grown |= length > _KEPT_BYTES
        return kind, self._payload[:length], number

    def is_silent_for(self, seconds: float) -> bool:
        """It returns as soon as there is a frame to receive."""
        (waiting := select.poll()).register(self.socket, select.POLLIN)
        return not waiting.poll(seconds * 1000)

    def begin_call(self, sequence: int) -> None:
        _CALL.pack_into(self._memory, 0, False, False, sequence)

    @property
    def sequence(self) -> int:
        """The running call's number, or 0."""
        return int(_CALL.unpack_from(self._memory)[2])

    @property
    def cancelled(self) -> bool:
        """Set by the front when nobody waits for the running call, and polled by long calls."""
        return bool(self._memory[0])

    @cancelled.setter
    def cancelled(self, value: bool) -> None:
        self._memory[0] = value

    def ask_for_pause(self) -> None:
        self._memory[1] = True

    @property
    def pause_wanted(self) -> bool:
        return bool(self._memory[1])

    def shrink(self) -> None:
        """Give back the pages that an unusually large message touched. Only between calls."""
        if self._grown and sys.platform == "linux":
            self._memory.madvise(mmap.MADV_REMOVE, _PAYLOAD_START + _KEPT_BYTES)
        self._grown = False

    def close(self) -> None:
        """No payload may still be in use."""
        self.socket.close()
        self._payload.release()
        self._memory.close()
        self.workspace = None
