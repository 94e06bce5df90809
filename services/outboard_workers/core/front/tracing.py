"""An OpenTelemetry span for each call, under the caller's. Imported only when traces are wanted."""

import os
import time

from opentelemetry import propagate, trace
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter

from outboard import __version__
from outboard_workers.core.front.telemetry import Call

_EXPORT_SECONDS = 2


class Tracing:
    def __init__(self, worker: str) -> None:
        name = os.getenv("OTEL_SERVICE_NAME") or f"outboard-{worker}"
        resource = Resource.create({"service.name": name, "service.version": __version__})
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(_exporter()))
        self._tracer = self._provider.get_tracer("outboard", __version__)

    def observe(self, call: Call) -> None:
        now = time.time_ns()
        service, _, method = call.path.lstrip("/").partition("/")
        span = self._tracer.start_span(
            call.path.lstrip("/"),
            propagate.extract(dict(call.context.invocation_metadata())),
            trace.SpanKind.SERVER,
            {
                "rpc.system": "grpc",
                "rpc.service": service,
                "rpc.method": method,
                "rpc.grpc.status_code": call.code.value[0],
            },
            start_time=now - int(call.seconds * 1e9),
        )
        if call.reason:
            span.set_status(trace.StatusCode.ERROR, call.reason)
        call.trace_id = trace.format_trace_id(span.get_span_context().trace_id)
        span.end(now)

    def close(self) -> None:
        self._provider.shutdown()


def _exporter() -> SpanExporter:
    # A short timeout, so that a collector that is down does not hold up the worker's exit.
    timeout = None if os.getenv("OTEL_EXPORTER_OTLP_TIMEOUT") else _EXPORT_SECONDS
    protocol = os.getenv("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL")
    if (protocol or os.getenv("OTEL_EXPORTER_OTLP_PROTOCOL")) == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

        return over_grpc.OTLPSpanExporter(timeout=timeout)
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

    return over_http.OTLPSpanExporter(timeout=timeout)
