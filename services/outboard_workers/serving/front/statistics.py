"""What one version of a model has done since it was loaded."""

import threading
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from outboard.inference.v1 import inference_pb2 as pb
from outboard_workers.serving.front.instance import Timing


@dataclass(slots=True)
class _Phases:
    count: int = 0
    copying_in: int = 0
    computing: int = 0
    copying_out: int = 0

    def add(self, timing: Timing, times: int) -> None:
        self.count += times
        self.copying_in += timing.copying_in * times
        self.computing += timing.computing * times
        self.copying_out += timing.copying_out * times

    def describe(self, into: pb.InferStatistics | pb.InferBatchStatistics) -> None:
        into.compute_input.CopyFrom(_duration(self.count, self.copying_in))
        into.compute_infer.CopyFrom(_duration(self.count, self.computing))
        into.compute_output.CopyFrom(_duration(self.count, self.copying_out))


class Totals(NamedTuple):
    successes: int = 0
    failures: int = 0
    queued_ns: int = 0
    computing_ns: int = 0

    def plus(self, other: "Totals") -> "Totals":
        return Totals(*map(sum, zip(self, other, strict=True)))


class Statistics:
    def __init__(self) -> None:
        self.failures = 0
        self._lock = threading.Lock()
        self._requests = _Phases()
        self._batches: defaultdict[int, _Phases] = defaultdict(_Phases)
        self._rows = self._queued_ns = self._failed_ns = 0
        self.last_at = 0.0

    @property
    def successes(self) -> int:
        return self._requests.count

    def count_batch(self, served: Sequence[tuple[int, int]], timing: Timing) -> None:
        """``served`` has the rows of each request that succeeded, and the time that it queued."""
        size = 0
        with self._lock:
            for rows, queued_ns in served:
                size += rows
                self._queued_ns += queued_ns
            if served:
                self._rows += size
                self._requests.add(timing, len(served))
                self._batches[size].add(timing, 1)
            self.last_at = time.time()

    def count_failure(self, ns: int) -> None:
        with self._lock:
            self.failures += 1
            self._failed_ns += ns

    def totals(self) -> Totals:
        with self._lock:
            return Totals(self.successes, self.failures, self._queued_ns, self._requests.computing)

    def describe(self) -> pb.ModelStatistics:
        with self._lock:
            described = pb.ModelStatistics(
                last_inference=int(self.last_at * 1000),
                inference_count=self._rows,
                execution_count=sum(each.count for each in self._batches.values()),
            )
            done, by_request = self._requests, described.inference_stats
            total_ns = self._queued_ns + done.copying_in + done.computing + done.copying_out
            done.describe(by_request)
            by_request.success.CopyFrom(_duration(done.count, total_ns))
            by_request.queue.CopyFrom(_duration(done.count, self._queued_ns))
            by_request.fail.CopyFrom(_duration(self.failures, self._failed_ns))
            for size, batches in sorted(self._batches.items()):
                batches.describe(described.batch_stats.add(batch_size=size))
        return described


def _duration(count: int, ns: int) -> pb.StatisticDuration:
    return pb.StatisticDuration(count=count, ns=ns)
