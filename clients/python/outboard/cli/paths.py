"""The kinds of path that commands take."""

from pathlib import Path
from typing import Any

import click

from outboard.wire.pretrained import is_hub_name

EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
NEW_FILE = click.Path(dir_okay=False, path_type=Path)


class ModelSource(click.Path):
    """A Path, or a name on the hub, which stays text."""

    def __init__(self, exists: bool = False) -> None:
        super().__init__(exists=exists, path_type=Path)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return value if is_hub_name(value) else super().convert(value, param, ctx)
