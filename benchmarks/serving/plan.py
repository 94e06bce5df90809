"""What the driver is asked, and what it answers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Target:
    address: str
    pid: int
    model: str
    token: str = ""
    input: str = "x"
    output: str = "output"


@dataclass(frozen=True)
class Trial:
    targets: dict[str, Target]
    shape: Sequence[int]
    rounds: int
    #: In each round, for each target.
    calls: int
    #: For throughput. Zero: it is not measured.
    clients: int = 8
    shared_memory: bool = False
    #: How tensors travel over HTTP. Empty: the targets speak gRPC.
    http: Literal["", "json", "binary"] = ""


@dataclass(frozen=True)
class Figures:
    """Zero for what was not measured."""

    #: Seconds.
    median: float
    p99: float
    #: Calls a second.
    throughput: float
    #: Seconds of the server's processes for one call.
    cpu: float
    #: Bytes of the server's processes, with shared pages counted once.
    memory: int
