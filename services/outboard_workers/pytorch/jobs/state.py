"""All that a member needs to go on from a step, as the files of a checkpoint.

"state" is an optimizer's checkpoint with only the model's changing tensors, and with the position
under "job". "best" has those tensors as they were after the best epoch.
"""

import math
from collections import deque
from collections.abc import Mapping
from copy import copy
from pathlib import Path

import torch

from outboard.errors import InvalidCheckpointError
from outboard.pytorch.v1.jobs_pb2 import EpochReport
from outboard_workers.core.runtime.objects import StoredFile
from outboard_workers.pytorch.jobs.job import Job
from outboard_workers.pytorch.model import weights
from outboard_workers.pytorch.training import checkpoint

VERSION = 1
FILES = ("state", "best")
_REMEMBERED_EPOCHS = 1000


class State:
    def __init__(self, job: Job) -> None:
        self._job = job
        #: How many of the changes of rate have been applied.
        self.lr_changes = 0
        #: The epoch with the lowest validation loss. Its step is 0 until there is one.
        self.best = EpochReport()
        #: The latest epochs, without their confusion matrices.
        self.history: deque[EpochReport] = deque(maxlen=_REMEMBERED_EPOCHS)
        self._best_weights: Mapping[str, torch.Tensor] = {}
        self._best_file: StoredFile | None = None

    @property
    def position(self) -> tuple[int, int, int]:
        """Of two members, the one with the greater is further on."""
        return self._job.steps, self._job.epoch, self.lr_changes

    def remember(self, report: EpochReport) -> None:
        self.history.append(brief := copy(report))
        if brief.HasField("validation"):
            del brief.validation.labels[:], brief.validation.confusion[:]

    def keep_if_best(self, report: EpochReport) -> bool:
        if report.validation.loss < (self.best.validation.loss if self.best.step else math.inf):
            self.best, self._best_file = report, None
            self._best_weights = {
                name: each.detach().to("cpu", copy=True)
                for name, each in self._job.changing.items()
            }
        return self.best.step == report.step

    def return_to_best(self) -> None:
        weights.overwrite(self._job.changing, self._best_weights)

    def save(self) -> dict[str, StoredFile]:
        job = self._job
        position = {
            "version": VERSION,
            "epoch": job.epoch,
            "batches_done": job.done,
            "loss": [job.loss.total, job.loss.weight],
            "lr_changes": self.lr_changes,
            "best": self.best.SerializeToString().hex(),
            "history": [each.SerializeToString().hex() for each in self.history],
        }
        files = {"state": checkpoint.save(job.optimizer, job.changing, position)}
        if self._best_weights:
            self._best_file = files["best"] = self._best_file or weights.write(
                self._best_weights, {}
            )
        return files

    def restore(self, files: Mapping[str, Path]) -> None:
        job = self._job
        position = checkpoint.restore(job.optimizer, files["state"], changing=job.changing)
        if position["version"] != VERSION:
            raise InvalidCheckpointError(
                f"this worker reads jobs' checkpoints of version {VERSION}, and this one is of "
                f"version {position['version']}; upgrade the worker"
            )
        job.go_to(position["epoch"], position["batches_done"])
        job.loss.total, job.loss.weight = position["loss"]
        self.lr_changes, self.best = position["lr_changes"], _report(position["best"])
        self.history.clear()
        self.history.extend(map(_report, position["history"]))
        best = weights.read(files["best"])[0] if "best" in files else {}
        self._best_weights = {name: each.clone() for name, each in best.items()}
        self._best_file = None


def _report(saved: str) -> EpochReport:
    return EpochReport.FromString(bytes.fromhex(saved))
