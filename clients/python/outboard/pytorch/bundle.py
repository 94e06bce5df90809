"""The format of a bundle: a zip archive of a manifest and one torch.export file for each mode."""

import json
import zipfile
from collections.abc import Callable
from typing import BinaryIO, Final

FORMAT: Final = "outboard.bundle"
VERSION: Final = 1
#: Holds {"format": FORMAT, "version": VERSION}.
MANIFEST: Final = "outboard.json"
#: The member for each value of ``module.training``.
GRAPHS: Final = {True: "train.pt2", False: "eval.pt2"}


def write(file: BinaryIO, program: Callable[[bool], bytes | memoryview]) -> None:
    """``program`` gives the torch.export file for a value of ``module.training``."""
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(MANIFEST, json.dumps({"format": FORMAT, "version": VERSION}))
        for training, name in GRAPHS.items():
            with archive.open(name, "w", force_zip64=True) as member:
                member.write(program(training))
