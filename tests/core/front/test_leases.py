import os
import signal
import time

import numpy as np
import psutil
from google.protobuf.duration_pb2 import Duration

import outboard
from outboard.v1 import handle_pb2, lease_pb2, worker_pb2
from tests.support import Raw, eventually, fails, is_gone, refused

HALF_A_SECOND = Duration(nanos=500_000_000)


def test_each_lease_has_a_process_that_ends_with_it(any_worker, workers):
    name = any_worker.info().worker
    with workers.new_client() as other:
        pid = getattr(other, name).info().lease_pid
        assert pid not in (0, os.getpid(), any_worker.info().lease_pid)
        assert not is_gone(pid)
    assert is_gone(pid)
    with fails("LEASE_CLOSED"):
        getattr(other, name).info()


def test_the_front_imports_no_framework(any_worker):
    libraries = " ".join(
        m.path for m in psutil.Process(any_worker.status().front_pid).memory_maps()
    )
    assert "grpc" in libraries
    assert not any(name in libraries for name in ("/torch/", "/tensorflow/", "ai_edge_litert"))


def test_a_silent_lease_expires_and_says_so(workers):
    with Raw(workers.addresses["tflite"]).open(ttl=HALF_A_SECOND) as raw:
        pid = raw.call(worker_pb2.GetInfoRequest()).lease_pid
        eventually(lambda: is_gone(pid))
        for request in (worker_pb2.GetInfoRequest(), lease_pb2.HeartbeatRequest()):
            with refused("LEASE_EXPIRED", "0.5 s"):
                raw.call(request)
        raw.call(lease_pb2.CloseLeaseRequest())


def test_the_clients_heartbeats_keep_an_idle_lease(workers):
    with workers.new_client(outboard.Options(ttl=1.5)) as ob:
        tensor = ob.tflite.tensor([1, 2])
        with Raw(workers.addresses["tflite"]).open(ttl=Duration(seconds=3)) as silent:
            clock = silent.call(worker_pb2.GetInfoRequest()).lease_pid
            eventually(lambda: is_gone(clock))
        assert tensor.numpy().tolist() == [1, 2]


def test_a_client_that_is_dropped_stops_its_heartbeats(workers):
    pid = workers.new_client(outboard.Options(ttl=0.5)).tflite.info().lease_pid
    eventually(lambda: is_gone(pid))


def test_a_lease_does_not_expire_during_a_call(workers):
    with Raw(workers.addresses["tflite"]).open(ttl=HALF_A_SECOND) as raw:
        pid = raw.call(worker_pb2.GetInfoRequest()).lease_pid
        os.kill(pid, signal.SIGSTOP)
        slow = raw.start(worker_pb2.GetInfoRequest())
        time.sleep(1.5)
        os.kill(pid, signal.SIGCONT)
        assert slow.result().lease_pid == pid


def test_stateless_calls_need_no_lease_and_others_do(workers):
    with Raw(workers.addresses["tflite"]) as raw:
        info = raw.call(worker_pb2.GetInfoRequest())
        assert (info.runtime, info.lease_pid) == ("ai-edge-litert", 0)
        for request in (handle_pb2.TrimRequest(), lease_pb2.HeartbeatRequest()):
            with refused("LEASE_REQUIRED", "OpenLease"):
                raw.call(request)


def test_another_replica_refuses_a_lease_by_name(raw, workers):
    with Raw(workers.addresses["caffe"], **raw.headers) as other, refused("WRONG_REPLICA"):
        other.call(worker_pb2.GetInfoRequest())
    guess = {"outboard-lease": raw.grant.lease_id[:-4] + "zzzz"}
    with Raw(workers.addresses["tflite"], **guess) as guesser, refused("LEASE_UNKNOWN"):
        guesser.call(worker_pb2.GetInfoRequest())


def test_the_client_dials_the_replica_that_the_lease_names(serve, workers):
    # A wrong address shows that the client went there.
    worker = serve("caffe", "--advertise", workers.addresses["caffe"])
    with worker.connect() as ob, fails("WRONG_REPLICA"):
        ob.caffe.info()


def test_the_worker_caps_what_a_lease_asks_for(serve):
    worker = serve("caffe", "--max-bytes", "2G", env={"OUTBOARD_MAX_LEASE_TTL": "9"})
    with Raw(worker.address).open(ttl=Duration(seconds=99), max_bytes="4G", max_handles=5) as raw:
        assert raw.grant.ttl.seconds == 9
        assert raw.grant.quota == lease_pb2.Quota(max_bytes=2 << 30, max_handles=5)
        with refused("INVALID_ARGUMENT", "'lots' is not a size"):
            raw.call(lease_pb2.OpenLeaseRequest(max_bytes="lots"))


def test_a_full_worker_refuses_until_a_lease_closes(serve):
    worker = serve("caffe", "--max-leases", 1)
    with worker.connect() as second:
        with worker.connect() as first:
            first.caffe.info()
            with fails("TOO_MANY_LEASES"):
                second.caffe.info()
        assert second.caffe.tensor(np.int8(3)).numpy() == 3


def test_closed_leases_leave_nothing_in_the_front(serve, tmp_path):
    worker = serve("caffe", env={"TMPDIR": str(tmp_path)})
    front = psutil.Process(worker.process.pid)

    def use_a_lease():
        with worker.connect() as ob:
            ob.caffe.load(b'input: "x" input_shape { dim: 1 }\n' + b"#" * (4 << 20))
            with fails("INVALID_ARGUMENT"):
                ob.caffe.zeros(-1)

    use_a_lease()
    descriptors = front.num_fds()
    for _ in range(5):
        use_a_lease()
    eventually(lambda: front.num_fds() <= descriptors)
    assert len(worker.descendants()) == 1  # The fork server.
    assert not list(tmp_path.glob("*/[!.]*"))
