"""Named tokens on a running worker: leases, limits, revocation, and what its processes can read."""

import queue
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import grpc
import psutil
import pytest

from outboard.inference.v1 import inference_pb2 as pb
from outboard.v1.handle_pb2 import GetMemoryStatsRequest
from outboard.v1.lease_pb2 import CloseLeaseRequest, HeartbeatRequest, OpenLeaseRequest
from outboard.v1.worker_pb2 import GetInfoRequest
from outboard.wire import WORKERS
from outboard.wire.methods import methods_in
from outboard_workers.core.front.identity import Role
from outboard_workers.serving.http.routes import ROUTES
from tests.hostile.rpcs.descriptors import methods_of
from tests.serving.http.client import TOKEN, VISITOR
from tests.support import eventually, is_gone, refused, scrape
from tests.teams import TeamsWorker

SECRETS = {"AWS_SECRET_ACCESS_KEY": "of-the-store", "SEARCH_TOKEN": "key-of-search"}
ENTRIES = {
    **{name: {} for name in ("search", "gone", "rotated", "demoted", "moved")},
    "small": {"max_leases": 1, "max_requests": 1},
}


@pytest.fixture(scope="module")
def worker(tmp_path_factory):
    folder = tmp_path_factory.mktemp("teams")
    flags = ("--metrics-listen=127.0.0.1:0",)
    environment = {**SECRETS, "OUTBOARD_DEBUGGABLE": "0"}
    yield (worker := TeamsWorker("tflite", folder, *flags, entries=ENTRIES, env=environment))
    worker.stop()


@contextmanager
def inference_stream(raw):
    """Gives a function that sends a request on it, and the call. It has had one answer."""
    requests = queue.SimpleQueue()
    path = "/inference.GRPCInferenceService/ModelStreamInfer"
    call = raw.channel.stream_stream(path)(iter(requests.get, None), metadata=raw.metadata())

    def ask(model=""):
        requests.put(pb.ModelInferRequest(model_name=model).SerializeToString())
        return pb.ModelStreamInferResponse.FromString(next(call)).error_message

    try:
        ask()
        yield ask, call
    finally:
        requests.put(None)
        call.cancel()


def test_every_method_declares_a_role_and_http_agrees():
    for name in WORKERS:
        assert not [method.path for method in methods_of(name).values() if not method.role]
    roles = {method.name: method.role for method in methods_in(pb.DESCRIPTOR)}
    for route in ROUTES:
        assert route.is_probe or route.role == roles.get(route.operation, Role.INFERENCE)


def test_every_route_with_every_role(worker):
    tokens = {"": Role.STRANGER, VISITOR: Role.INFERENCE, "key-of-search": Role.USER}
    for route in ROUTES:
        path = route.path.format(name="search-absent", version=1)
        for token, role in (*tokens.items(), (TOKEN, Role.ADMIN)):
            status = worker.send(route.method, path, token=token).status
            expected = [] if role >= route.role else [403 if role else 401]
            assert [status] * (status in (401, 403)) == expected, (route.pattern, role)


def test_a_lease_is_its_own_tokens_alone(worker):
    key = b"the same for both teams"
    with worker.raw("search").open(idempotency_key=key) as own:
        with worker.raw("moved").open(idempotency_key=key) as other:
            assert other.grant.lease_id != own.grant.lease_id
        with worker.raw("moved") as other:
            other.headers["outboard-lease"] = own.grant.lease_id
            for request in (HeartbeatRequest(), GetMemoryStatsRequest()):
                with refused("LEASE_UNKNOWN"):
                    other.call(request)
            other.call(CloseLeaseRequest())
        own.call(GetMemoryStatsRequest())


