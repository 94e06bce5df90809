"""An OpenTelemetry span for each call, under the caller's, as the OTEL_* variables say.

A platform may set those for every container, so one that cannot be used is only a warning. The SDK
is an extra, and reads some of them as it is imported, so it is imported late.
"""

import logging
import os
import sys
import threading
import time
from collections.abc import Sequence
from importlib.metadata import entry_points
from typing import TYPE_CHECKING

from outboard import __version__
from outboard_workers.core.front.telemetry import Call

if TYPE_CHECKING:
    from opentelemetry.propagators.textmap import TextMapPropagator
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SpanExporter

log = logging.getLogger(__name__)

#: So that a collector that is down does not hold up the worker's exit.
_FLUSH_SECONDS = 3
_USUAL_BATCH_SIZE = 512


def start(worker: str) -> "Tracing | None":
    """None if no traces are wanted, or none can be sent."""
    for name in [name for name in _variables() if not os.environ[name].strip()]:
        del os.environ[name]  # The specification says that it counts as unset.
    has_endpoint = any(os.getenv(f"OTEL_EXPORTER_OTLP_{each}ENDPOINT") for each in ("", "TRACES_"))
    exporters = _choices("OTEL_TRACES_EXPORTER", ("otlp", "console", "none"))
    if has_endpoint and "OTEL_TRACES_EXPORTER" not in os.environ:
        exporters = ["otlp"]
    disabled = os.getenv("OTEL_SDK_DISABLED", "").strip().lower() == "true"
    if disabled or not exporters or "none" in exporters:
        return None
    try:
        return Tracing(worker, exporters)
    except ImportError:
        log.warning("no traces will be sent; pip install 'outboard[otel]'")
        return None
    except Exception:  # The SDK refuses a bad value with whatever its parser raises.
        _drop_unusable_variables(worker, exporters)
        return Tracing(worker, exporters)


class Tracing:
    def __init__(self, worker: str, exporters: Sequence[str]) -> None:
        self._provider = _provider(worker, exporters)
        self._tracer = self._provider.get_tracer("outboard", __version__)
        self._propagator = _propagator()

    def observe(self, call: Call) -> None:
        from opentelemetry import trace

        now = time.time_ns()
        name, attributes = _described(call)
        span = self._tracer.start_span(
            name,
            self._propagator.extract(dict(call.context.invocation_metadata())),
            trace.SpanKind.SERVER,
            attributes,
            start_time=now - int(call.seconds * 1e9),
        )
        if call.reason:
            span.set_status(trace.StatusCode.ERROR, call.reason)
        call.trace_id = trace.format_trace_id(span.get_span_context().trace_id)
        span.end(now)

    def close(self) -> None:
        flushing = threading.Thread(target=self._provider.shutdown, daemon=True)
        flushing.start()
        flushing.join(_FLUSH_SECONDS)


def _described(call: Call) -> tuple[str, dict[str, str | int]]:
    """A span's name and attributes, by OpenTelemetry's conventions for the protocol."""
    if http := call.http:
        return f"{http.method} {http.route}".strip(), {
            "http.request.method": http.method,
            "http.response.status_code": http.status,
            **({"http.route": http.route} if http.route else {}),
        }
    service, _, method = call.path.lstrip("/").partition("/")
    return call.path.lstrip("/"), {
        "rpc.system": "grpc",
        "rpc.service": service,
        "rpc.method": method,
        "rpc.grpc.status_code": call.code.value[0],
    }


def _provider(worker: str, exporters: Sequence[str]) -> "TracerProvider":
    from opentelemetry.sdk.resources import OTELResourceDetector, Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    ours = Resource.create({"service.name": f"outboard-{worker}", "service.version": __version__})
    resource = ours.merge(OTELResourceDetector().detect())
    provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    # The SDK refuses a queue that is shorter than its usual batch.
    if (queue := os.getenv("OTEL_BSP_MAX_QUEUE_SIZE", "")).isdecimal() and int(queue):
        batch = min(int(queue), _USUAL_BATCH_SIZE)
        os.environ.setdefault("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", str(batch))
    for name in exporters:
        provider.add_span_processor(BatchSpanProcessor(_exporter(name)))
    return provider


def _exporter(name: str) -> "SpanExporter":
    if name == "console":
        from opentelemetry.sdk.trace.export import ConsoleSpanExporter

        return ConsoleSpanExporter(out=sys.stderr, formatter=lambda span: f"{span.to_json(None)}\n")
    protocols = (
        _choices(f"OTEL_EXPORTER_OTLP_{each}PROTOCOL", ("grpc", "http/protobuf"))
        for each in ("TRACES_", "")
    )
    if next(filter(None, protocols), None) == ["grpc"]:
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

        return over_grpc.OTLPSpanExporter()
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

    return over_http.OTLPSpanExporter()


def _propagator() -> "TextMapPropagator":
    """Not the SDK's global one, which cannot be imported if it names a package that is missing."""
    from opentelemetry.propagators.composite import CompositePropagator

    installed = entry_points(group="opentelemetry_propagator")
    names = _choices("OTEL_PROPAGATORS", (*sorted(installed.names), "none")) or ["tracecontext"]
    return CompositePropagator([] if "none" in names else [installed[n].load()() for n in names])


def _choices(variable: str, known: Sequence[str]) -> list[str]:
    """Those of its comma-separated values that are known."""
    names = dict.fromkeys(name.strip().lower() for name in os.getenv(variable, "").split(","))
    for name in names:
        if name and name not in known:
            log.warning("%s: %s is ignored; the choices are %s", variable, name, ", ".join(known))
    return [name for name in names if name in known]


def _drop_unusable_variables(worker: str, exporters: Sequence[str]) -> None:
    """The SDK's errors seldom name the variable, so try them one by one."""
    # The protocol and the endpoint decide which of the others are read.
    names = sorted(_variables(), key=lambda name: not name.endswith(("PROTOCOL", "ENDPOINT")))
    for name, value in [(name, os.environ.pop(name)) for name in names]:
        os.environ[name] = value
        try:
            _provider(worker, exporters).shutdown()
        except Exception as error:
            del os.environ[name]
            log.warning("%s is ignored: %s", name, error)


def _variables() -> list[str]:
    return sorted(name for name in os.environ if name.startswith("OTEL_"))
