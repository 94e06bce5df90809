"""Metrics, logs and traces."""

import json
import os
import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from unittest import mock
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import numpy as np
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.trace import TracerProvider

import outboard
from outboard.inference.v1.inference_pb2 import ModelInferRequest
from outboard.v1 import handle_pb2, tensor_pb2
from outboard_workers.core.front import tracing
from outboard_workers.core.front.telemetry import Call
from tests.hostile.packing import packed
from tests.hostile.samples import chain_of_nodes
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


def test_native_output_becomes_json_lines(serve):
    worker = serve("tflite", "--log-format", "json", env={"GRPC_VERBOSITY": "debug"})
    with worker.connect() as ob:
        ob.tflite.load(packed(chain_of_nodes(1))).run([1])  # It announces XNNPACK.
        pid = ob.tflite.info().lease_pid
        with Path(f"/proc/{pid}/fd/1").open("wb", buffering=0) as stdout:
            stdout.write(b"half a line, ")
            with fails("INVALID_MODEL"):
                ob.tflite.load(b"not a model")
            stdout.write(b"and \xff the rest\n")
        os.kill(pid, signal.SIGSEGV)
        worker.logged("(Fatal Python error)")
    worker.process.terminate()
    worker.process.wait()
    entries = [json.loads(line) for line in worker.log.splitlines()]
    native = [entry["message"] for entry in entries if entry.get("stderr") == "runtime"]
    assert "half a line, and \\xff the rest" in native
    assert any("XNNPACK" in message for message in native)
    assert any(entry.get("stderr") == "front" for entry in entries)
    assert any(entry.get("reason") == "INVALID_MODEL" for entry in entries)


@pytest.fixture
def collector():
    """What an OTLP endpoint, which the environment names, receives."""
    received = []

    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            received.extend(ExportTraceServiceRequest.FromString(body).resource_spans)
            self.send_response(200)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Collector) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        with mock.patch.dict(os.environ, OTEL_EXPORTER_OTLP_ENDPOINT=endpoint, no_proxy="*"):
            yield received
        server.shutdown()


def test_a_span_continues_the_callers_trace_despite_unusable_variables(serve, collector):
    unusable = {
        "OTEL_PROPAGATORS": "tracecontext, b3",
        "OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT": "many",
        "OTEL_BSP_SCHEDULE_DELAY": "-1",
        "OTEL_EXPORTER_OTLP_PROTOCOL": "http/json",
    }
    worker = serve("tflite", env=unusable)
    tracer = TracerProvider().get_tracer("application")
    with worker.connect() as ob, tracer.start_as_current_span("checkout") as span:
        with fails("INVALID_MODEL"):
            ob.tflite.load(b"not a model")
        caller = span.get_span_context()
    worker.process.terminate()  # What is left is sent on the way out.
    worker.process.wait()
    spans = [span for each in collector for scope in each.scope_spans for span in scope.spans]
    (load,) = (each for each in spans if each.name == "outboard.tflite.v1.TfLiteService/LoadModel")
    assert int.from_bytes(load.trace_id) == caller.trace_id
    assert int.from_bytes(load.parent_span_id) == caller.span_id
    assert load.status.message == "INVALID_MODEL"
    assert f"trace_id={caller.trace_id:032x}" in worker.log
    assert all(re.search(f"{name}.* is ignored", worker.log) for name in unusable)


@pytest.mark.parametrize(
    ("variables", "service"),
    [
        ({}, "outboard-caffe"),
        ({"TRACES_EXPORTER": "none"}, None),
        ({"TRACES_EXPORTER": "zipkin"}, None),
        ({"TRACES_EXPORTER": "console,OTLP"}, "outboard-caffe"),
        ({"TRACES_EXPORTER": "", "SERVICE_NAME": "", "TRACES_SAMPLER": ""}, "outboard-caffe"),
        ({"SDK_DISABLED": "TRUE"}, None),
        ({"TRACES_SAMPLER": "always_off"}, None),
        ({"TRACES_SAMPLER": "traceidratio", "TRACES_SAMPLER_ARG": "7"}, "outboard-caffe"),
        ({"RESOURCE_ATTRIBUTES": "service.name=shop"}, "shop"),
        ({"RESOURCE_ATTRIBUTES": "service.name=shop", "SERVICE_NAME": "till"}, "till"),
        ({"BSP_MAX_QUEUE_SIZE": "100", "EXPORTER_OTLP_COMPRESSION": "zstd"}, "outboard-caffe"),
    ],
)
def test_standard_variables_decide_what_is_exported(collector, variables, service):
    os.environ.update({f"OTEL_{name}": value for name, value in variables.items()})
    if traces := tracing.start("caffe"):
        traces.observe(Call("/a.B/C", SimpleNamespace(invocation_metadata=tuple), 0))
        traces.close()
    attributes = [attribute for each in collector for attribute in each.resource.attributes]
    names = [each.value.string_value for each in attributes if each.key == "service.name"]
    assert names == ([service] if service else [])


