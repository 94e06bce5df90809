"""The life of a runtime process: one call after another, all on the main thread."""

import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

import numpy.random

from outboard.errors import CancelledError
from outboard.wire.methods import Method
from outboard_workers.core.common import link, scratch
from outboard_workers.core.common.link import Kind, Link
from outboard_workers.core.runtime.context import Context
from outboard_workers.core.runtime.operations import OperationTable, as_outboard_error, invoke


def serve(table: OperationTable, front: Link) -> NoReturn:
    start = link.Start(**json.loads(bytes(front.receive()[1])))
    tempfile.tempdir = os.environ["TMPDIR"] = start.scratch
    numpy.random.seed()  # Or every lease would draw the fork server's numbers.
    table.runtime.start()
    context = Context(table.spec, table.runtime, start, front)
    front.send(Kind.REPLY, number=os.getpid())
    while True:
        _, request, number = front.receive()
        _answer(table.methods[number], request, context, front)


def _answer(method: Method, request: memoryview, context: Context, front: Link) -> None:
    context.begin_call()
    try:
        # An instance of a published model, which has a workspace, writes nothing once it is loaded.
        if not (front.workspace or os.access(folder := context.limits.scratch, os.F_OK)):
            scratch.ensure(Path(folder).parent)
            scratch.ensure(Path(folder))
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
