"""Finds the control groups whose limits apply to this process, in cgroup v1 and v2."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def folders(controller: str, root: Path = Path("/")) -> Iterator[Path]:
    """Those of this process's group and of its ancestors, innermost first."""
    lines = []
    with suppress(OSError):
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    for line in lines:
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            # A container may see its own group at the top, whatever the group's path.
            own = Path(group.lstrip("/"))
            yield from filter(Path.is_dir, (mount / each for each in (own, *own.parents)))
