import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import outboard
from outboard.v1 import lease_pb2, tensor_pb2, worker_pb2
from outboard_workers.core.front.leases import MAX_CALLS_PER_LEASE
from tests.support import Raw, eventually, fails, is_gone, refused


def is_serving(address):
    with Raw(address) as raw:
        answer = health_pb2_grpc.HealthStub(raw.channel).Check(health_pb2.HealthCheckRequest())
    return answer.status == health_pb2.HealthCheckResponse.SERVING


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSEGV])
def test_a_crash_costs_only_its_own_lease(any_worker, workers, blow):
    info = any_worker.info()
    with workers.new_client() as other:
        bystander = getattr(other, info.worker).tensor([7])
        victim = any_worker.tensor([1])
        os.kill(info.lease_pid, blow)
        for _ in range(2):  # The lease is never reopened in silence.
            with fails("RUNTIME_CRASHED", blow.name):
                victim.numpy()
        assert bystander.numpy() == [7]
    victim.release()
    assert is_serving(workers.addresses[info.worker])
    assert any_worker.status().crashes > 0


def test_a_crash_fails_the_running_call_and_those_behind_it(raw):
    pid = raw.call(worker_pb2.GetInfoRequest()).lease_pid
    os.kill(pid, signal.SIGSTOP)
    calls = [raw.start(worker_pb2.GetInfoRequest()) for _ in range(3)]
    raw.call(lease_pb2.HeartbeatRequest())
    os.kill(pid, signal.SIGKILL)
    for call in calls:
        with refused("RUNTIME_CRASHED"):
            call.result(timeout=30)


def test_a_heartbeat_learns_of_a_crash(raw):
    pid = raw.call(worker_pb2.GetInfoRequest()).lease_pid
    os.kill(pid, signal.SIGKILL)
    eventually(lambda: raw.start(lease_pb2.HeartbeatRequest()).exception())
    with refused("RUNTIME_CRASHED"):
        raw.call(lease_pb2.HeartbeatRequest())


def test_a_pooled_process_is_replaced_after_a_crash(serve):
    worker = serve("caffe", "--pool-size", 1)
    with Raw(worker.address) as raw:
        raw.call(worker_pb2.GetInfoRequest())
        _, pooled = worker.descendants()
        pooled.kill()
        eventually(lambda: raw.call(worker_pb2.GetStatusRequest()).crashes == 1)
        assert raw.call(worker_pb2.GetInfoRequest()).worker == "caffe"


def test_a_deadline_frees_the_caller_and_a_slow_call_keeps_its_lease(ob):
    tensor = ob.tflite.tensor([5])
    pid = ob.tflite.info().lease_pid
    os.kill(pid, signal.SIGSTOP)
    with fails("DEADLINE_EXCEEDED"), outboard.deadline(0.2):
        tensor.numpy()
    os.kill(pid, signal.SIGCONT)
    assert tensor.numpy() == [5]


def test_a_call_whose_caller_left_before_its_turn_never_runs(ob):
    tensor = ob.tflite.tensor([5])
    pid = ob.tflite.info().lease_pid
    os.kill(pid, signal.SIGSTOP)
    for call in (ob.tflite.info, tensor.zero):
        with fails("DEADLINE_EXCEEDED"), outboard.deadline(0.3):
            call()
    with fails("DEADLINE_EXCEEDED"), outboard.deadline(0.3):  # Lets the front see the others go.
        ob.tflite.info()
    os.kill(pid, signal.SIGCONT)
    assert tensor.numpy() == [5]


def test_a_call_that_will_not_stop_costs_only_its_own_lease(serve):
    worker = serve("caffe", "--call-grace", 0.5)
    with worker.connect() as stuck, worker.connect() as other:
        bystander = other.caffe.tensor([7])
        pid = stuck.caffe.info().lease_pid
        os.kill(pid, signal.SIGSTOP)
        with fails("DEADLINE_EXCEEDED"), outboard.deadline(0.2):
            stuck.caffe.info()
        with fails("RUNTIME_UNRESPONSIVE"):
            stuck.caffe.info()
        eventually(lambda: is_gone(pid))
        assert bystander.numpy() == [7]


