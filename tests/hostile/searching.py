"""Gives a reader many seeded inputs. Each must succeed, or be refused with a reason."""

import re
from collections import Counter
from contextlib import ExitStack, contextmanager
from random import Random

from outboard.errors import LeaseLostError, OutboardError
from tests.hostile.capping import capped
from tests.support import SEED, SOAK

_SOAK_FACTOR = 8
#: Out of space, here, means past the cap on memory.
_FAULTS = ("INTERNAL", "OUT_OF_SPACE")


def search(make, attempt, rounds, target=None):
    """Calls ``attempt(make(random))``, with the target's worker first if there is one."""
    outcomes, faults = Counter(), {}
    for number in range(rounds * (_SOAK_FACTOR if SOAK else 1)):
        seed = f"{SEED} {make.__name__} {number}"
        given = make(Random(seed))
        try:
            with target.capped() if target else capped() as worker:
                attempt(*([worker] if target else []), given)
            outcomes["accepted"] += 1
        except Exception as error:
            outcomes[getattr(error, "reason", type(error).__name__)] += 1
            if not (_is_refusal(error) or (target and target.excuses(error))):
                kind = re.sub(r"\d+|'[^']*'", "", repr(error))[:80]
                faults.setdefault(kind, f"{make.__name__}(Random({seed!r})): {error!r:.400}")
    print(f"{make.__name__}: {outcomes.total()} inputs, {dict(outcomes)}")
    assert not faults, "\n".join(faults.values())
    assert outcomes["accepted"], "every input was refused, so the search reached little"
    assert len(outcomes) > 1, "every input was accepted, so none was really damaged"


def attempted(call, *arguments, **options):
    """Its result, or None if it is refused, so that an attempt can go on to other calls."""
    try:
        return call(*arguments, **options)
    except OutboardError as error:
        if not _is_refusal(error):
            raise
        return None


def _is_refusal(error):
    return (
        isinstance(error, OutboardError)
        and not isinstance(error, LeaseLostError)
        and error.reason not in _FAULTS
    )


class Target(ExitStack):
    """A worker, on a lease that is replaced when it is lost.

    ``native``: the input reaches a framework's own loader, which is free to crash its lease.
    """

    def __init__(self, workers, name, native=False):
        super().__init__()
        self._workers, self._name, self._native = workers, name, native
        self._client = None

    @contextmanager
    def capped(self):
        if not self._client:
            self._client = self.enter_context(self._workers.new_client())
            self._pid = getattr(self._client, self._name).info().lease_pid
        try:
            with capped(self._pid), self._client.scope():
                yield getattr(self._client, self._name)
        except LeaseLostError:
            self._client = None
            self.close()
            raise

    def excuses(self, error):
        crashed = getattr(error, "reason", "") == "RUNTIME_CRASHED"
        return self._native and crashed and "SIGXCPU" not in error.message
