"""What one version of a model has done since it was loaded."""

import operator
import threading
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from outboard.inference.v1 import inference_pb2 as pb
from outboard_workers.core.common.histogram import Histogram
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
    computing_ns: int = 0
    #: Of the successes: from the queue to the reply, and the part of that spent in the queue.
    latency: Histogram = Histogram()
    queue: Histogram = Histogram()

    def plus(self, other: "Totals") -> "Totals":
        return Totals(*map(operator.add, self, other))


class Statistics:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._requests = _Phases()
        self._batches: defaultdict[int, _Phases] = defaultdict(_Phases)
        self._rows = self._failures = self._failed_ns = 0
        self._latency, self._queue = Histogram(), Histogram()
        self.last_at = 0.0

    def count_batch(self, served: Sequence[tuple[int, int]], timing: Timing) -> None:
        """``served`` has the rows of each request that succeeded, and the time that it queued."""
        size, running_ns = 0, sum(timing)
        with self._lock:
            for rows, queued_ns in served:
                size += rows
                self._queue.observe(queued_ns / 1e9)
                self._latency.observe((queued_ns + running_ns) / 1e9)
            if served:
                self._rows += size
                self._requests.add(timing, len(served))
                self._batches[size].add(timing, 1)
            self.last_at = time.time()

    def count_failure(self, ns: int) -> None:
        with self._lock:
            self._failures += 1
            self._failed_ns += ns

    def totals(self) -> Totals:
        with self._lock:
            done, times = self._requests, (self._latency.copy(), self._queue.copy())
            return Totals(done.count, self._failures, done.computing, *times)

    def describe(self) -> pb.ModelStatistics:
        with self._lock:
            described = pb.ModelStatistics(
                last_inference=int(self.last_at * 1000),
                inference_count=self._rows,
                execution_count=sum(each.count for each in self._batches.values()),
            )
            done, by_request = self._requests, described.inference_stats
            queued_ns = round(self._queue.seconds * 1e9)
            total_ns = queued_ns + done.copying_in + done.computing + done.copying_out
            done.describe(by_request)
            by_request.success.CopyFrom(_duration(done.count, total_ns))
            by_request.queue.CopyFrom(_duration(done.count, queued_ns))
            by_request.fail.CopyFrom(_duration(self._failures, self._failed_ns))
            for size, batches in sorted(self._batches.items()):
                batches.describe(described.batch_stats.add(batch_size=size))
        return described


def _duration(count: int, ns: int) -> pb.StatisticDuration:
    return pb.StatisticDuration(count=count, ns=ns)
