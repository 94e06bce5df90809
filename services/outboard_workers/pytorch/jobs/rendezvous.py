"""How the members of a generation find each other, and connect.

The oldest one serves a TCPStore. Its address, and the state of torch's elastic rendezvous, travel
through the front, which signs them: the state is a pickle.
"""

import os
import socket
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import psutil
import torch
from torch.distributed.elastic.rendezvous.dynamic_rendezvous import (
    DynamicRendezvousHandler,
    RendezvousBackend,
    RendezvousTimeout,
)

from outboard_workers.jobs.member_pb2 import Orders, Rendezvous
from outboard_workers.jobs.runtime.member import Member
from outboard_workers.pytorch.base import private_api

#: Its type stubs lack most of what is used here.
distributed: Any = torch.distributed

GLOO, NCCL = "gloo", "NCCL"

#: For a member that is known to be there to answer.
_ANSWER = timedelta(seconds=5)
#: NCCL first loads its kernels, and surveys the machine's links.
_NCCL_ANSWER = timedelta(seconds=60)
#: The front evicts a member that is gone, so one that is only busy is waited for.
_FOREVER = timedelta(days=365)
_POLL_SECONDS = 0.05, 1.0


class MeetingError(Exception):
    pass


@dataclass
class Links:
    rank: int
    size: int
    #: NCCL if each member has a GPU of its own, and otherwise gloo.
    backend: str
    work: Any
    #: On connections of their own, where they never wait behind a large message.
    heartbeats: Any
    store: Any

    def abort(self) -> None:
        """End the collectives that still wait, and close every port."""
        if self.backend == GLOO:
            # Its own abort does nothing, but a receive that times out closes the connections.
            for peer in set(range(self.size)) - {self.rank}:
                with suppress(RuntimeError):
                    self.work.recv([torch.empty(1)], peer, 0).wait(timedelta(milliseconds=1))
        else:
            self.work.abort()
        self.work = self.heartbeats = self.store = None


class Meeting:
    """On a thread that can be left behind, since a TCPStore waits forever for a frozen host."""

    def __init__(self, member: Member, orders: Orders, device: torch.device) -> None:
        self._member, self._orders, self._device = member, orders, device
        self._links: Future[Links] = Future()
        self._deadline: float | None = None
        threading.Thread(target=self._meet, name="rendezvous", daemon=True).start()

    def result(self, timeout: float) -> Links | None:
        with suppress(TimeoutError):
            return self._links.result(timeout)
        if self._deadline and time.monotonic() > self._deadline:
            raise MeetingError("no answer came in time")
        return None

    def _meet(self) -> None:
        try:
            self._links.set_result(self._connect())
        except Exception as error:
            self._links.set_exception(MeetingError(summary(error)))

    def _connect(self) -> Links:
        member, orders = self._member, self._orders
        place, size = list(orders.members).index(member.id), len(orders.members)
        backend = _Backend(member, orders.generation, place, size)
        if place:
            host, _, port = backend.address().rpartition(":")
            with self._expecting_answer():
                store = distributed.TCPStore(host, int(port), timeout=_ANSWER)
        else:
            store = _serve_store(member.host)
            backend.host_address = f"{member.host}:{store.port}"
        os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"  # It would listen everywhere.
        handler = DynamicRendezvousHandler.from_backend(
            f"{orders.members[0]}/{orders.generation}",
            store,
            backend,
            min_nodes=size,
            max_nodes=size,
            local_addr=f"{place:06}",  # Only a name, by which the ranks are given out.
            timeout=RendezvousTimeout(join=_FOREVER),
            keep_alive_interval=int(_FOREVER.total_seconds()),
        )
        met = handler.next_rendezvous()

        def gloo(name: str) -> Any:
            options = private_api.gloo_options(member.host, _ANSWER)
            keys = distributed.PrefixStore(name, met.store)
            return distributed.ProcessGroupGloo(keys, met.rank, size, options)

        with self._expecting_answer():
            heartbeats = gloo("heartbeats")
        with self._expecting_answer():
            if not self._have_own_gpus(met.store, met.rank, size):
                return Links(met.rank, size, GLOO, gloo("work"), heartbeats, store)
        with self._expecting_answer(_NCCL_ANSWER):
            work = self._nccl(met.store, met.rank, size)
        return Links(met.rank, size, NCCL, work, heartbeats, store)

    def _have_own_gpus(self, store: Any, rank: int, size: int) -> bool:
        """NCCL refuses two members on one GPU, unless it takes their hosts to differ."""
        gpu = ""
        if self._device.type == "cuda":
            host = os.getenv("NCCL_HOSTID") or socket.gethostname()
            gpu = f"{host}/{torch.cuda.get_device_properties(self._device).uuid}"
        store.set(f"gpu/{rank}", gpu)
        gpus = {store.get(f"gpu/{each}") for each in range(size)}
        return len(gpus - {b""}) == size

    def _nccl(self, store: Any, rank: int, size: int) -> Any:
        own = {each[4][0] for each in socket.getaddrinfo(self._member.host, None)}
        for name, addresses in psutil.net_if_addrs().items():
            if any(each.address in own for each in addresses):
                os.environ["NCCL_SOCKET_IFNAME"] = f"={name}"
        os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "2"  # A lost peer must not end this one.
        keys, options = distributed.PrefixStore("work", store), distributed.ProcessGroupNCCL.Options
        group = distributed.ProcessGroupNCCL(keys, rank, size, options())
        # The first collective would otherwise do this, and wait for ever for a member that is lost.
        group.eager_connect_single_device(self._device)
        return group

    @contextmanager
    def _expecting_answer(self, within: timedelta = _ANSWER) -> Iterator[None]:
        self._deadline = time.monotonic() + within.total_seconds()
        yield
        self._deadline = None


