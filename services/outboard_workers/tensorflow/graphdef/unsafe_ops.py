"""Which of TensorFlow's ops reach outside the computation. ``is_stateful`` does not tell."""

import re
from functools import cache
from typing import Any

import tensorflow as tf

from outboard_workers.tensorflow.base import private_api

#: Ops that honest models need, and the inputs that hold their paths.
RESTORERS = dict.fromkeys(("Restore", "RestoreSlice", "RestoreV2", "LoadAndRemapMatrix"), (0,))
READERS = {
    **RESTORERS,
    **dict.fromkeys(("InitializeTableFromTextFile", "InitializeTableFromTextFileV2"), (1,)),
    **dict.fromkeys(("ReadFile", "MatchingFiles", "TextLineDataset"), (0,)),
    **dict.fromkeys(("CSVDataset", "CSVDatasetV2", "TFRecordDataset", "TFRecordDatasetV2"), (0,)),
    "GenerateVocabRemapping": (0, 1),
}
SAVERS = {**dict.fromkeys(("Save", "SaveSlices", "SaveV2"), (0,)), "MergeV2Checkpoints": (0, 1)}

_FILES = "reads or writes files"
_NETWORK = "uses the network"
_BY_NAME = {
    "calls Python": r"PyFunc",
    _NETWORK: r"Rpc|^RemoteCall|DataService|RegisterDataset|^Distributed|^Collective|Nccl"
    r"|^_?(Host|Xla)?(Send|Recv)|HostCompute",
    _FILES: r"Reader(V2)?$|SqlDataset|^Snapshot.|^ImmutableConst|^FileSystem|^DTensorRestore",
    "runs code that cannot be screened": r"^DatasetFromGraph|Mlir|^XlaCustomCall|^TRTEngine",
    "ends the process": r"^Abort$",
}
# Any other op with a string called like this is refused too, which covers later releases' ops.
_BY_ARGUMENT = {_NETWORK: r"address|endpoint|ur[il]s?$", _FILES: r"file|path|dir$|directory"}
#: Ops that are harmless while one attribute keeps to a pattern. Their defaults all do.
_BY_ATTRIBUTE = {
    "PrintV2": ("output_stream", rb"std(out|err)|log[(:]\w+\)?"),
    "FixedUnigramCandidateSampler": ("vocab_file", rb""),
    **dict.fromkeys(
        ("DecodeProtoV2", "EncodeProto"), ("descriptor_source", rb"(local|bytes)://.*")
    ),
}


def hazard_of(node: Any) -> str:
    """Why a NodeDef is refused wherever it stands. Empty for those whose paths decide."""
    if node.op in READERS or node.op in SAVERS:
        return ""
    if node.op in _BY_ATTRIBUTE:
        name, harmless = _BY_ATTRIBUTE[node.op]
        if name not in node.attr:
            return ""
        value = node.attr[name]
        return "" if value.HasField("s") and re.fullmatch(harmless, value.s, re.S) else _FILES
    return possible_hazard(node.op)


@cache
def possible_hazard(op: str) -> str:
    """What a registered op can do, whatever its arguments."""
    if op in READERS or op in SAVERS or op in _BY_ATTRIBUTE:
        return _FILES
    for hazard, pattern in _BY_NAME.items():
        if re.search(pattern, op):
            return hazard
    definition = private_api.op_definition(op)
    strings = [arg.name for arg in definition.input_arg if arg.type == tf.string.as_datatype_enum]
    strings += [attr.name for attr in definition.attr if "string" in attr.type]
    for hazard, pattern in _BY_ARGUMENT.items():
        if any(re.search(pattern, name) for name in strings):
            return hazard
    return ""
