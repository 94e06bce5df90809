"""A request as a route's function gets it, and the reply that the function returns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import orjson

from outboard.errors import InvalidArgumentError
from outboard.wire.tensors import Bytes
from outboard_workers.core.front.identity import STRANGER, Identity

if TYPE_CHECKING:  # The processes that parse JSON import this module, and need none of these.
    from outboard_workers.serving.front.control import Control
    from outboard_workers.serving.front.inference import Inference
    from outboard_workers.serving.http.connection import Connection
    from outboard_workers.serving.http.offload import Offload

JSON = "application/json"


class Services(NamedTuple):
    inference: "Inference"
    control: "Control"
    offload: "Offload"


@dataclass(slots=True)
class HttpRequest:
    """It is also the call's ``Caller``."""

    connection: "Connection"
    #: By their lower-case names.
    headers: Mapping[str, str]
    #: Parts of the path, or empty.
    name: str = ""
    version: str = ""
    body: Bytes = b""
    identity: Identity = STRANGER
    #: Counts bytes that are about to be built from the body against the limit on all bodies.
    reserve: Callable[[int], None] = lambda _: None

    def is_active(self) -> bool:
        return self.connection.is_open

    def invocation_metadata(self) -> Any:
        return self.headers.items()

    def peer(self) -> str:
        """In gRPC's form."""
        host, port = self.connection.client or ("", 0)
        return host and (f"ipv6:[{host}]:{port}" if ":" in host else f"ipv4:{host}:{port}")

    def length(self, header: str) -> int | None:
        """The number of bytes that a header gives, if it is there."""
        if (text := self.headers.get(header)) is None:
            return None
        if not (text.isdecimal() and len(text) <= 20):
            raise InvalidArgumentError(f"the header {header} must be a number of bytes")
        return int(text)


class Reply(NamedTuple):
    body: Sequence[Bytes]
    status: int = 200
    headers: Sequence[tuple[str, str]] = ()
    content_type: str = JSON

    @property
    def length(self) -> int:
        return sum(map(len, self.body))


def json_reply(document: object, status: int = 200) -> Reply:
    return Reply([orjson.dumps(document)], status)
