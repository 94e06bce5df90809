"""Prometheus metrics. No label takes a value from a request, so their number is bounded."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

import prometheus_client as prometheus
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector

from outboard.errors import WorkerUnavailableError
from outboard_workers.core.front.listener import split_address
from outboard_workers.core.front.telemetry import Call

_BUCKETS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60, 600)


@dataclass(frozen=True)
class Reading:
    """A value that is read when Prometheus asks. A counter's name gains "_total"."""

    name: str
    meaning: str
    #: A number, or one for each set of labels.
    value: float | Iterable[tuple[Mapping[str, str], float]]
    kind: Literal["gauge", "counter"] = "gauge"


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
            buckets=_BUCKETS,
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
            for labels, number in value if isinstance(value, Iterable) else [({}, value)]:
                metric.add_sample(name, {"worker": self._worker, **labels}, number)
            yield metric
