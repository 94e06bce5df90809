"""What an ONNX file records about which of its arrays are trainable. ONNX itself has no such mark.

Our exporters write the model property ``outboard.trainable``: a JSON object with true or false for
each array's name. An array that no record speaks of is judged by its use.
"""

import json
import re
from collections.abc import Collection, Mapping

import onnx

from outboard.errors import InvalidModelError

_KEY = "outboard.trainable"
_TORCH_SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"
_TORCH_STATE = re.compile(r"^\w+: (PARAMETER|BUFFER|CONSTANT_TENSOR) target='(.*?)'", re.M)
_FOLDED_FROM = "pkg.onnxscript.optimizer.folded_from"
#: An attribute's path that ends in a word, and not in a number as generated names do.
_ATTRIBUTE = re.compile(r"(?:\w+\.)*(\w*[a-zA-Z])")


def write(model: onnx.ModelProto, trainable: Mapping[str, bool]) -> None:
    model.metadata_props.add(key=_KEY, value=json.dumps(dict(trainable)))


def read(model: onnx.ModelProto) -> dict[str, bool]:
    for entry in model.metadata_props:
        if entry.key == _KEY:
            try:
                return {name: bool(value) for name, value in json.loads(entry.value).items()}
            except (ValueError, AttributeError, RecursionError):
                raise InvalidModelError(f"the property {_KEY} is not a JSON object") from None
    if recorded := from_torch_export(model):
        return recorded
    if model.producer_name != "pytorch":
        return {}
    # The older exporter only keeps the state dict's names. No layer calls its own anything else.
    paths = (_ATTRIBUTE.fullmatch(tensor.name) for tensor in model.graph.initializer)
    return {p[0]: False for p in paths if p and not re.search("weight|bias|gamma|beta", p[1])}


def from_torch_export(model: onnx.ModelProto, frozen: Collection[str] = ()) -> dict[str, bool]:
    """From the signature that ``torch.onnx.export`` writes, through the arrays that it folds."""
    signature = "".join(p.value for p in model.graph.metadata_props if p.key == _TORCH_SIGNATURE)
    recorded = {
        name: kind == "PARAMETER" and name not in frozen
        for kind, name in _TORCH_STATE.findall(signature)
    }
    parameters = {name for name, is_trainable in recorded.items() if is_trainable}
    for value in model.graph.value_info if recorded else ():
        for entry in value.metadata_props:
            if entry.key == _FOLDED_FROM:
                sources = re.findall("'(.*?)'", entry.value)
                recorded.setdefault(value.name, not parameters.isdisjoint(sources))
    return recorded
