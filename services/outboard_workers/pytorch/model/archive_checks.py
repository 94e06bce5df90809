"""Tells what kind of archive an upload is, and refuses those that PyTorch would unpickle or link.

This keeps honest files from running code by accident. It does not make a hostile one safe: the
loader also evaluates a graph's shape expressions and guards.
"""

import enum
import io
import json
import re
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from outboard.errors import InvalidModelError
from outboard.pytorch import bundle
from outboard_workers.core.common.archives import make_room_for

ADVICE = (
    "export the module with 'outboard export', outboard.pytorch.export or torch.export.save, "
    "and send weights as safetensors"
)
_NATIVE_NAME = re.compile(r"\.(so(\.[0-9]+)*|dll|dylib|pyd|cubin)$|/aotinductor/")
_LEGACY_PICKLE = re.compile(r"/data/(weights|constants)/[^/]*\.pt$")
_PAYLOAD_CONFIG = re.compile(r"/data/(weights|constants)/[^/]*_config\.json$")
_SCRIPT_FILE_ACCESS = re.compile(rb"\b(?:torch|aten)\.(save|from_file)\b")


class Kind(enum.Enum):
    BUNDLE = enum.auto()
    EXPORT = enum.auto()
    TORCHSCRIPT = enum.auto()


def screen(path: Path, make_room: Callable[[int], None]) -> Kind:
    """A torch.export file must also pass ``screen_export``."""
    if not zipfile.is_zipfile(path):
        with path.open("rb") as file:
            head = file.read(9)
        if head.endswith(b"{"):
            raise _refusal("this is a safetensors file, which has weights but no model")
        if head.startswith(b"\x80"):
            raise _refusal("this is a pickle, which would run code as it loads")
        raise _refusal("this is not a whole torch.export or TorchScript file")
    with zipfile.ZipFile(path) as archive:
        make_room_for(path, archive, make_room)
        # PyTorch's reader ignores case, so two such names could show it another file than us.
        members = {member.filename.lower(): member for member in archive.infolist()}
        if len(members) < len(archive.infolist()):
            raise _refusal("the archive has two members of one name")
        if native := next(filter(_NATIVE_NAME.search, members), None):
            raise _refusal(f"the archive holds native code ({native})")
        if bundle.MANIFEST in members:
            return Kind.BUNDLE
        roots = {name.partition("/")[0] for name in members}
        within = {name.partition("/")[2] for name in members}
        if "archive_format" in within and len(roots) == 1:
            return Kind.EXPORT
        if "constants.pkl" in within:
            # Its pickles go to TorchScript's own reader, which calls nothing in Python.
            for name, member in members.items():
                if name.endswith(".py") and (
                    call := _SCRIPT_FILE_ACCESS.search(archive.read(member))
                ):
                    raise _refusal(f"the script uses the worker's files, with {call[0].decode()}")
            return Kind.TORCHSCRIPT
    if "data.pkl" in within:
        raise _refusal(
            "this was written by torch.save, as a pickle that would run code as it loads"
        )
    raise _refusal("this archive is no TorchScript file, nor one from a recent torch.export")


def screen_export(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            _screen_export_member(member.filename.lower(), partial(archive.read, member))


def _screen_export_member(name: str, read: Callable[[], bytes]) -> None:
    if _LEGACY_PICKLE.search(name):
        raise _refusal(f"the archive holds a pickle ({name})")
    if _PAYLOAD_CONFIG.search(name):
        for entry, payload in json.loads(read())["config"].items():
            if payload["use_pickle"] or not payload["path_name"].startswith(("weight_", "tensor_")):
                raise _refusal(f"the archive holds {entry!r} as a pickle")
    if "/data/sample_inputs/" in name and (content := read()):
        try:  # The loader tries this too, and on failure goes on to unpickle anything.
            torch.load(io.BytesIO(content), "cpu", weights_only=True)
        except Exception:
            raise _refusal(
                "the archive's sample inputs are a pickle of more than tensors"
            ) from None


def _refusal(problem: str) -> InvalidModelError:
    return InvalidModelError(f"{problem}; {ADVICE}")