def test_a_failure_is_logged_and_counted_under_its_model(serve, tmp_path):
    (tokens := tmp_path / "tokens.toml").write_text(
        '[[tokens]]\nname = "shop"\ntoken = "the-secret-of-the-shop"\nrole = "user"\n'
    )
    (models := tmp_path / "models").mkdir()
    (models / "chain.tflite").write_bytes(packed(chain_of_nodes(1)))
    listeners = ("--metrics-listen=127.0.0.1:0", "--http-listen=127.0.0.1:0")
    flags = ("--log-format=json", "--models", models, "--tokens", tokens, *listeners)
    worker = serve("tflite", *flags, token="sesame")
    bearer = {"authorization": "Bearer the-secret-of-the-shop"}
    with outboard.connect(tflite=worker.address, token="the-secret-of-the-shop") as ob:
        for _ in range(3):
            ob.tflite.published("chain").run([1])
        with fails("INVALID_ARGUMENT") as caught:
            ob.tflite.published("chain").run({"unknown": [1]})
        assert caught.value.metadata == {"model": "chain", "version": "1"}
        with fails("MODEL_NOT_FOUND"):
            ob.tflite.published("chain").rollback(7)
        with fails("INVALID_MODEL"):
            ob.tflite.load(b"not a model")
        (lease,) = ob.tflite.leases()
    with Raw(worker.address, **bearer) as raw:
        path = "/inference.GRPCInferenceService/ModelStreamInfer"
        request = ModelInferRequest(
            model_name="chain", parameters={"timeout": {"int64_param": 5}}
        ).SerializeToString()
        assert list(raw.channel.stream_stream(path)(iter([request]), metadata=raw.metadata()))
    url = worker.logged(r'HTTP is at ([^"]+)')
    with pytest.raises(HTTPError) as refusal:
        urlopen(Request(f"{url}/v1/models/chain:predict", b'{"instances": [[1, 2]]}', bearer))
    refusal.value.close()

    worker.logged("(HTTP/Predict)")
    assert worker.log.count("parameter 'timeout' means nothing") == 1
    entries = [json.loads(line) for line in worker.log.splitlines() if '"reason"' in line]
    keys = ("model", "version", "lease", "reason")
    assert {each["method"].partition("/")[2]: tuple(map(each.get, keys)) for each in entries} == {
        "ModelInfer": ("chain", "1", None, "INVALID_ARGUMENT"),
        "ModelStreamInfer": ("chain", "1", None, "INVALID_ARGUMENT"),
        "Predict": ("chain", "1", None, "INVALID_ARGUMENT"),
        "RollBackModel": ("chain", "7", None, "MODEL_NOT_FOUND"),
        "LoadModel": (None, None, lease.label, "INVALID_MODEL"),
    }
    assert {(each["caller"], each["client"][:10]) for each in entries} == {("shop", "127.0.0.1:")}
    assert (lease.owner, lease.client[:10]) == ("shop", "127.0.0.1:")
    now = scrape(worker)
    assert now["outboard_model_requests_total", "chain", "failure"] == 3
    assert now["outboard_model_request_seconds_bucket", "+Inf", "chain"] == 3
    assert now["outboard_model_queue_seconds_count", "chain"] == 3
    queued, whole = (now[f"outboard_model_{n}_seconds_sum", "chain"] for n in ("queue", "request"))
    assert 0 < queued < whole
    assert now["outboard_store_request_seconds_count", "read"] > 0
    assert (now["outboard_store_up",], now["outboard_store_failures_total", "read"]) == (1, 0)
