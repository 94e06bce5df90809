"""Imports a framework once, runs nothing with it, and forks a process for each lease.

A framework that has run an op has threads, which do not survive a fork.
"""

import faulthandler
import gc
import logging
import os
import selectors
import signal
import socket
import sys
import warnings
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from outboard_workers.core.common import allocator, lifeline, link, logs, scratch
from outboard_workers.core.common.process_title import set_title
from outboard_workers.core.runtime.capabilities import drop_capabilities
from outboard_workers.core.runtime.main_loop import serve
from outboard_workers.core.runtime.operations import OperationTable
from outboard_workers.core.spec import WorkerSpec

log = logging.getLogger("outboard_workers.forkserver")

_STDIN = 0


class ForkServer:
    def __init__(self, table: OperationTable, control: socket.socket) -> None:
        self._table = table
        self._control = control
        #: Each child's end of its link, kept in order to tell the front how the child ended.
        self._children: dict[int, socket.socket] = {}
        self._woken, self._wake = socket.socketpair()
        self._selector = selectors.PollSelector()

    def run(self) -> None:
        """Returns when the front has gone."""
        self._wake.setblocking(False)
        signal.set_wakeup_fd(self._wake.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        self._selector.register(self._control, selectors.EVENT_READ)
        self._selector.register(self._woken, selectors.EVENT_READ)
        while True:
            for key, _ in self._selector.select():
                if key.fileobj is self._woken:
                    self._woken.recv(4096)
                    self._report_exits()
                    continue
                request, descriptors, _, _ = socket.recv_fds(self._control, 1, 3)
                if not request:
                    return
                self._fork(*descriptors)

    def _fork(self, channel_fd: int, buffer: int, pipe: int) -> None:
        channel = socket.socket(fileno=channel_fd)
        try:
            pid = os.fork()
        except OSError as error:
            log.error("cannot fork: %s", error)
            channel.close()
        else:
            if pid == 0:
                self._become_runtime(channel, buffer, pipe)
            self._children[pid] = channel
        os.close(buffer)
        os.close(pipe)

    def _become_runtime(self, channel: socket.socket, buffer: int, pipe: int) -> NoReturn:
        try:
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            lifeline.die_with(pipe)
            for inherited in (self._control, self._woken, self._wake, *self._children.values()):
                inherited.close()
            with Path(os.devnull).open() as nothing:
                os.dup2(nothing.fileno(), _STDIN)
            with suppress(OSError):  # When memory runs out, a lease should go before the front.
                Path("/proc/self/oom_score_adj").write_text("1000")
            serve(self._table, link.Link(channel, buffer))
        except ConnectionError:
            os._exit(0)
        except BaseException:
            log.exception("a runtime process failed")
        os._exit(1)

    def _report_exits(self) -> None:
        with suppress(ChildProcessError):
            while (exited := os.waitpid(-1, os.WNOHANG))[0]:
                pid, status = exited
                if channel := self._children.pop(pid, None):
                    with channel, suppress(OSError):
                        channel.send(link.exit_frame(os.waitstatus_to_exitcode(status)))


def main(worker: str, control_fd: str, folder: str) -> NoReturn:
    def leave() -> NoReturn:
        scratch.remove(Path(folder))  # A front that was killed could not.
        os._exit(0)

    drop_capabilities()
    lifeline.call_on_close(_STDIN, leave)
    set_title("forkserver", worker)
    logs.configure_runtime(worker)
    faulthandler.enable()
    allocator.reuse_large_blocks()
    gc.set_threshold(20_000)  # At the usual 700, imports and large graphs are slowed by collecting.
    control = socket.socket(fileno=int(control_fd))
    try:
        table = OperationTable(WorkerSpec.named(worker))
    except Exception as error:
        log.exception("cannot import the runtime")
        control.sendall(" ".join(repr(error).split()).encode() + b"\n")
        os._exit(1)
    gc.freeze()  # Or the children's collections would touch, and so copy, every shared page.
    # The only other threads are OpenBLAS's, which it stops for a fork.
    warnings.filterwarnings("ignore", "This process .* is multi-threaded", DeprecationWarning)
    with suppress(ConnectionError):
        control.sendall(b"OK\n")
        ForkServer(table, control).run()
    leave()


if __name__ == "__main__":
    main(*sys.argv[1:])
