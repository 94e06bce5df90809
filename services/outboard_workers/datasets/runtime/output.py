"""Where a file is parsed to."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Output:
    folder: Path
    #: Runs for each block, and raises to stop.
    check: Callable[[], None] = lambda: None
    warnings: list[str] = field(default_factory=list)
