"""Turns an OutboardError into the status and the body that a protocol's clients expect."""

from collections.abc import Callable
from typing import TypeAlias

from outboard import wire
from outboard.errors import OutboardError
from outboard_workers.core.front.calls import one_line
from outboard_workers.serving.http.exchange import Reply, json_reply

#: From a message, a reason and a status to the body.
ErrorForm: TypeAlias = Callable[[str, str, int], object]

#: By reason, or else by gRPC's code. Clients retry a 5xx, so no mistake of theirs gets one.
_STATUSES = {
    "INVALID_ARGUMENT": 400,
    "FAILED_PRECONDITION": 400,
    "UNSUPPORTED": 400,
    "UNAUTHENTICATED": 401,
    "PERMISSION_DENIED": 403,
    "NOT_FOUND": 404,
    "DEADLINE_EXCEEDED": 408,
    "ALREADY_EXISTS": 409,
    "LIMIT_EXCEEDED": 413,
    "QUEUE_FULL": 429,
    "WORKER_BUSY": 429,
    "CANCELLED": 499,  # No client sees this, but traces do.
    "UNAVAILABLE": 503,
    "OUT_OF_SPACE": 507,
}
_OPENAI_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


def reply(error: OutboardError, form: ErrorForm, status: int = 0) -> Reply:
    status = status or _STATUSES.get(error.reason) or _STATUSES.get(error.code.name, 500)
    headers = [(wire.REASON_TRAILER, error.reason)]
    if status == 401:
        headers.append(("www-authenticate", "Bearer"))
    if status == 429 or wire.TRANSIENT.items() <= error.metadata.items():
        headers.append(("retry-after", "1"))
    body = form(one_line(error.message), error.reason, status)
    return json_reply(body, status)._replace(headers=headers)


def plain(message: str, reason: str, _: int) -> object:
    """Triton's and KServe's clients show only "error", so that has the reason too."""
    return {"error": f"{message} ({reason})", "reason": reason}


def openai(message: str, reason: str, status: int) -> object:
    kind = _OPENAI_TYPES.get(status, "server_error" if status >= 500 else "invalid_request_error")
    return {"error": {"message": message, "type": kind, "param": None, "code": reason}}


def cohere(message: str, reason: str, _: int) -> object:
    return {"message": message, "reason": reason}
