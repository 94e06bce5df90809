"""Sends any bytes to any method, and says whether the answer is one that a worker may give."""

from dataclasses import dataclass, field
from itertools import islice

import grpc
from google.protobuf.message import Message

from outboard import wire
from outboard.errors import LeaseLostError, MemoryLimitExceededError, OutboardError

#: No call here takes this long unless it hangs, however busy the machine is.
HANG_SECONDS = 100
_RESPONSES_READ = 20


@dataclass
class Outcome:
    responses: list[Message] = field(default_factory=list)
    code: grpc.StatusCode = grpc.StatusCode.OK
    reason: str = ""
    message: str = ""

    def __bool__(self):
        return self.code is grpc.StatusCode.OK

    def __str__(self):
        return f"{self.reason or self.code.name}: {self.message}"

    @property
    def lost_the_lease(self):
        return isinstance(self._error, LeaseLostError)

    @property
    def is_fault(self):
        """A refusal needs a known reason, that reason's code, and a message.

        It may cost the lease only if the request asked for more memory than the lease may have.
        """
        error = self._error
        explained = type(error) is not OutboardError and error.code is self.code and self.message
        costly = self.lost_the_lease and not isinstance(error, MemoryLimitExceededError)
        return not self and (costly or not explained)

    @property
    def _error(self):
        return OutboardError.from_reason(self.reason, self.message)


def send(raw, method, requests, seconds=HANG_SECONDS):
    """``requests`` are messages or bytes: one, unless the method takes a stream."""
    payloads = [r if isinstance(r, bytes) else r.SerializePartialToString() for r in requests]
    call = getattr(raw.channel, method.shape)(method.path, None, method.response.FromString)
    argument = iter(payloads) if method.client_streaming else payloads[0]
    outcome = Outcome()
    try:
        answer = call(argument, metadata=raw.metadata(), timeout=seconds)
        if method.server_streaming:
            outcome.responses.extend(islice(answer, _RESPONSES_READ))
            answer.cancel()
        else:
            outcome.responses.append(answer)
    except grpc.RpcError as error:
        outcome.code, outcome.message = error.code(), error.details()
        outcome.reason = dict(error.trailing_metadata()).get(wire.REASON_TRAILER, "")
    return outcome
