"""The format of a bundle: a zip archive of a manifest and one torch.export file for each mode."""

from typing import Final

FORMAT: Final = "outboard.bundle"
VERSION: Final = 1
#: Holds {"format": FORMAT, "version": VERSION}.
MANIFEST: Final = "outboard.json"
#: The member for each value of ``module.training``.
GRAPHS: Final = {True: "train.pt2", False: "eval.pt2"}
