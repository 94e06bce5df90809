"""What can be wrong with a file, collected so that all of it is reported at once."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum

from outboard.errors import InvalidModelError


class Severity(IntEnum):
    #: Worth knowing. Everything works.
    WARNING = 1
    #: The net can be inspected, and what depends on this cannot be converted or run.
    BLOCKER = 2
    #: Caffe would refuse the net.
    ERROR = 3


@dataclass(frozen=True)
class Problem:
    severity: Severity
    message: str
    #: 0 where the file has no lines, or the problem has no place.
    line: int = 0
    layer: str = ""
    layer_type: str = ""

    def __str__(self) -> str:
        place = [f"line {self.line}"] if self.line else []
        if self.layer or self.layer_type:
            kind = f" ({self.layer_type})" if self.layer_type else ""
            place.append(f"layer {self.layer!r}{kind}")
        return f"{', '.join(place)}: {self.message}" if place else self.message


def summary(problems: Sequence[Problem]) -> str:
    count = f"{len(problems)} problems: " if problems[1:] else ""
    return count + "; ".join(map(str, problems))


def refuse_errors(problems: Iterable[Problem], prefix: str = "") -> None:
    if errors := [problem for problem in problems if problem.severity == Severity.ERROR]:
        raise InvalidModelError(prefix + summary(errors))