def test_limits_bind_one_team_and_spare_its_heartbeats(worker):
    with worker.raw("small").open() as small, worker.raw("search").open() as other:
        with refused("TOO_MANY_LEASES", "'small' may hold 1"):
            small.call(OpenLeaseRequest())
        with inference_stream(small):
            with refused("WORKER_BUSY", "max_requests of 1"):
                small.call(GetMemoryStatsRequest())
            assert worker.send("GET", "/v2", token="key-of-small").reason == "WORKER_BUSY"
            small.call(HeartbeatRequest())
            other.call(GetMemoryStatsRequest())
        eventually(lambda: worker.send("GET", "/v2", token="key-of-small").status == 200)
        small.call(CloseLeaseRequest())
        small.open()


def test_revoking_ends_leases_and_streams_and_other_changes_do_not(worker):
    names = ("gone", "rotated", "demoted", "moved")
    gone, rotated, demoted, moved = raws = [worker.raw(name).open() for name in names]
    pids = [raw.call(GetInfoRequest()).lease_pid for raw in raws]
    with inference_stream(gone) as (_, idle), inference_stream(moved) as (ask, _):
        assert "MODEL_NOT_FOUND" in ask("moved-a")
        worker.change_tokens(
            gone=None,
            rotated={"token": "fresh"},
            demoted={"role": "inference"},
            moved={"prefix": "elsewhere-", "max_leases": 5},
        )
        assert "PERMISSION_DENIED" in ask("moved-a")
        assert idle.exception(timeout=60).code() == grpc.StatusCode.CANCELLED
    eventually(lambda: all(map(is_gone, pids[:3])))
    for raw, reason in zip(raws, (*["UNAUTHENTICATED"] * 2, "PERMISSION_DENIED"), strict=False):
        with refused(reason):
            raw.call(HeartbeatRequest())
    assert worker.send("GET", "/v2", token="key-of-gone").status == 401
    assert demoted.call(pb.ServerLiveRequest()).live
    rotated.headers["authorization"] = "Bearer fresh"
    with refused("LEASE_CLOSED", "was revoked"):
        rotated.call(GetMemoryStatsRequest())
    assert moved.call(GetInfoRequest()).lease_pid == pids[3]
    for raw in raws:
        raw.__exit__()


def test_a_broken_file_is_reported_and_changes_nothing(worker):
    with worker.raw("search").open() as raw:
        worker.tokens.write_text('[[tokens]]\ntoken = "key-of-search')
        assert worker.logged(r"ERROR tflite: cannot use (\S+): .*keeping the last good")
        assert scrape(worker)["outboard_reload_failed", "tokens"] == 1
        raw.call(GetMemoryStatsRequest())
    worker.change_tokens()
    assert scrape(worker)["outboard_reload_failed", "tokens"] == 0
    assert "key-of" not in worker.log


#: As root, it first becomes what a runtime process is.
READER = """
import sys
from outboard_workers.core.runtime.capabilities import drop_capabilities
drop_capabilities()
for path in sys.argv[1:]:
    try:
        open(path, "rb").close()
        print("open")
    except PermissionError:
        print("closed")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_runtime_has_no_secret_and_cannot_read_the_fronts(worker):
    with worker.raw("search").open() as raw:
        lease, front = psutil.Process(raw.call(GetInfoRequest()).lease_pid), worker.process.pid
        for process in (lease, lease.parent()):
            assert not {TOKEN, VISITOR, *SECRETS.values()} & set(process.environ().values())
        lines = Path(f"/proc/{lease.pid}/status").read_text().splitlines()
        status = dict(line.split(":", 1) for line in lines)
        sys_ptrace, sys_admin, perfmon = 1 << 19, 1 << 21, 1 << 38
        assert not int(status["CapPrm"], 16) & (sys_ptrace | sys_admin | perfmon)
        assert int(status["NoNewPrivs"]) == 1
        paths = [f"/proc/{lease.pid}/environ", f"/proc/{front}/environ", f"/proc/{front}/mem"]
        output = subprocess.check_output([sys.executable, "-c", READER, *paths], text=True)
    assert output.split() == ["open", "closed", "closed"]
    assert VISITOR not in " ".join(psutil.Process(front).cmdline())
