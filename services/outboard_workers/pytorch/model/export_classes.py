"""Takes the classes out of a torch.export file's signature, since only their library loads them.

Hugging Face's output classes, dataclasses and named tuples become dicts of the same fields.
"""

import json
import re
import shutil
import zipfile
from pathlib import Path
from typing import Any

from outboard_workers.core.runtime.objects import StoredFile

_BUILT_IN = r"builtins\.|torch\.|collections\.(OrderedDict|defaultdict|deque)"
# A structure is stored as JSON inside a JSON string.
_CLASS = re.compile(rf'\\"type\\": \\"(?!{_BUILT_IN})'.encode())


def without_classes(path: Path) -> StoredFile | None:
    """A copy of the file, or None if it has no classes."""
    with zipfile.ZipFile(path) as archive:
        name = next((n for n in archive.namelist() if n.endswith("/models/model.json")), "")
        if not (name and _CLASS.search(text := archive.read(name))):
            return None
        takes_classes = _rewrite(program := json.loads(text))
        with zipfile.ZipFile((copy := StoredFile()).path, "w") as new:
            for member in archive.namelist():
                with new.open(member, "w", force_zip64=True) as destination:
                    if member == name:
                        destination.write(json.dumps(program).encode())
                    elif not (takes_classes and "/data/sample_inputs/" in member):  # A pickle.
                        with archive.open(member) as source:
                            shutil.copyfileobj(source, destination)
    return copy


def _rewrite(program: dict[str, Any]) -> bool:
    """Returns whether there was a class among the inputs."""
    module, takes_classes = program["graph_module"], False
    for call in module["module_call_graph"]:
        if not (signature := call["signature"]):
            continue
        takes_classes |= bool(_CLASS.search(json.dumps(signature["in_spec"]).encode()))
        (protocol, inputs), (_, outputs) = (
            json.loads(signature[k]) for k in ("in_spec", "out_spec")
        )
        arguments = [each for group in inputs["children_spec"] for each in group["children_spec"]]
        names = signature.get("forward_arg_names") or [""] * len(arguments)
        for name, argument in zip(names, arguments, strict=True):
            _make_plain(argument, f"L[{name!r}]", program)
        _make_plain(outputs, "", program)
        signature["in_spec"] = json.dumps([protocol, inputs])
        signature["out_spec"] = json.dumps([protocol, outputs])
    return takes_classes


def _make_plain(node: dict[str, Any], source: str, program: dict[str, Any]) -> None:
    """``source`` is how the program's guards spell an input."""
    if not node["type"]:
        return
    keys = _keys(node, program["graph_module"].get("treespec_namedtuple_fields") or {})
    is_class = not re.match(_BUILT_IN, node["type"])
    if is_class:
        node.update(type="builtins.dict" if keys else "builtins.tuple", context=json.dumps(keys))
    for at, child in enumerate(node["children_spec"]):
        part = f"{source}[{keys[at] if keys else at!r}]"
        if is_class and keys and source:
            old = re.compile(rf"{re.escape(source)}(\.{re.escape(str(keys[at]))}\b|\[{at}\])")
            program["guards_code"] = [
                old.sub(part, each) for each in program.get("guards_code", ())
            ]
        _make_plain(child, source and part, program)


def _keys(node: dict[str, Any], named_tuples: dict[str, Any]) -> list[Any] | None:
    context = node["context"]
    if node["type"] == "collections.namedtuple":
        return named_tuples.get(context, {}).get("field_names")  # type: ignore[no-any-return]
    if isinstance(context, str) and context.startswith("["):
        context = json.loads(context)
    # A dataclass has two lists: its fields with values, and those that were None.
    for keys in (context, *context[:1]) if isinstance(context, list) else ():
        fits = isinstance(keys, list) and len(keys) == len(node["children_spec"])
        if fits and all(isinstance(key, str | int) for key in keys):
            return list(keys)
    return None
