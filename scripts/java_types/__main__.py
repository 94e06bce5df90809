"""Usage: python -m scripts.java_types FOLDER"""

import sys
from pathlib import Path

from scripts.java_types import catalog
from scripts.java_types.options import OptionsWriter
from scripts.java_types.records import RecordWriter
from scripts.java_types.syntax import source_file
from scripts.schema import Schema


def main(folder: Path) -> None:
    schema = Schema()
    classes = {
        **{each.name: RecordWriter(schema, each).write() for each in catalog.RECORDS},
        **{each.name: OptionsWriter(schema, each).write() for each in catalog.OPTIONS},
        **{each.name: OptionsWriter(schema, each).write_family() for each in catalog.FAMILIES},
    }
    folder.mkdir(parents=True, exist_ok=True)
    for stale in folder.glob("*.java"):
        stale.unlink()
    for name, lines in classes.items():
        (folder / f"{name}.java").write_text(source_file(lines))


main(Path(sys.argv[1]))
