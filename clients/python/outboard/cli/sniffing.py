"""Tells from a file's content which worker it is for."""

import re
import zipfile
from pathlib import Path

from outboard._client.files import pretrained_files, reading
from outboard.errors import InvalidModelError
from outboard.pytorch import bundle
from outboard.wire.onnx_files import holds_onnx
from outboard.wire.pretrained import CONFIGS
from outboard.wire.text import peek_text
from outboard.wire.wrong_files import HEAD_BYTES, refuse_wrong_file

_TORCH_MEMBERS = {"archive_format", "serialized_exported_program.json", "data.pkl", bundle.MANIFEST}
_SAVED_MODEL_MEMBERS = {"saved_model.pb", "saved_model.pbtxt"}
_TENSORFLOW_MEMBERS = {*_SAVED_MODEL_MEMBERS, "model.weights.h5", "model.weights.json"}
# Compressed, or a plain tar. No other worker takes either.
_TAR = re.compile(rb"\x1f\x8b|BZh|\xfd7zXZ|.{257}ustar", re.S)
# A GraphDef's first node: its length, its name, and the start of its op.
_GRAPH_START = re.compile(rb"\n[\x80-\xff]{0,4}[\0-\x7f]\n[\x80-\xff]?[\0-\x7f][\w./>-]+\x12")
_GRAPH_TEXT = re.compile(r"^[^\S\n]*node\s*:?\s*[{<]", re.M)
_CAFFE_TEXT = re.compile(r"\b(layers?\"?\s*:?\s*[{<\[]|input(_dim|_shape)?\s*[:{])")
# The tags that a serialized NetParameter can start with: name, layers, input and layer.
_CAFFE_TAGS = (b"\x0a", b"\x12", b"\x1a", b"\xa2\x06")
_SAVED_MODEL_START = b"\x08\x01\x12"  # Schema version 1, then the first graph.
_HDF5_START = b"\x89HDF"
_TEXT_BYTES = 1 << 20


def identify(path: Path) -> tuple[str, Path]:
    """The worker, and what to load, which for a saved_model.pb is its folder."""
    if path.is_dir():
        if any(path.glob("saved_model.pb*")) or any(path.glob("*/saved_model.pb*")):
            return "tensorflow", path
        if pretrained_files(path):
            return "pytorch", path
        raise InvalidModelError(
            f"{path} is a folder with no saved_model.pb, and no config.json with "
            "model.safetensors; name a model file"
        )
    with reading(path), path.open("rb") as file:
        head = file.read(_TEXT_BYTES)
    refuse_wrong_file(head[:HEAD_BYTES], str(path))
    if head[4:8] == b"TFL3":
        return "tflite", path
    if holds_onnx(path):
        return "pytorch", path  # The TensorFlow worker takes it too.
    if head.startswith(b"PK"):
        return _archive_worker(path), path
    text = peek_text(head)
    is_graph = bool(_GRAPH_START.match(head) or _GRAPH_TEXT.search(text))
    is_saved_model = head.startswith(_SAVED_MODEL_START) or "meta_graphs" in text[:HEAD_BYTES]
    if is_saved_model and path.name in _SAVED_MODEL_MEMBERS:
        return "tensorflow", path.parent
    if is_graph or _TAR.match(head) or head.startswith(_HDF5_START):
        return "tensorflow", path
    if head.startswith(b"\x80"):
        return "pytorch", path  # A pickle, which the worker refuses with advice.
    is_binary_net = head.startswith(_CAFFE_TAGS) and not head.isascii()
    if is_binary_net or _CAFFE_TEXT.search(text):
        return "caffe", path
    raise _unrecognized(path)


def _archive_worker(path: Path) -> str:
    try:
        with zipfile.ZipFile(path) as archive:
            names = {name.rpartition("/")[2] for name in archive.namelist()}
    except (zipfile.BadZipFile, ValueError, NotImplementedError):
        raise InvalidModelError(f"{path} is a damaged archive; it may be cut short") from None
    if names & _TORCH_MEMBERS:
        return "pytorch"
    if names & _TENSORFLOW_MEMBERS or any(name.endswith((".pb", ".keras")) for name in names):
        return "tensorflow"
    if names.intersection(CONFIGS):  # A Hugging Face folder.
        return "pytorch"
    if any(name.endswith((".h5", ".hdf5")) for name in names):
        return "tensorflow"
    raise _unrecognized(path)


def _unrecognized(path: Path) -> InvalidModelError:
    return InvalidModelError(
        f"{path} is not a PyTorch model, a TensorFlow model, a TFLite model, a Caffe net or ONNX"
    )
