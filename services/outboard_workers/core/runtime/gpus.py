"""What the code that all workers share needs to know about a process's GPUs."""

import os
from contextlib import AbstractContextManager, nullcontext

#: It leaves room for other processes' CUDA contexts, which no allocator counts.
_DEFAULT_SHARE = 0.9


class GpuFault(BaseException):
    """CUDA will fail every later call, so the process ends. No handler of errors may catch it."""


class Gpus:
    """This one is for a worker that uses none."""

    #: Whether ``release_cache`` may have something to give back.
    has_cache = False

    def check(self, error: BaseException | None = None) -> None:
        """After any failure: raise GpuFault if it has left a GPU unusable."""

    def release_cache(self) -> None:
        """Give the driver the memory that the allocator holds and no tensor uses."""

    def full_precision(self) -> AbstractContextManager[object]:
        """For comparing results: float32 is not rounded to TF32, which keeps three digits."""
        return nullcontext()


def memory_limit(card_bytes: int) -> int:
    """What this process may allocate on a card of that size, which is zero if it is not known."""
    chosen = int(os.getenv("OUTBOARD_MAX_GPU_BYTES") or 0)
    return min(chosen, card_bytes or chosen) or int(card_bytes * _DEFAULT_SHARE)