def test_a_stuck_lease_cannot_take_all_the_threads(raw, ob):
    pid = raw.call(worker_pb2.GetInfoRequest()).lease_pid
    os.kill(pid, signal.SIGSTOP)
    calls = [raw.start(worker_pb2.GetInfoRequest()) for _ in range(600)]
    eventually(lambda: sum(call.done() for call in calls) == 600 - MAX_CALLS_PER_LEASE)
    with refused("WORKER_BUSY"):
        raw.call(tensor_pb2.FillTensorRequest())
    raw.call(lease_pb2.HeartbeatRequest())
    assert ob.tflite.tensor([1]).numpy() == [1]
    os.kill(pid, signal.SIGCONT)
    assert sum(call.exception() is None for call in calls) == MAX_CALLS_PER_LEASE


def test_closing_a_client_ends_its_running_call(workers):
    ob = workers.new_client()
    pid = ob.tflite.info().lease_pid
    os.kill(pid, signal.SIGSTOP)
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(ob.tflite.info)
        ob.close()
        with fails("LEASE_CLOSED"):
            waiting.result()
    eventually(lambda: is_gone(pid))


def test_a_lease_past_its_physical_quota_dies_alone(workers, ob):
    bystander = ob.tflite.tensor([7])
    with workers.new_client(outboard.Options(max_physical_bytes="200M")) as greedy:
        pid = greedy.tflite.info().lease_pid
        hoard = greedy.tflite.zeros(300 << 20, np.uint8)
        with fails("MEMORY_LIMIT_EXCEEDED", "200.0 MiB"):
            hoard.fill(1)
            eventually(lambda: is_gone(pid))
            greedy.tflite.info()
    assert bystander.numpy() == [7]


@pytest.mark.large
def test_leases_survive_the_fork_server(serve):
    worker = serve("caffe")
    (fork_server,) = worker.descendants()
    with worker.connect() as before, worker.connect(retry_for=60) as after:
        kept = before.caffe.tensor([7])
        fork_server.kill()
        eventually(lambda: "fork server ended" in worker.log)
        assert after.caffe.tensor([8]).numpy() == [8]
        assert kept.numpy() == [7]
        assert is_serving(worker.address)
        os.kill(before.caffe.info().lease_pid, signal.SIGKILL)
        with fails("RUNTIME_CRASHED"):
            kept.numpy()


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
@pytest.mark.large
def test_nothing_outlives_the_front(serve, tmp_path, blow):
    worker = serve("caffe", "--drain-seconds", 0.2, env={"TMPDIR": str(tmp_path)})
    with worker.connect(retry_for=0) as idle, worker.connect(retry_for=0) as stuck:
        idle.caffe.info()
        os.kill(stuck.caffe.info().lease_pid, signal.SIGSTOP)  # It cannot react to anything.
        family = [process.pid for process in worker.descendants()]
        assert len(family) == 3
        worker.process.send_signal(blow)
        assert worker.process.wait() == (-blow if blow == signal.SIGKILL else 0)
        eventually(lambda: all(map(is_gone, family)))
        assert not list(tmp_path.iterdir())
        with fails("WORKER_UNAVAILABLE", worker.address):
            idle.caffe.info()


def test_local_workers_do_not_outlive_a_killed_application():
    script = (
        "import outboard, sys; ob = outboard.local('caffe'); ob.caffe.info();"
        "print(ob.addresses['caffe'], flush=True); sys.stdin.read()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as application:
        folder = Path(application.stdout.readline().strip().removeprefix("unix:")).parent
        assert folder.stat().st_mode & 0o077 == 0
        family = [each.pid for each in psutil.Process(application.pid).children(recursive=True)]
        assert len(family) == 3
        application.kill()
    eventually(lambda: all(map(is_gone, family)))
    assert not folder.exists()


def test_blocks_do_not_hold_a_caller_whose_deadline_has_passed(ob):
    pid = ob.tflite.info().lease_pid
    with pytest.raises(KeyError), ob.tflite.tensor([1]) as tensor:
        os.kill(pid, signal.SIGSTOP)
        with fails("DEADLINE_EXCEEDED"), outboard.deadline(0.1):
            tensor.numpy()
        raise KeyError
    os.kill(pid, signal.SIGCONT)
    assert ob.tflite.memory().live_handles == 0