class _Backend(RendezvousBackend):
    """The front's state is a line with the TCPStore's address, and then the handler's own.

    Members enter it in their order, so that no write is lost. Each call returns only when there is
    something to do, because the handler would sleep for a second between looks.
    """

    def __init__(self, member: Member, generation: int, place: int, size: int) -> None:
        self._member, self._generation, self._place, self._size = member, generation, place, size
        self.host_address = ""
        self._latest = Rendezvous(generation=generation)

    @property
    def name(self) -> str:
        return "outboard"

    def address(self) -> str:
        self._wait_for(1)
        self.host_address = self._latest.state.partition(b"\n")[0].decode()
        return self.host_address

    def get_state(self) -> tuple[bytes, int] | None:
        return self._wait_for(self._place)

    def set_state(self, state: bytes, token: Any = None) -> tuple[bytes, int, bool] | None:
        whole = b"%b\n%b" % (self.host_address.encode(), state)
        self._latest, swapped = self._member.swap_rendezvous(self._generation, token or 0, whole)
        found = self._wait_for(self._size if swapped else self._place)
        return found and (*found, swapped)

    def _wait_for(self, version: int) -> tuple[bytes, int] | None:
        pause, longest = _POLL_SECONDS
        while self._latest.generation == self._generation and self._latest.version < version:
            self._latest = self._member.rendezvous(self._generation)
            if self._latest.version < version:
                time.sleep(pause)
                pause = min(pause * 1.2, longest)
        if self._latest.generation != self._generation:
            raise MeetingError("the generation has ended")
        state = self._latest.state.partition(b"\n")[2]
        return (state, self._latest.version) if state else None


def _serve_store(host: str) -> Any:
    """On a socket of ours, because its own would listen on every address."""
    family, *_, address = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0]
    listener = socket.create_server(address, family=family)
    return distributed.TCPStore(
        host,
        listener.getsockname()[1],
        is_master=True,
        timeout=_ANSWER,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )


def summary(error: Exception) -> str:
    """Less the source file that gloo names first, and the C++ stack that torch adds."""
    line = str(error).partition("\n")[0]
    return line.partition("] ")[2] if line.startswith("[/") else line or repr(error)
