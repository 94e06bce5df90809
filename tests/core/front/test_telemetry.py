"""Metrics, logs and traces."""

import json
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.trace import TracerProvider

from outboard.v1 import handle_pb2, tensor_pb2
from tests.support import Raw, eventually, fails, refused, scrape


def test_metrics_follow_calls_leases_bytes_and_crashes(serve):
    worker = serve("tflite", "--metrics-listen", "127.0.0.1:0", "--max-leases", 5)
    with worker.connect() as ob:
        tensor = ob.tflite.tensor(np.zeros(4 << 20, "uint8"))
        tensor.numpy()
        with fails("INVALID_MODEL"):
            ob.tflite.load(b"not a model")
        now = scrape(worker)
        assert now["outboard_calls_total", "OK", "TransferService/Upload"] == 1
        assert now["outboard_calls_total", "INVALID_ARGUMENT", "TfLiteService/LoadModel"] == 1
        assert now["outboard_call_seconds_count", "LeaseService/OpenLease"] == 1
        assert 4 << 20 < now["outboard_received_bytes_total",] < 5 << 20
        assert 4 << 20 < eventually(lambda: scrape(worker)["outboard_sent_bytes_total",]) < 5 << 20
        assert (now["outboard_leases",], now["outboard_max_leases",]) == (1, 5)
        assert now["outboard_lease_physical_bytes",] > 4 << 20
        assert (now["outboard_crashes_total",], now["outboard_draining",]) == (0, 0)

        os.kill(pid := ob.tflite.info().lease_pid, signal.SIGSTOP)
        with ThreadPoolExecutor() as threads, fails("RUNTIME_CRASHED"):
            stuck = threads.submit(tensor.numpy)
            eventually(lambda: scrape(worker)["outboard_calls_in_flight",] == 1)
            os.kill(pid, signal.SIGKILL)
            stuck.result()
        now = scrape(worker)
        assert (now["outboard_crashes_total",], now["outboard_leases",]) == (1, 0)


def test_no_label_comes_from_a_caller(serve):
    worker = serve("tflite", "--metrics-listen", "127.0.0.1:0")
    with Raw(worker.address) as raw, worker.connect() as ob:
        for number in range(3):
            with refused("UNSUPPORTED"):
                raw.channel.unary_unary(f"/invented.Service/Method{number}")(b"")
            with fails("MODEL_NOT_FOUND"):
                ob.tflite.published(f"invented{number}").run(np.zeros(1))
    now = scrape(worker)
    assert now["outboard_calls_total", "UNIMPLEMENTED", "refused"] == 3
    assert "invented" not in repr(now)


def test_json_logs_have_request_ids_and_no_secret_or_tensor(serve):
    worker = serve("tflite", "--log-format", "json", "--log-calls", "all", token="sesame")
    unconvertible = {"dtype": "DATA_TYPE_INT8", "numbers": [31337]}
    with Raw(worker.address, authorization="Bearer sesame").open() as raw:
        raw.headers["x-request-id"] = "order-66"
        with refused("INVALID_ARGUMENT") as caught:
            raw.call(tensor_pb2.CreateTensorRequest(copy_of=unconvertible))
        assert dict(caught.value.trailing_metadata())["x-request-id"] == "order-66"
        raw.headers["x-request-id"] = 'forged" level=ERROR'
        with refused("HANDLE_UNKNOWN") as caught:
            raw.call(handle_pb2.RetainRequest(handle={"id": 1}))
        generated = dict(caught.value.trailing_metadata())["x-request-id"]
    entries = [json.loads(line) for line in worker.log.splitlines()]
    calls = {entry["method"]: entry for entry in entries if "method" in entry}
    assert calls["LeaseService/OpenLease"]["code"] == "OK"
    assert calls["TensorService/CreateTensor"]["request_id"] == "order-66"
    assert calls["HandleService/Retain"]["request_id"] == generated
    assert calls["HandleService/Retain"]["reason"] == "HANDLE_UNKNOWN"
    words = json.dumps([{**entry, "pid": 0, "seconds": 0} for entry in entries])
    for secret in ("sesame", raw.grant.lease_id, "31337", "forged"):
        assert secret not in words


def test_a_span_continues_the_callers_trace(serve):
    spans = []

    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
                spans.extend(span for scope in resource.scope_spans for span in scope.spans)
            self.send_response(200)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Collector) as collector:
        threading.Thread(target=collector.serve_forever, daemon=True).start()
        endpoint = f"http://127.0.0.1:{collector.server_port}"
        worker = serve("tflite", env={"OTEL_EXPORTER_OTLP_ENDPOINT": endpoint, "no_proxy": "*"})
        tracer = TracerProvider().get_tracer("application")
        with worker.connect() as ob, tracer.start_as_current_span("checkout") as span:
            with fails("INVALID_MODEL"):
                ob.tflite.load(b"not a model")
            caller = span.get_span_context()
        worker.process.terminate()  # What is left is sent on the way out.
        worker.process.wait()
        collector.shutdown()
    (load,) = (each for each in spans if each.name == "outboard.tflite.v1.TfLiteService/LoadModel")
    assert int.from_bytes(load.trace_id) == caller.trace_id
    assert int.from_bytes(load.parent_span_id) == caller.span_id
    assert load.status.message == "INVALID_MODEL"
    assert f"trace_id={caller.trace_id:032x}" in worker.log
