"""Finds the model in a file or a folder. Whatever its format, it becomes a SavedModel."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tensorflow as tf
from google.protobuf import text_format
from google.protobuf.message import DecodeError
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from outboard.errors import InvalidArgumentError, InvalidModelError
from outboard.wire.text import TextError, decode_text, peek_text
from outboard.wire.wrong_files import HEAD_BYTES, refuse_wrong_file
from outboard_workers.core.common.inputs import listing
from outboard_workers.core.runtime.trials import Traits
from outboard_workers.tensorflow.formats import archive, frozen_graph, hdf5, keras

GRAPH_FILES = ("saved_model.pb", "saved_model.pbtxt")

_MODEL_SUFFIXES = (
    ".keras",
    ".pb",
    ".pbtxt",
    ".graphdef",
    ".zip",
    ".tar",
    ".gz",
    ".tgz",
    ".h5",
    ".hdf5",
)
_MAX_NESTING = 2  # Limit: Archives inside each other (INVALID_MODEL)


@dataclass(frozen=True)
class Selection:
    """Which of a SavedModel's graphs, or which part of a frozen graph."""

    tags: Sequence[str] = ()
    inputs: Sequence[str] = ()
    outputs: Sequence[str] = ()


@dataclass(frozen=True)
class Source:
    format: str
    #: A SavedModel.
    folder: Path
    #: For each scope of nodes, the layer that it was made from, where the model knows better names.
    layers: Mapping[str, str] = field(default_factory=dict)
    #: How to check a conversion, where the file that it was made from tells.
    traits: Traits | None = None


def locate(
    path: Path, scratch: Path, selection: Selection, make_room: archive.MakeRoom, depth: int = 0
) -> Source:
    """A SavedModel's folder is read in place. All else is written under ``scratch``."""
    made = scratch / f"model-{depth}"
    if path.is_dir():
        path = _model_in(path)
        if path.is_dir() and keras.is_model(path):
            keras.export(path, made, make_room)
            return Source("Keras", made)
        if path.is_dir():
            return Source("SavedModel", path)
    made.mkdir()
    if (head := _head(path)).startswith(hdf5.SIGNATURE):
        keras.export(path, made, make_room)
        return Source("Keras", made)
    if archive.is_archive(head):
        if depth >= _MAX_NESTING:
            raise InvalidModelError("the model is nested too deeply in archives")
        used = size_of(scratch)
        archive.unpack(path, made, lambda size: make_room(used + size))
        return locate(made, scratch, selection, make_room, depth + 1)
    content = path.read_bytes()
    if (graph := _parse(content, tf.compat.v1.GraphDef, "node")) is not None:
        write_graph(made, frozen_graph.wrap(graph, selection.inputs, selection.outputs))
        return Source("GraphDef", made)
    if (saved := _parse(content, SavedModel, "meta_graphs")) is not None:
        (made / GRAPH_FILES[0]).write_bytes(saved.SerializeToString())
        return Source("SavedModel", made)
    raise InvalidModelError(
        "this is not a SavedModel's folder, a zip or tar archive of one, a .keras or .h5 "
        "file, a GraphDef or ONNX; it may be cut short"
    )


def read_graph(folder: Path, tags: Sequence[str]) -> Any:
    """The MetaGraphDef with these tags."""
    path = next(folder / name for name in GRAPH_FILES if (folder / name).is_file())
    _head(path)
    if (saved := _parse(path.read_bytes(), SavedModel, "meta_graphs")) is None:
        raise InvalidModelError(f"{path.name} is damaged, or cut short")
    graphs = {frozenset(each.meta_info_def.tags): each for each in saved.meta_graphs}
    if len(graphs) == 1 and not tags:
        return saved.meta_graphs[0]
    wanted = frozenset(tags or [tf.saved_model.SERVING])
    if wanted not in graphs:
        raise InvalidArgumentError(
            f"the SavedModel has no graph tagged {sorted(wanted)}; its graphs' tags are "
            f"{', '.join(str(sorted(each)) for each in graphs)}"
        )
    return graphs[wanted]


def write_graph(folder: Path, meta_graph: Any) -> None:
    saved = SavedModel(saved_model_schema_version=1, meta_graphs=[meta_graph])
    (folder / GRAPH_FILES[0]).write_bytes(saved.SerializeToString())


def size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def _model_in(folder: Path) -> Path:
    """The one model that is nearest the top, past what file managers add."""
    level = [folder]
    while level:
        folders = [
            each
            for each in level
            if any((each / name).is_file() for name in GRAPH_FILES) or keras.is_model(each)
        ]
        files = [each for each in level if each.is_file() and each.suffix in _MODEL_SUFFIXES]
        # A frozen graph often comes with label maps and pipeline settings, as .pbtxt files.
        found = folders or [each for each in files if each.suffix != ".pbtxt"] or files
        if len(found) > 1:
            names = listing(str(each.relative_to(folder)) for each in found)
            raise InvalidModelError(f"there are several models here ({names}); send one")
        if found:
            return found[0]
        level = [
            child
            for each in level
            if each.is_dir()
            for child in sorted(each.iterdir())
            if not child.name.startswith((".", "__MACOSX"))
        ]
    raise InvalidModelError("there is no saved_model.pb, .keras or .h5 file, or frozen graph here")


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        head = file.read(HEAD_BYTES)
    refuse_wrong_file(head, "the model's file")
    if head[4:8] == b"TFL3":
        raise InvalidModelError("this is a TFLite model; give it to the tflite worker")
    return head


def _parse(content: bytes, kind: Any, essential_field: str) -> Any:
    """The message in binary or text form, or None if it is not one."""
    with suppress(DecodeError):
        if getattr(message := kind.FromString(content), essential_field):
            return message
    if "\0" in peek_text(content[:HEAD_BYTES]):
        return None
    try:
        message = text_format.Parse(decode_text(content, comments=True), kind())
    except (TextError, text_format.ParseError, RecursionError) as error:
        text = peek_text(content)
        if f"{essential_field} {{" in text and (kind is SavedModel or "meta_graphs" not in text):
            raise InvalidModelError(f"the graph's text is wrong at {error}") from None
        return None
    return message if getattr(message, essential_field) else None
