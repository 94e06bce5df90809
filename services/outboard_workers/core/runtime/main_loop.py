"""The life of a runtime process: one call after another, all on the main thread."""

import json
import os
import pkgutil
import tempfile
from collections.abc import Callable, Iterator
from functools import cache
from typing import NoReturn, TypeAlias

import numpy.random

from outboard.errors import CancelledError
from outboard.wire.methods import Method
from outboard_workers.core.common import link
from outboard_workers.core.common.link import Kind, Link
from outboard_workers.core.runtime.context import Context
from outboard_workers.core.runtime.operations import OperationTable, as_outboard_error, invoke

#: What the front can have a process do that is no client's method.
Errand: TypeAlias = Callable[[bytes, Context, Link], bytes]


def serve(table: OperationTable, front: Link) -> NoReturn:
    start = link.Start(**json.loads(bytes(front.receive()[1])))
    tempfile.tempdir = os.environ["TMPDIR"] = start.scratch
    numpy.random.seed()  # Or every lease would draw the fork server's numbers.
    table.runtime.start()
    context = Context(table.spec, table.runtime, start, front)
    front.send(Kind.REPLY, number=os.getpid())
    while True:
        kind, request, number = front.receive()
        if kind == Kind.ERRAND:
            _run_errand(bytes(request[:number]), bytes(request[number:]), context, front)
        else:
            _answer(table.methods[number], request, context, front)


@cache
def _errand_named(name: bytes) -> Errand:
    errand: Errand = pkgutil.resolve_name(name.decode())
    return errand


def _run_errand(name: bytes, argument: bytes, context: Context, front: Link) -> None:
    context.begin_call()
    try:
        kind, answer = Kind.REPLY, _errand_named(name)(argument, context, front)
    except Exception as error:
        kind, answer = Kind.ERROR, link.pack_error(as_outboard_error(error))
    context.end_call()
    front.send(kind, answer)


def _answer(method: Method, request: memoryview, context: Context, front: Link) -> None:
    context.begin_call()
    try:
        if not method.one_to_one:
            for response in invoke(method, _requests(front), context):
                _exchange(front, Kind.ITEM, response)
            reply = b""
        else:
            reply = invoke(method, request, context)
        if context.handles.issued_in_call:
            context.handles.remember_call(front.sequence)
        context.end_call()
        front.send(Kind.REPLY, reply)
    except Exception as error:
        context.handles.release(context.handles.issued_in_call)
        context.end_call()
        front.send(Kind.ERROR, link.pack_error(as_outboard_error(error)))


def _requests(front: Link) -> Iterator[memoryview]:
    """Each request lasts until the next is asked for."""
    while (request := _exchange(front, Kind.NEXT)) is not None:
        yield request


def _exchange(front: Link, kind: Kind, payload: bytes = b"") -> memoryview | None:
    front.send(kind, payload)
    answer, request, _ = front.receive()
    if answer == Kind.ABORT:
        raise CancelledError("the stream broke off")
    return request if answer == Kind.ITEM else None
