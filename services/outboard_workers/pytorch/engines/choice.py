"""Which engine runs a version. It is kept with the version's files, so that it is chosen once.

The store holds these files, so they are part of its format.
"""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from outboard.errors import InvalidArgumentError
from outboard.v1.publish_pb2 import ModelSettings
from outboard_workers.core.common.inputs import listing
from outboard_workers.core.runtime.servable import refuse_signature
from outboard_workers.pytorch.engines import AUTO, EAGER, ONNXRUNTIME

_FOLDER = "outboard-engine"


@dataclass(frozen=True)
class Choice:
    engine: str
    reason: str
    #: The model's names for the outputs of the exported file.
    outputs: list[str] = field(default_factory=list)

    @staticmethod
    def read(folder: Path) -> "Choice | None":
        return Choice(**json.loads(path.read_bytes())) if (path := _path(folder)).exists() else None

    def write(self, folder: Path) -> None:
        (path := _path(folder)).parent.mkdir(exist_ok=True)
        (draft := path.with_name(".draft")).write_text(json.dumps(asdict(self)))
        draft.replace(path)


def exported_file(folder: Path) -> Path:
    return folder / _FOLDER / "model.onnx"


def _path(folder: Path) -> Path:
    return folder / _FOLDER / "choice.json"


def check_settings(settings: ModelSettings) -> None:
    """Those that no model could be served with."""
    refuse_signature(settings, "a PyTorch model")
    if settings.engine not in ("", *(engines := (AUTO, EAGER, ONNXRUNTIME))):
        raise InvalidArgumentError(
            f"there is no engine {settings.engine!r}; the choices are {listing(engines)}"
        )
