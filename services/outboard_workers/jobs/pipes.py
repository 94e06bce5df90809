"""The two named pipes between a front and a job's process.

The link is taken by the one call that runs the job, and any of the process's threads may need the
front meanwhile.
"""

import os
import threading
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Self

from google.protobuf.message import Message

from outboard import wire

_REQUESTS, _REPLIES = "requests", "replies"


class Pipes:
    def __init__(self, incoming: Path, outgoing: Path) -> None:
        # In place of the other side, so that opening neither blocks nor reads as a hang-up.
        self._placeholders = [os.open(path, os.O_RDWR) for path in (incoming, outgoing)]
        self._incoming = Connection(os.open(incoming, os.O_RDONLY), writable=False)
        self._outgoing = Connection(os.open(outgoing, os.O_WRONLY), readable=False)
        self._sending = threading.Lock()

    @classmethod
    def of_front(cls, folder: Path) -> Self:
        for name in (_REQUESTS, _REPLIES):
            os.mkfifo(folder / name)
        return cls(folder / _REQUESTS, folder / _REPLIES)

    @classmethod
    def of_process(cls, folder: Path) -> Self:
        return cls(folder / _REPLIES, folder / _REQUESTS)

    def send(self, message: Message) -> None:
        with self._sending:
            self._outgoing.send_bytes(message.SerializeToString())

    def receive(self) -> bytes:
        return self._incoming.recv_bytes(wire.MAX_MESSAGE_BYTES)

    def hang_up(self) -> None:
        """Once the other side has ended too, receiving raises EOFError, and sending OSError."""
        while self._placeholders:
            os.close(self._placeholders.pop())

    def close(self) -> None:
        self.hang_up()
        self._incoming.close()
        with self._sending:
            self._outgoing.close()
