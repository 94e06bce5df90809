"""The client of the PyTorch worker."""

from importlib.util import find_spec
from typing import Any

from outboard._client.files import FilePath
from outboard.errors import WorkerNotInstalledError
from outboard.pytorch import schedulers
from outboard.pytorch._data_sets import DataSet
from outboard.pytorch._job_status import EpochReport, JobStatus, Validation
from outboard.pytorch._jobs import Job
from outboard.pytorch._messages import Group, Loss, NamedArrays
from outboard.pytorch._model import Model
from outboard.pytorch._modes import Mode, StashGuard
from outboard.pytorch._optimizer import Optimizer
from outboard.pytorch._options import (
    ASGD,
    LBFGS,
    SGD,
    Adadelta,
    Adafactor,
    Adagrad,
    Adam,
    Adamax,
    AdamW,
    Muon,
    NAdam,
    OptimizerOptions,
    RAdam,
    RMSprop,
    Rprop,
    SparseAdam,
)
from outboard.pytorch._worker import PyTorch
from outboard.pytorch.v1 import layers_pb2 as layers

__all__ = [
    "ASGD",
    "LBFGS",
    "SGD",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "DataSet",
    "EpochReport",
    "Group",
    "Job",
    "JobStatus",
    "Loss",
    "Mode",
    "Model",
    "Muon",
    "NAdam",
    "NamedArrays",
    "Optimizer",
    "OptimizerOptions",
    "PyTorch",
    "RAdam",
    "RMSprop",
    "Rprop",
    "SparseAdam",
    "StashGuard",
    "Validation",
    "export",
    "layers",
    "schedulers",
]


def export(module: Any, example: Any, path: FilePath, *, dynamic_shapes: Any = None) -> None:
    """Write a module's train and eval graphs into one bundle. This alone imports PyTorch.

    ``example`` is an input, a tuple of them, or a dict of them by argument name, and each may be a
    structure of tensors. The batch axis is dynamic; ``dynamic_shapes`` replaces that with
    torch.export's argument, or ``()`` for none. A name that ends in .pt2 gets only the eval graph.
    """
    require_torch()
    from outboard.pytorch import _exporter

    _exporter.export(module, example, path, dynamic_shapes)


def require_torch() -> None:
    if not find_spec("torch"):
        raise WorkerNotInstalledError("exporting needs PyTorch; pip install 'outboard[pytorch]'")
