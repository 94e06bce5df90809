"""The life of a runtime process: one call after another, all on the main thread."""

import json
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

import numpy.random

from outboard.errors import CancelledError
from outboard.wire.methods import Method
from outboard_workers.core.common import link, scratch
from outboard_workers.core.common.link import Kind, Link
from outboard_workers.core.common.process_title import set_title
from outboard_workers.core.runtime.context import Context
from outboard_workers.core.runtime.gpus import GpuFault, Gpus
from outboard_workers.core.runtime.operations import OperationTable, as_outboard_error, invoke

#: How long a process is idle before it gives its cached GPU memory back.
_REST_SECONDS = 2.0


def serve(table: OperationTable, front: Link) -> NoReturn:
    start = link.Start(**json.loads(bytes(front.receive()[1])))
    set_title(start.kind, table.spec.name, start.name)
    tempfile.tempdir = os.environ["TMPDIR"] = start.scratch
    numpy.random.seed()  # Or every lease would draw the fork server's numbers.
    table.runtime.start()
    context = Context(table.spec, table.runtime, start, front)
    front.send(Kind.REPLY, number=os.getpid())
    gpus = table.runtime.gpus
    try:
        while True:
            if gpus.has_cache and front.is_silent_for(_REST_SECONDS):
                _rest(gpus)
            _, request, number = front.receive()
            _answer(table, table.methods[number], request, context, front)
    except GpuFault as fault:
        front.send(Kind.FAULT, f"ended, since its GPU fails every call after {fault}".encode())
        os._exit(1)


def _rest(gpus: Gpus) -> None:
    try:
        gpus.release_cache()
    except Exception as error:  # From a kernel that failed after its call had returned.
        gpus.check(error)
        raise


def _answer(
    table: OperationTable, method: Method, request: memoryview, context: Context, front: Link
) -> None:
    started = time.perf_counter_ns()
    context.begin_call()
    try:
        # An instance of a published model, which has a workspace, writes nothing once it is loaded.
        if not (front.workspace or os.access(folder := context.limits.scratch, os.F_OK)):
            scratch.ensure(Path(folder).parent)
            scratch.ensure(Path(folder))
        if not method.one_to_one:
            for response in invoke(method, _requests(front), context):
                front.send(Kind.ITEM, response)
                _answer_out_of_band(table, context, front)
            reply = b""
        else:
            reply = invoke(method, request, context)
        if context.handles.issued_in_call:
            if front.cancelled and not front.sequence:  # No retry can ever fetch this reply.
                context.handles.release(context.handles.issued_in_call)
            context.handles.remember_call(front.sequence)
        context.end_call()
        front.send(Kind.REPLY, reply, (time.perf_counter_ns() - started) // 1000)
    except Exception as error:
        table.runtime.gpus.check(error)
        context.handles.release(context.handles.issued_in_call)
        context.end_call()
        front.send(Kind.ERROR, link.pack_error(as_outboard_error(error)))


def _answer_out_of_band(table: OperationTable, context: Context, front: Link) -> None:
    """Until the front wants the next response. These calls make no handles, and return little."""
    while (frame := _receive(front))[0] == Kind.CALL:
        _, request, number = frame
        try:
            front.send(Kind.REPLY, invoke(table.methods[number], request, context))
        except Exception as error:
            table.runtime.gpus.check(error)
            front.send(Kind.ERROR, link.pack_error(as_outboard_error(error)))


def _requests(front: Link) -> Iterator[memoryview]:
    """Each request lasts until the next is asked for."""
    while True:
        front.send(Kind.NEXT)
        kind, request, _ = _receive(front)
        if kind != Kind.ITEM:
            return
        yield request


def _receive(front: Link) -> tuple[int, memoryview, int]:
    if (frame := front.receive())[0] == Kind.ABORT:
        raise CancelledError("the stream broke off")
    return frame
