"""Named tensors to and from safetensors files, and into a model without leaving it half changed."""

from collections.abc import Mapping
from itertools import islice
from pathlib import Path

import safetensors
import safetensors.torch
import torch

from outboard.errors import InvalidCheckpointError, UnsupportedError
from outboard_workers.core.common.inputs import listing
from outboard_workers.core.runtime.objects import StoredFile
from outboard_workers.core.runtime.operations import failing_as


def write(tensors: Mapping[str, torch.Tensor], metadata: Mapping[str, str]) -> StoredFile:
    # safetensors refuses tensors that share memory, as tied weights do.
    storages: set[int] = set()
    separate = {}
    for name, tensor in tensors.items():
        tensor = tensor.detach().cpu().contiguous()
        address = tensor.untyped_storage().data_ptr()
        separate[name] = tensor.clone() if address in storages else tensor
        storages.add(address)
    stored = StoredFile()
    with failing_as(UnsupportedError, "safetensors cannot write these tensors"):
        safetensors.torch.save_file(separate, stored.path, {"format": "pt", **metadata})
    return stored


def read(path: Path) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
    """The tensors and the metadata."""
    with path.open("rb") as file:
        head = file.read(9)
    if head.startswith((b"PK", b"\x80")) and not head.endswith(b"{"):
        raise InvalidCheckpointError(
            "this was written by torch.save, as a pickle that would run code as it loads; "
            "write it with safetensors.torch.save_file instead"
        )
    damaged = failing_as(InvalidCheckpointError, "this is not a whole safetensors file")
    with damaged, safetensors.safe_open(path, "pt") as opened:
        names = opened.keys()
        return {name: opened.get_tensor(name) for name in names}, opened.metadata() or {}


def compare(
    targets: Mapping[str, torch.Tensor], given: Mapping[str, torch.Tensor], partial: bool = False
) -> tuple[list[str], list[str]]:
    """The missing and the unexpected names. Raises unless ``given`` can be copied in."""
    # Files often hold tied weights under just one of their names.
    covered = {id(tensor) for name, tensor in targets.items() if name in given}
    missing = [name for name, tensor in targets.items() if id(tensor) not in covered]
    unexpected = [name for name in given if name not in targets]
    if not partial and (missing or unexpected):
        raise InvalidCheckpointError(
            f"the weights are not this model's: {len(missing)} missing "
            f"({listing(islice(missing, 5))}), and {len(unexpected)} unexpected "
            f"({listing(islice(unexpected, 5))})"
        )
    for name, target in targets.items():
        if name in given and given[name].shape != target.shape:
            raise InvalidCheckpointError(
                f"{name} has shape {list(given[name].shape)}, and the model's {list(target.shape)}"
            )
    return missing, unexpected


def overwrite(targets: Mapping[str, torch.Tensor], given: Mapping[str, torch.Tensor]) -> None:
    for name in targets.keys() & given.keys():
        targets[name].detach().copy_(given[name])
