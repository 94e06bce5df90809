"""What a training job's processes do: the checks before it is queued, and a member's work."""

from outboard_workers.pytorch.jobs.base_model import save_base_model
from outboard_workers.pytorch.jobs.checks import check
from outboard_workers.pytorch.jobs.training import run

__all__ = ["check", "run", "save_base_model"]
