"""``python -m outboard_workers WORKER``, which is what ``outboard serve`` becomes."""

import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress

import click

from outboard import wire
from outboard.errors import InvalidArgumentError, OutboardError
from outboard.wire.undumpable import make_undumpable
from outboard_workers.core import settings
from outboard_workers.core.common import logs
from outboard_workers.core.spec import WorkerSpec

_SUPERVISED = "--supervised"


@click.command(params=[*settings.options()], context_settings={"max_content_width": 100})
@click.argument("worker", type=click.Choice(list(wire.WORKERS)))
@click.option(_SUPERVISED, is_flag=True, hidden=True)
def serve(worker: str, supervised: bool, log_format: str, **_: object) -> None:
    """Run one worker in the foreground."""
    spec = WorkerSpec.named(worker)
    spec.check_installed()
    # These need what was just checked for.
    from outboard_workers.core.common.process_title import set_title
    from outboard_workers.core.front.listener import socket_path
    from outboard_workers.core.front.server import Extension, Front
    from outboard_workers.datasets.front.extension import DataSetService
    from outboard_workers.serving.front.extension import Serving

    logs.configure_front(worker, log_format)
    chosen = settings.resolve(click.get_current_context())
    set_title("front", worker, chosen.listen)  # It also hides a token among the arguments.
    if not chosen.debuggable:
        make_undumpable()
    extensions: list[Callable[[Front], Extension]] = [Serving]
    if spec.trains:
        from outboard_workers.jobs.front.extension import Jobs

        extensions += [DataSetService, Jobs]
    if chosen.http_listen:
        spec.check_installed("orjson", "uvicorn", "uvloop", "zttp")
        from outboard_workers.serving.http.server import Http

        extensions.append(Http)
    for request in (signal.SIGINT, signal.SIGTERM):  # A shell's "&" leaves SIGINT ignored.
        signal.signal(request, signal.default_int_handler)
    if supervised:
        threading.Thread(target=_stop_with_supervisor, daemon=True).start()
    with suppress(KeyboardInterrupt), Front(spec, chosen, *extensions) as front:
        if supervised:
            http = f"\t{front.extension(Http).url}" if chosen.http_listen else ""
            print("OK", front.address + http, flush=True)
        _await_sigterm()
        if not supervised:
            front.drain()  # A second signal cuts it short.
    if supervised and (path := socket_path(chosen.listen)):
        with suppress(OSError):  # A supervisor that was killed cannot remove its private folder.
            path.parent.rmdir()


def _await_sigterm() -> None:
    received: list[int] = []

    def note(number: int, _: object) -> None:
        signal.signal(number, signal.default_int_handler)
        received.append(number)

    signal.signal(signal.SIGTERM, note)
    while not received:
        time.sleep(0.1)  # Unlike pause(), this ends when another thread took the signal.


def _stop_with_supervisor() -> None:
    assert sys.__stdin__
    with open(sys.__stdin__.fileno(), "rb", buffering=0, closefd=False) as pipe:
        pipe.read()
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)


def main() -> int:
    try:
        serve.main(prog_name="outboard serve", standalone_mode=False)
    except (click.ClickException, OutboardError) as failure:
        if isinstance(failure, click.ClickException):
            failure = InvalidArgumentError(failure.format_message())
        message = " ".join(failure.message.split())
        if _SUPERVISED in sys.argv:
            print(failure.reason, message)
        else:
            print(f"error: {message}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
