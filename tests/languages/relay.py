"""A faulty network between a client and a worker."""

import socket
import threading
from contextlib import suppress

_PREFACE_BYTES = 24
_DATA = 0
_LARGE_FRAME = 8000


class Relay:
    """Passes HTTP/2 frames on, and commits a fault once each time that it is given one."""

    def __init__(self, target):
        host, _, port = target.rpartition(":")
        self._target = (host, int(port))
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.connections = 0
        self.faults = 0
        #: While set, every connection is cut as soon as it sends anything.
        self.down = False
        self._fault = None
        threading.Thread(target=self._accept, daemon=True).start()

    def lose_reply(self):
        """Cut the connection in place of the next response, after the worker has done the work."""
        self.cut("down", after=0)

    def cut(self, direction, after):
        """Cut the connection when this many bytes of messages have gone "up" or "down"."""
        self._fault = {"direction": direction, "left": after, "corrupt": False}

    def corrupt(self, direction):
        """Change one byte in the middle of a large message."""
        self._fault = {"direction": direction, "corrupt": True}

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                worker = socket.create_connection(self._target)
                self.connections += 1
                for ends in ((client, worker, "up"), (worker, client, "down")):
                    threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source, sink, direction):
        with source, source.makefile("rb") as frames:
            with suppress(OSError):
                sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                sink.sendall(frames.read(_PREFACE_BYTES if direction == "up" else 0))
                while len(header := frames.read(9)) == 9 and not self.down:
                    payload = bytearray(frames.read(int.from_bytes(header[:3])))
                    if header[3] == _DATA and not self._passes(payload, direction):
                        break
                    sink.sendall(header + payload)
            with suppress(OSError):
                sink.shutdown(socket.SHUT_RDWR)

    def _passes(self, payload, direction):
        fault = self._fault
        if not fault or fault["direction"] != direction:
            return True
        if fault["corrupt"]:
            if len(payload) < _LARGE_FRAME:
                return True
            payload[_LARGE_FRAME // 2] ^= 1
        else:
            fault["left"] -= len(payload)
            if fault["left"] >= 0:
                return True
        self._fault = None
        self.faults += 1
        return fault["corrupt"]
