"""A faulty network between real clients and real workers, on loopback."""

import itertools
import random
import socket
import threading
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass

from tests.support import SEED

_PREFACE_BYTES = 24
_FRAME_HEADER_BYTES = 9
_DATA, _HEADERS = b"\0", b"\1"
_EMPTY_MESSAGE_BYTES = 5
_LARGE_FRAME = 8000
_TLS_HANDSHAKE = b"\x16"
_LONGEST_DELAY_SECONDS = 0.02
_LATE_ANSWER_SECONDS = 10


@dataclass(frozen=True)
class Weather:
    """The chance of each fault, for each frame of a message. Heartbeats are empty, and spared."""

    #: The connection is cut in place of a reply.
    lost_reply: float = 0
    #: The connection is cut in place of a request.
    lost_request: float = 0
    #: The client's end is cut, and the request still arrives, a little later.
    late_request: float = 0
    delay: float = 0


@dataclass
class _Order:
    fault: str
    direction: str
    after: int = 0


class _Connection:
    def __init__(self, client, worker):
        self.client, self.worker = client, worker
        #: The directions in which everything vanishes.
        self.silent = set()
        self.answered = threading.Event()

    def cut(self):
        for end in (self.client, self.worker):
            _shut(end)


class Relay:
    """Gives each connection to the next target that accepts it, as a Kubernetes Service does.

    Without TLS it reads HTTP/2 frames, and commits the faults that it is ordered to, once each,
    and those of its ``weather``. The direction "up" is towards the worker.
    """

    def __init__(self, *targets, seed=SEED):
        self.weather = Weather()
        #: While set, every connection is cut as soon as it sends anything.
        self.down = False
        self.connections = 0
        #: How often each fault has been committed.
        self.tally = Counter()
        self._targets = targets
        self._dice = {side: random.Random(f"{seed} {side}") for side in ("up", "down")}
        self._lock = threading.Lock()
        self._order = None
        self._delivery = threading.Event()
        self._open = set()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.address = f"127.0.0.1:{self.port}"
        _spawn(self._accept)

    @property
    def faults(self):
        return self.tally.total()

    def lose_reply(self):
        """Cut the connection in place of the next response, after the worker has done the work."""
        self.cut("down", after=0)

    def cut(self, direction, after):
        """Cut the connection when this many bytes of messages have gone "up" or "down"."""
        self._order = _Order("cut", direction, after)

    def corrupt(self, direction):
        """Change one byte in the middle of a large message."""
        self._order = _Order("corrupt", direction)

    def detain(self, after):
        """Cut the client's end after this many bytes, and keep that request until ``deliver``."""
        self._delivery.clear()
        self._order = _Order("detain", "up", after)

    def deliver(self):
        """Returns when the worker has answered the detained request."""
        (stale,) = (each for each in list(self._open) if each.silent)
        stale.answered.clear()
        self._delivery.set()
        assert stale.answered.wait(_LATE_ANSWER_SECONDS)

    def go_silent(self):
        """The open connections drop everything and stay open, as after a NAT forgets them."""
        for connection in list(self._open):
            connection.silent = {"up", "down"}

    def cut_all(self):
        for connection in list(self._open):
            connection.cut()

    def close(self):
        _shut(self._listener)
        self._listener.close()
        self._delivery.set()
        self.cut_all()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def _accept(self):
        turns = itertools.cycle(self._targets)
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                reached = filter(None, map(_dial, itertools.islice(turns, len(self._targets))))
                if worker := next(reached, None):
                    self.connections += 1
                    _spawn(self._serve, _Connection(client, worker))
                else:
                    client.close()

    def _serve(self, connection):
        self._open.add(connection)
        with connection.client as client, connection.worker as worker:
            replies = _spawn(self._pump, connection, worker, client, "down")
            self._pump(connection, client, worker, "up")
            replies.join()
        self._open.remove(connection)

    def _pump(self, connection, source, sink, direction):
        with suppress(OSError), source.makefile("rb") as incoming:
            for header, message in _frames(incoming, direction):
                if self.down:
                    break
                if direction in connection.silent:
                    if header[3:4] in (_DATA, _HEADERS):
                        connection.answered.set()
                    continue
                match fault := message and self._choose(message, direction):
                    case "cut" | "lost_reply" | "lost_request":
                        break
                    case "detain" | "late_request":
                        self._send_late(connection, header + message, fault == "detain")
                        break
                    case "corrupt":
                        message[_LARGE_FRAME // 2] ^= 1
                    case "delay":
                        self._dawdle(direction)
                sink.sendall(header + message)
        if "up" not in connection.silent:
            connection.cut()

    def _choose(self, message, direction):
        with self._lock:
            if fault := self._ordered(message, direction) or self._by_chance(message, direction):
                self.tally[fault] += 1
            return fault

    def _ordered(self, message, direction):
        order = self._order
        if not order or order.direction != direction:
            return None
        order.after -= len(message)
        smallest = {"corrupt": _LARGE_FRAME, "detain": _EMPTY_MESSAGE_BYTES + 1}.get(order.fault, 0)
        if order.after >= 0 or len(message) < smallest:
            return None
        self._order = None
        return order.fault

    def _by_chance(self, message, direction):
        if len(message) <= _EMPTY_MESSAGE_BYTES:
            return None
        faults = ["lost_request", "late_request"] if direction == "up" else ["lost_reply"]
        for fault in (*faults, "delay"):
            if self._dice[direction].random() < getattr(self.weather, fault):
                return fault
        return None

    def _dawdle(self, direction):
        time.sleep(self._dice[direction].uniform(0, _LONGEST_DELAY_SECONDS))

    def _send_late(self, connection, frame, on_delivery):
        connection.silent = {"down"}
        _shut(connection.client)
        if on_delivery:
            self._delivery.wait()
        else:
            self._dawdle("up")
        connection.worker.sendall(frame)
        connection.answered.wait(_LATE_ANSWER_SECONDS)


def _frames(incoming, direction):
    """Pairs of bytes to pass on as they are, and the part of a message that follows them."""
    if incoming.peek(1).startswith(_TLS_HANDSHAKE):
        while data := incoming.read1(1 << 20):
            yield data, b""
    if direction == "up":
        yield incoming.read(_PREFACE_BYTES), b""
    while len(header := incoming.read(_FRAME_HEADER_BYTES)) == _FRAME_HEADER_BYTES:
        payload = bytearray(incoming.read(int.from_bytes(header[:3])))
        yield (header, payload) if header[3:4] == _DATA else (header + payload, b"")


def _dial(target):
    """None if nothing listens there."""
    if target.startswith("unix:"):
        end, place = socket.socket(socket.AF_UNIX), target.removeprefix("unix:")
    else:
        host, _, port = target.rpartition(":")
        end, place = socket.socket(), (host, int(port))
        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if end.connect_ex(place):
        return end.close()
    return end


def _shut(end):
    with suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)


def _spawn(function, *arguments):
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread
