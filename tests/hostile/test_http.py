"""Bad HTTP, and HTTP just past each limit, against a front under a cap on CPU time and memory."""

import gzip
import json
import select
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from socket import SHUT_WR

import psutil
import pytest

from outboard import wire
from outboard.errors import OutboardError
from outboard_workers.serving.http import tf_serving
from outboard_workers.serving.http.json_tensors import ModelInputs
from tests.hostile.capping import capped
from tests.hostile.limits import LIMITS
from tests.hostile.mutating import damaged_bytes, damaged_json
from tests.hostile.searching import search
from tests.serving.http import models
from tests.serving.http.client import HttpWorker, answer_on, head, is_closed, tensor
from tests.serving.http.models import INFER, NEGATE, STRINGS
from tests.support import eventually, fails, scrape

#: For each limit, a function of the worker and the limit's value that returns the refusal.
EXCESSES, SLOW = {}, {}
SOUND = [
    (INFER, {"id": "a", "inputs": [tensor([1, "NaN"], "FP32", [2], convert=True)]}),
    (INFER, {"inputs": [tensor([1])], "outputs": [{"name": "y", "parameters": {"a": 1}}]}),
    (
        INFER,
        {"inputs": [tensor([1])], "parameters": {"sequence_id": 1, "binary_data_output": True}},
    ),
    (NEGATE, {"instances": [{"x": 1}, {"x": 2.5}], "signature_name": "serving_default"}),
    (STRINGS, {"inputs": {"text": [["a", {"b64": "/w=="}]]}}),
    ("/v1/embeddings", {"model": "negate", "input": ["a"], "dimensions": 1}),
    (
        "/v1/rerank",
        {"model": "negate", "query": "a", "documents": ["b", {"text": "c"}], "top_n": 1},
    ),
    ("/v2/repository/index", {"ready": True}),
    ("/v2/repository/models/other/load", {"parameters": {"config": "{}", "file:1/a.tflite": "AA"}}),
    ("/v2/systemsharedmemory/region/r/register", {"key": "/absent", "offset": 0, "byte_size": 1}),
]
ODD = [None, True, -1, 2**64, 1e308, "", "\ud800", "a" * 2000, [], [[]], {}, {"b64": 1}, [None]]


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    folder = models.write(tmp_path_factory.mktemp("models"))
    flags = ("--models", folder, "--http-idle-seconds=2", "--metrics-listen=127.0.0.1:0")
    served = HttpWorker("tflite", *flags)
    yield served
    served.stop()


@pytest.fixture
def worker(started):
    """Afterwards it still serves, and has logged no fault of its own."""
    with capped(started.process.pid):
        yield started
        assert started.call(NEGATE, {"instances": [1]}) == {"predictions": [-1]}
    assert "Traceback" not in started.log


def past(name, table=EXCESSES):
    return lambda excess: table.setdefault(name, excess)


@past("The JSON of an HTTP request")
def long_json(worker, most):
    return worker.send("POST", NEGATE, b'{"instances": [1]}'.ljust(most + 1))


@past("Values in the JSON of an HTTP request")
def many_values(worker, most):
    return worker.send("POST", NEGATE, b'{"instances": [' + b"[]," * (most // 2) + b"[]]}")


@past("Nesting of the JSON of an HTTP request")
def deep_json(worker, most):
    assert worker.send("POST", NEGATE, b"[" * (32 << 20)).reason == "INVALID_ARGUMENT"
    return worker.send("POST", NEGATE, b'{"instances":' + b"[" * most + b"]" * most + b"}")


@past("Characters in a name or an id in JSON")
def long_id(worker, most):
    return worker.send("POST", INFER, json.dumps({"id": "a" * (most + 1), "inputs": [tensor([1])]}))


@past("Inputs, or outputs, that an HTTP request names")
def many_inputs(worker, most):
    return worker.send("POST", INFER, json.dumps({"inputs": [tensor([1])] * (most + 1)}))


@past("Texts in a request to embed or rerank")
def many_texts(worker, most):
    body = {"model": "negate", "input": [""] * (most + 1)}
    return worker.send("POST", "/v1/embeddings", json.dumps(body))


@past("Values in the JSON of an HTTP reply")
def long_reply(worker, most):
    size = 4 * (most + 1)
    text = json.dumps({"inputs": [tensor(None, "FP32", [most + 1], binary_data_size=size)]})
    body = text.encode() + bytes(size)
    return worker.send("POST", INFER, body, inference_header_content_length=len(text))


@past("The bodies of all HTTP requests in flight")
def many_large_bodies(worker, most):
    size = wire.MAX_MESSAGE_BYTES
    with ExitStack() as stack:
        connections = [stack.enter_context(worker.dial()) for _ in range(most // size + 1)]
        for connection in connections:
            connection.sendall(head(INFER, size))
        for _ in range((size >> 20) - 1):
            for connection in connections:
                connection.sendall(bytes(1 << 20))
            if refused := select.select(connections, [], [], 0)[0]:
                break
        (connection, *_) = refused or select.select(connections, [], [], 60)[0]
        assert worker.call(NEGATE, {"instances": [1]}), "a small request was kept out"
        return answer_on(connection)


def trickle(connection, pause):
    while not select.select([connection], [], [], pause)[0]:
        connection.sendall(b"a")
    return answer_on(connection)


@past("Seconds for an HTTP request's headers", SLOW)
def slow_headers(worker, most):
    with worker.dial() as connection:
        connection.sendall(head(INFER, 1)[:-4])
        return trickle(connection, most / 3.5)


@past("Seconds that an HTTP request's body may pause", SLOW)
def paused_body(worker, _):
    with worker.dial() as connection:
        connection.sendall(head(INFER, 2 << 20) + bytes(1 << 20))
        return answer_on(connection)


@past("Seconds for each MiB of an HTTP body", SLOW)
def slow_body(worker, _):
    with worker.dial() as connection:
        connection.sendall(head(INFER, 1 << 20))
        return trickle(connection, 3)


@pytest.mark.parametrize("name", EXCESSES, ids=lambda name: EXCESSES[name].__name__)
def test_past_a_limit(worker, name):
    answer = EXCESSES[name](worker, LIMITS[name].value)
    assert answer.reason == LIMITS[name].reason, answer.content[:500]
    assert any(word in answer.content for word in (b"at most", b"more than", b"too many"))


def test_slow_and_silent_clients_are_dropped(worker):
    with ThreadPoolExecutor() as threads, worker.dial() as silent, worker.dial() as idle:
        answers = {name: threads.submit(SLOW[name], worker, LIMITS[name].value) for name in SLOW}
        idle.sendall(head(NEGATE, 17) + b'{"instances":[1]}')
        assert answer_on(idle).status == 200
        assert is_closed(idle)
        assert is_closed(silent)
        for name, answer in answers.items():
            assert (answer.result().status, answer.result().reason) == (408, LIMITS[name].reason)


def test_every_limit_with_an_error_is_tried():
    stated = {name for name, row in LIMITS.items() if row.section == "HTTP" and row.reason}
    assert stated == {*EXCESSES, *SLOW}


def test_the_worst_json_within_the_limits_fits_under_the_cap(worker):
    for element in (b"[]", b"{}", b'""'):
        count = LIMITS["Values in the JSON of an HTTP request"].value // 2 - 2
        answer = worker.send("POST", NEGATE, b'{"inputs": [%s]}' % b",".join([element] * count))
        assert answer.reason == "INVALID_ARGUMENT", answer.content


def test_a_short_request_cannot_ask_for_a_long_one(worker):
    body = {"model": "negate", "query": "a" * 60_000, "documents": [""] * 16_000}
    worker.refuses("/v1/rerank", body, "paired with each document", "LIMIT_EXCEEDED", 413)
    table = ModelInputs([], 0, is_table=True)
    with capped(), fails("INVALID_ARGUMENT", "leave out too many"):
        tf_serving._columns([{str(n): 1} for n in range(100_000)], table)


def test_a_long_body_is_refused_however_it_comes(worker):
    most = wire.MAX_MESSAGE_BYTES
    with worker.dial() as connection:
        connection.sendall(head(INFER, most + 1))
        assert answer_on(connection).status == 413
    chunks = (bytes(1 << 20) for _ in range((most >> 20) + 1))
    assert worker.send("POST", INFER, chunks).status == 413
    bomb = gzip.compress(bytes(most + 1), 1)
    assert worker.send("POST", INFER, bomb, content_encoding="gzip").status == 413
    for wrong in (bomb[:99], b"plain", gzip.compress(b"{}") * 2):
        assert b"not gzip" in worker.send("POST", INFER, wrong, content_encoding="gzip").content


@pytest.mark.parametrize(
    "start",
    [
        head(INFER, 0, long="a" * (16 << 10)),
        head(INFER, 0, **{f"h{n}": "a" for n in range(100)}),
        head(INFER, 0, **{f"h{n}": "a" * 4096 for n in range(16)}),
        head(INFER, 3, transfer_encoding="chunked"),
        head(INFER, -1),
        head("/v2/é", 0),
        b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n",
    ],
    ids=["long", "many", "large", "two framings", "negative", "not ASCII", "gRPC"],
)
def test_bad_headers(worker, start):
    with worker.dial() as connection:
        connection.sendall(start)
        assert 400 <= answer_on(connection).status <= 401


def test_idle_connections_make_room_for_a_caller(worker):
    most = LIMITS["HTTP connections, past which the longest idle is closed"].value
    with ExitStack() as stack:
        files = psutil.Process().rlimit(psutil.RLIMIT_NOFILE)
        psutil.Process().rlimit(psutil.RLIMIT_NOFILE, (files[1], files[1]))
        stack.callback(psutil.Process().rlimit, psutil.RLIMIT_NOFILE, files)
        for _ in range(most + 50):
            stack.enter_context(worker.dial())
        assert worker.call(NEGATE, {"instances": [1]})
        assert scrape(worker)["outboard_http_connections",] <= most


def test_a_client_that_does_not_read_is_dropped(worker):
    size = 32 << 20
    given = tensor(None, "FP32", [size // 4], binary_data_size=size)
    text = json.dumps({"inputs": [given], "parameters": {"binary_data_output": True}}).encode()
    request = head(INFER, len(text) + size, inference_header_content_length=len(text))
    with worker.dial() as patient, worker.dial() as flooding:
        patient.sendall(request + text + bytes(size))
        with pytest.raises(ConnectionError):
            for _ in range(10_000):
                flooding.sendall(b"GET /v2/health/live HTTP/1.1\r\nhost: a\r\n\r\n" * 1000)
        eventually(lambda: not scrape(worker)["outboard_http_connections",])
        eventually(lambda: not scrape(worker)["outboard_calls_in_flight",])


def test_damaged_json(worker):
    def replaced(random, value):
        if random.random() < 0.15 or not (value and isinstance(value, dict | list)):
            return random.choice(ODD)
        at = random.choice([*value] if isinstance(value, dict) else range(len(value)))
        (changed := value.copy())[at] = replaced(random, value[at])
        return changed

    def request(random):
        path, body = random.choice(SOUND)
        body = random.choice([replaced, damaged_json])(random, body)
        content = json.dumps(body).encode()
        return path, damaged_bytes(random, content) if random.random() < 0.1 else content

    def attempt(given):
        if (answer := worker.send("POST", *given)).status != 200:
            assert answer.status < 500, answer.content
            raise OutboardError.from_reason(answer.reason, answer.content.decode())

    search(request, attempt, 1500)


def test_damaged_http(worker):
    def request(random):
        path, body = random.choice(SOUND[:5])
        content = json.dumps(body).encode()
        whole = head(path, len(content)) + content
        if random.random() < 0.5:
            chunks = b"%x\r\n%s\r\n0\r\n\r\n" % (len(content), content)
            whole = head(path, None, transfer_encoding="chunked") + chunks
        return damaged_bytes(random, whole * random.randint(1, 2))

    def attempt(given):
        with worker.dial() as connection, suppress(ConnectionError):
            connection.sendall(given)
            time.sleep(0.005)  # To leave at once would end most requests before they ran.
            connection.shutdown(SHUT_WR)
            status = connection.recv(12)[-3:]
            assert not status.startswith(b"5")
            if status != b"200":
                raise OutboardError.from_reason("INVALID_ARGUMENT", "")

    search(request, attempt, 400)
