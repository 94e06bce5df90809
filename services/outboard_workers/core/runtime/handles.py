"""The objects of one lease: who names them, what they depend on, and what they cost."""

import secrets
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, TypeVar

from outboard.errors import (
    HandleReleasedError,
    HandleUnknownError,
    InvalidArgumentError,
    LeaseRequiredError,
    QuotaExceededError,
)
from outboard.v1.handle_pb2 import Handle
from outboard.wire.sizes import format_size
from outboard_workers.core.common.link import Start

_REMEMBERED_CALLS = 4096


class LeaseObject:
    """An object that handles can name."""

    #: What error messages call it.
    noun: ClassVar[str] = "an object"
    #: The objects that it keeps alive.
    parents: Sequence["LeaseObject"] = ()

    def nbytes(self) -> int:
        """The memory that it holds, less what its parents count."""
        return 0

    def close(self) -> None:
        """Free what dropping the last reference would not."""


ObjectT = TypeVar("ObjectT", bound=LeaseObject)


@dataclass(slots=True)
class _Record:
    nbytes: int
    ids: set[int] = field(default_factory=set)
    dependents: set[LeaseObject] = field(default_factory=set)
    pinned: bool = False


class HandleTable:
    def __init__(self, limits: Start) -> None:
        self.live_bytes = 0
        self.peak_bytes = 0
        self.issued_in_call: list[int] = []
        #: In a batch, the ids that each finished step issued.
        self.issued_by_step: list[list[int]] | None = None
        self._limits = limits
        self._objects: dict[int, LeaseObject] = {}
        self._records: dict[LeaseObject, _Record] = {}
        self._issued_by_call: OrderedDict[int, range] = OrderedDict()
        # From a random start, so that another lease's id is not taken for one of ours.
        self._first_id = self._next_id = 1 + secrets.randbits(52)

    def __len__(self) -> int:
        return len(self._objects)

    def make_room(self, nbytes: int) -> None:
        """Refuse, before anything is allocated, what the quota has no room for."""
        if self.live_bytes + nbytes > self._limits.max_bytes:
            raise QuotaExceededError(
                f"{format_size(nbytes)} more would pass the lease's quota of "
                f"{format_size(self._limits.max_bytes)}, with {format_size(self.live_bytes)} in "
                "use; release handles, or raise max_bytes"
            )

    def add(self, held: LeaseObject) -> Handle:
        """Issue a handle to an object, new or already held."""
        if not self._limits.leased:
            raise LeaseRequiredError("this result has to go by handle, so the call needs a lease")
        if len(self._objects) >= self._limits.max_handles:
            raise QuotaExceededError(
                f"the lease already has its {self._limits.max_handles} handles; release some, "
                "or raise max_handles"
            )
        self._admit(held)
        issued, self._next_id = self._next_id, self._next_id + 1
        self._objects[issued] = held
        self._records[held].ids.add(issued)
        self.issued_in_call.append(issued)
        return Handle(id=issued)

    def pin(self, held: LeaseObject) -> None:
        """Keep an object and its parents until ``unpin``, though no handle names them."""
        self._admit(held)
        self._records[held].pinned = True

    def unpin(self, held: LeaseObject) -> None:
        self._records[held].pinned = False
        self._free_if_unused(held)

    def get(self, handle: Handle, kind: type[ObjectT]) -> ObjectT:
        issued = self.resolve(handle)
        held = self._objects.get(issued)
        if held is None:
            raise HandleReleasedError(
                f"handle {issued} was released, or its object deallocated; retain what must "
                "outlive its block or scope"
            )
        if not isinstance(held, kind):
            raise InvalidArgumentError(f"handle {issued} is {held.noun}, not {kind.noun}")
        return held

    def resolve(self, handle: Handle) -> int:
        """The id that a handle stands for, live or released."""
        if not self._limits.leased:
            raise LeaseRequiredError("a call that names a handle must name its lease too")
        if self._first_id <= handle.id < self._next_id:
            return handle.id
        if handle.id:
            raise HandleUnknownError(
                f"this lease never issued handle {handle.id}; a handle works only in the lease "
                "that made it"
            )
        if not handle.HasField("from_step"):
            raise InvalidArgumentError("a handle is missing, or stood for a step of a past batch")
        if self.issued_by_step is None:
            raise InvalidArgumentError("a step's result can be named only inside its batch")
        step, index = handle.from_step.step, handle.from_step.index
        if step >= len(self.issued_by_step):
            raise InvalidArgumentError(f"step {step} has not run yet")
        if index >= len(made := self.issued_by_step[step]):
            raise InvalidArgumentError(f"step {step} made {len(made)} handles, so none is {index}")
        return made[index]

    def release(self, ids: Iterable[int]) -> None:
        for issued in ids:
            if held := self._objects.pop(issued, None):
                self._records[held].ids.remove(issued)
                self._free_if_unused(held)

    def remember_call(self, sequence: int) -> None:
        """Note what the running call issued, in case its client never hears of it."""
        if sequence:
            first, last = self.issued_in_call[0], self.issued_in_call[-1]
            self._issued_by_call[sequence] = range(first, last + 1)
            if len(self._issued_by_call) > _REMEMBERED_CALLS:
                self._issued_by_call.popitem(last=False)

    def release_call(self, sequence: int) -> None:
        self.release(self._issued_by_call.pop(sequence, ()))

    def deallocate(self, issued: int) -> None:
        doomed = [self._objects[issued]] if issued in self._objects else []
        for held in doomed:  # The list grows as it is walked.
            doomed.extend(self._records[held].dependents)
        self.release([each for held in doomed for each in self._records[held].ids])

    def remeasure(self, held: LeaseObject) -> None:
        """Account for an object that has grown or shrunk."""
        record, nbytes = self._records[held], held.nbytes()
        self._charge(nbytes - record.nbytes)
        record.nbytes = nbytes

    def _admit(self, held: LeaseObject) -> None:
        if held not in self._records:
            nbytes = held.nbytes()
            if nbytes:
                self.make_room(nbytes)
            self._records[held] = _Record(nbytes)
            self._charge(nbytes)
            for parent in held.parents:
                self._records[parent].dependents.add(held)

    def _charge(self, nbytes: int) -> None:
        self.live_bytes += nbytes
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)

    def _free_if_unused(self, held: LeaseObject) -> None:
        candidates = [held]
        while candidates:  # Not recursive: a client may chain any number of views.
            held = candidates.pop()
            record = self._records.get(held)
            if record and not (record.ids or record.dependents or record.pinned):
                del self._records[held]
                self._charge(-record.nbytes)
                for parent in held.parents:
                    self._records[parent].dependents.discard(held)
                candidates.extend(held.parents)
                held.close()
