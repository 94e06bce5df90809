"""Dispatch modes, and the guards that stash them."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from outboard._client.file_names import check_name
from outboard._client.files import FilePath
from outboard._client.operation import Driver, M, Steps, operation
from outboard._client.resource import Resource
from outboard._client.transport import transfer
from outboard.errors import LeaseLostError
from outboard.pytorch.v1 import modes_pb2 as pb
from outboard.v1.handle_pb2 import Handle

KINDS = {
    name.removeprefix("MODE_KIND_").lower(): kind for name, kind in pb.ModeKind.items() if kind
}


class Mode(Resource[M]):
    """Leaving its ``with`` block pops it, and keeps its report. Releasing it ends both."""

    _cleanup_seconds = None  # Unlike a release, a pop cannot be left for later.

    def __init__(self, driver: Driver, pushed: pb.Mode, unpopped: "dict[int, Mode[Any]]") -> None:
        super().__init__(driver, pushed.handle)
        self.kind = next(name for name, kind in KINDS.items() if kind == pushed.kind)
        self._unpopped = unpopped

    @operation
    def report(self) -> Steps[pb.ModeReport]:
        """``ops`` for a trace, ``flops``, ``first_non_finite``, or ``peak_bytes``."""
        reply: pb.GetModeReportResponse = yield pb.GetModeReportRequest(mode=self._handle)
        return reply.report

    @operation
    def save_trace(self, path: FilePath) -> Steps[None]:
        """Write a trace as JSON for Perfetto."""
        check_name(path, "a trace", ".json")
        reply: pb.ExportTraceResponse = yield pb.ExportTraceRequest(mode=self._handle)
        transfer.save_file(self._driver.lease, reply.file, path)

    def _drop_reference(self) -> bool:
        if was_last := super()._drop_reference():
            self._unpopped.pop(self.id, None)
        return was_last

    def _finish(self, failed: bool) -> Steps[None]:
        if self.id in self._unpopped:
            with suppress(LeaseLostError):
                yield pb.PopModeRequest(expected=self._handle)
                del self._unpopped[self.id]


class StashGuard(Resource[M]):
    """Holds modes off the stack. Leaving its ``with`` block, or ``release``, puts them back."""

    def __init__(self, driver: Driver, handle: Handle, modes: Sequence[Mode[M]]) -> None:
        super().__init__(driver, handle)
        #: From the bottom up.
        self.modes = tuple(modes)
        #: The one that was current.
        self.mode = self.modes[-1]
