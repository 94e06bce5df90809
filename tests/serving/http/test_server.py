"""What HTTP shares with gRPC: TLS, traces, and the rules for a worker with no token."""

import json
import ssl
from contextlib import closing
from http.client import HTTPSConnection
from pathlib import Path

import pytest

from outboard.v1.worker_pb2 import GetStatusRequest
from tests.core.front.test_telemetry import collector  # noqa: F401
from tests.network import issue_certificate
from tests.serving.http import models
from tests.serving.http.client import HttpWorker
from tests.serving.http.models import NEGATE, STRINGS
from tests.support import Raw, cli


@pytest.fixture
def serve_http():
    started = []

    def start(*flags, **options):
        started.append(HttpWorker("tflite", *flags, **options))
        return started[-1]

    yield start
    for each in started:
        each.stop()


def test_a_worker_without_http_does_not_load_the_server(workers):
    with Raw(workers.addresses["tflite"]) as raw:
        libraries = Path(f"/proc/{raw.call(GetStatusRequest()).front_pid}/maps").read_text()
    assert "cygrpc" in libraries
    assert not any(name in libraries for name in ("uvloop", "zttp"))


@pytest.mark.large
def test_mistakes_in_the_flags(serve_http, tmp_path):
    def refusal(*flags):
        (line,) = cli("serve", "tflite", *flags, status=1).stderr.splitlines()
        return line

    assert "needs a token" in refusal(f"--listen=unix:{tmp_path}/s", "--http-listen=127.0.0.1:0")
    usual = ("--no-token", "--listen=127.0.0.1:0")
    assert "--http-listen takes HOST:PORT" in refusal(*usual, "--http-listen=8000")
    taken = f"127.0.0.1:{serve_http().port}"
    assert f"cannot listen on {taken}" in refusal(*usual, f"--http-listen={taken}")


@pytest.mark.large
def test_mutual_tls(serve_http, tmp_path):
    cert, key = issue_certificate(tmp_path, "worker")
    client, stranger = issue_certificate(tmp_path, "client"), issue_certificate(tmp_path, "other")
    worker = serve_http("--tls-cert", cert, "--tls-key", key, "--tls-client-ca", client[0])
    assert worker.url.startswith("https://")

    def status(identity, token="sesame"):
        context = ssl.create_default_context(cafile=cert)
        if identity:
            context.load_cert_chain(*identity)
        with closing(HTTPSConnection("127.0.0.1", worker.port, context=context)) as connection:
            connection.request("GET", "/v2", headers={"authorization": f"bearer {token}"})
            return connection.getresponse().status

    assert (status(client), status(client, "guess")) == (200, 401)
    for wrong in (
        lambda: status(None),
        lambda: status(stranger),
        lambda: worker.send("GET", "/v2"),
    ):
        with pytest.raises((ssl.SSLError, ConnectionError)):
            wrong()
    assert "Traceback" not in worker.log


@pytest.mark.large
def test_a_span_continues_the_callers_trace(serve_http, collector):  # noqa: F811
    worker, trace, parent = serve_http(), "12" * 16, "34" * 8
    worker.send("POST", NEGATE, "{}", traceparent=f"00-{trace}-{parent}-01")
    worker.logged(f"(trace_id={trace})")
    worker.process.terminate()  # What is left is sent on the way out.
    worker.process.wait()
    (span,) = (span for each in collector for scope in each.scope_spans for span in scope.spans)
    assert span.name == "POST /v1/models/{name}:predict"
    assert (span.trace_id.hex(), span.parent_span_id.hex()) == (trace, parent)
    assert span.status.message == "MODEL_NOT_FOUND"


def test_with_no_token_curl_gets_in_and_a_web_page_does_not(serve_http, tmp_path):
    worker = serve_http("--models", models.write(tmp_path), token=None)
    texts = ["é", {"b64": "/wA="}]
    form = {"content_type": "application/x-www-form-urlencoded", "token": None}
    assert worker.call(STRINGS, {"instances": texts}, **form) == {"predictions": texts}
    encoded = {"name": "text", "data": ["/wA="], "parameters": {"content_type": "base64"}}
    (output,) = worker.call("/v2/models/strings/infer", {"inputs": [encoded]})["outputs"]
    assert output["data"] == texts[1:]
    simple = {"origin": "http://page.test", "content_type": "text/plain"}
    assert worker.send("POST", NEGATE, json.dumps({"instances": [1]}), **simple).status == 403
    assert worker.send("GET", "/v2/models/negate", host=f"page.test:{worker.port}").status == 403
    assert worker.call("/v2/models/negate/stats")["model_stats"][0]["inference_count"] == 0
