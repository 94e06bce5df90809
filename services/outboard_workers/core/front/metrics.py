"""Prometheus metrics. No label takes a value from a request, so their number is bounded."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import Literal

import prometheus_client as prometheus
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from outboard.errors import WorkerUnavailableError
from outboard_workers.core.common.histogram import BOUNDS, Histogram
from outboard_workers.core.front.listener import split_address
from outboard_workers.core.front.telemetry import Call


@dataclass(frozen=True)
class Reading:
    """A value that is read when Prometheus asks. A counter's name gains "_total"."""

    name: str
    meaning: str
    #: A number, or a value for each set of labels.
    value: float | Iterable[tuple[Mapping[str, str], float | Histogram]]
    kind: Literal["gauge", "counter", "histogram"] = "gauge"


class Metrics(Collector):
    def __init__(self, worker: str, read: Callable[[], Iterable[Reading]]) -> None:
        self._worker = worker
        self._read = read
        self._registry = registry = prometheus.CollectorRegistry()
        registry.register(self)
        prometheus.ProcessCollector(registry=registry)
        prometheus.disable_created_metrics()  # type: ignore[no-untyped-call]

        def counter(name: str, meaning: str, *labels: str) -> prometheus.Counter:
            return prometheus.Counter(name, meaning, ("worker", *labels), registry=registry)

        self._calls = counter("outboard_calls", "Finished calls.", "method", "code")
        self._received = counter("outboard_received_bytes", "Bytes of requests.").labels(worker)
        self._sent = counter("outboard_sent_bytes", "Bytes of responses.").labels(worker)
        self._seconds = prometheus.Histogram(
            "outboard_call_seconds",
            "The time that calls took in the worker, waiting included.",
            ("worker", "method"),
            registry=registry,
            buckets=BOUNDS,
        )

    def serve(self, address: str) -> Callable[[], None]:
        """Returns the function that stops it."""
        host, port = split_address(address, "--metrics-listen")
        try:
            server, _ = prometheus.start_http_server(port, host.strip("[]"), self._registry)
        except OSError as error:
            raise WorkerUnavailableError(f"cannot listen on {address}: {error.strerror}") from None
        self.address = f"{host}:{server.server_port}"
        return server.shutdown

    def observe(self, call: Call) -> None:
        self._calls.labels(self._worker, call.method, call.code.name).inc()
        self._seconds.labels(self._worker, call.method).observe(call.seconds)
        self._received.inc(call.received)
        self._sent.inc(call.sent)

    def collect(self) -> Iterator[Metric]:
        for reading in self._read():
            metric = Metric(f"outboard_{reading.name}", reading.meaning, reading.kind)
            name = metric.name + ("_total" if reading.kind == "counter" else "")
            value = reading.value
            for own, each in value if isinstance(value, Iterable) else [({}, value)]:
                labels = {"worker": self._worker, **own}
                if isinstance(each, Histogram):
                    _add_histogram(metric, labels, each)
                else:
                    metric.add_sample(name, labels, each)
            yield metric


def _add_histogram(metric: Metric, labels: dict[str, str], histogram: Histogram) -> None:
    for bound, count in zip((*BOUNDS, math.inf), accumulate(histogram.counts), strict=True):
        at_most = floatToGoString(bound)  # type: ignore[no-untyped-call]
        metric.add_sample(f"{metric.name}_bucket", {**labels, "le": at_most}, count)
    metric.add_sample(f"{metric.name}_count", labels, sum(histogram.counts))
    metric.add_sample(f"{metric.name}_sum", labels, histogram.seconds)
