"""Every kind of process is killed, at random moments and in the middle of transfers."""

import signal
from contextlib import suppress
from pathlib import Path

import grpc
import psutil
import pytest

from outboard import wire
from outboard.v1 import lease_pb2
from tests.faults import checks
from tests.faults.blows import doomed_client, kill, midway, stopped
from tests.faults.checks import PATIENCE_SECONDS, is_serving, nothing_left
from tests.faults.disks import namespace
from tests.faults.traffic import LARGE, Crowd, reason_of
from tests.support import COMMAND, SOAK, Raw, Served, eventually, fails, refused

pytestmark = pytest.mark.timeout(3600 if SOAK else 480)

#: The others take long to import their framework again.
RESTARTED = list(wire.WORKERS) if SOAK else ["tflite"]
UNREACHABLE = ("WORKER_UNAVAILABLE", "UNAVAILABLE")
UPLOADS = {
    "shared memory": ("tflite", lambda worker: worker.tensor(LARGE)),
    "gRPC": ("caffe", lambda worker: worker.tensor(LARGE)),
    "file": ("tflite", lambda worker: worker.load(LARGE.tobytes())),
}


@pytest.mark.parametrize("name", wire.WORKERS)
def test_runtimes_killed_at_random_cost_only_their_own_clients(sites, name, dice, report):
    site, struck = sites[name], set()

    def excuse(tenant, error):
        shares_a_process = tenant.job in ("infer", "call_the_pool")
        return reason_of(error) == "RUNTIME_CRASHED" and (shares_a_process or tenant.pid in struck)

    with nothing_left(site), Crowd(excuse) as crowd:
        (pooled,), (instance,) = site.runtimes(), site.instances()
        bystanders, victims = ([crowd.add(site) for _ in range(2)] for _ in range(2))
        crowd.await_jobs(1)
        homes = [each.pid for each in bystanders]
        blows = 100 if SOAK else 6
        for number in range(blows):
            crowd.pause(dice.uniform(0, 0.3))
            if shared := {blows // 3: pooled, blows // 2: instance}.get(number):
                kill(shared, dice)
            elif pid := dice.choice(victims).pid:
                struck.add(pid)
                with suppress(psutil.NoSuchProcess):
                    kill(psutil.Process(pid), dice)
            assert is_serving(site)
        crowd.await_jobs(20)
        assert [each.pid for each in bystanders] == homes
    report(blows=blows, jobs=crowd.jobs, **crowd.excused)
    assert crowd.excused


@pytest.mark.parametrize("name", RESTARTED)
def test_a_killed_fork_server_costs_nobody_anything(sites, name, dice, report):
    site = sites[name]
    with nothing_left(site), Crowd() as crowd:
        for lease_jobs in (None, 1, 1, 1):  # Most are opening a lease at any moment.
            crowd.add(site, lease_jobs)
        for _ in range(blows := 10 if SOAK else 3):
            crowd.await_jobs(2)
            crowd.pause(dice.uniform(0, 0.3))
            kill(old := site.fork_server(), dice)
            eventually(lambda old=old: not old.is_running())
            eventually(lambda: is_serving(site), PATIENCE_SECONDS)
        crowd.await_jobs(2)
    report(blows=blows, jobs=crowd.jobs)


def test_health_is_not_serving_for_as_long_as_no_lease_can_open(sites):
    site = sites["caffe"]
    with nothing_left(site), Raw(site.address) as raw:
        (old := site.fork_server()).suspend()
        links = checks.holdings(site).mappings
        opening = raw.start(lease_pb2.OpenLeaseRequest())
        eventually(lambda: checks.holdings(site).mappings > links)
        old.kill()
        (new,) = eventually(lambda: [each for each in site.front.children() if each != old])
        new.suspend()  # Importing takes it far longer than this took.
        assert not is_serving(site)
        with refused("WORKER_UNAVAILABLE"):
            opening.result()
        with refused("WORKER_UNAVAILABLE"):
            raw.open()
        new.resume()
        eventually(lambda: is_serving(site), PATIENCE_SECONDS)
        raw.open()


def test_a_lease_whose_caller_left_while_it_opened_is_closed(sites):
    site = sites["caffe"]
    with nothing_left(site), Raw(site.address) as raw:
        with stopped(site.fork_server()):
            with pytest.raises(grpc.RpcError, match="DEADLINE_EXCEEDED"):
                raw.call(lease_pb2.OpenLeaseRequest(ttl={"seconds": 3600}), timeout=1)
            assert is_serving(site)
        raw.open()  # By now the first has opened too.


@pytest.mark.parametrize("name", RESTARTED)
def test_a_front_killed_under_load_takes_everything_with_it(start_site, name, dice):
    site, named = start_site(name), checks.segments()
    for number in range(5 if SOAK else 1):
        if number:
            site.start()
        with Crowd(lambda _, error: reason_of(error) in UNREACHABLE, retry_for=0.2) as crowd:
            for lease_jobs in (None, None, 2, 2):
                crowd.add(site, lease_jobs)
            crowd.await_jobs(3)
            crowd.pause(dice.uniform(0, 0.5))
            site.front.kill()
            eventually(lambda: crowd.excused)
        eventually(lambda: not site.family())
        # PyTorch keeps one folder for each user, its cache of compiled code.
        assert not [each for each in site.temporary.iterdir() if "torchinductor" not in each.name]
        eventually(lambda: checks.segments() <= named)
        site.served.stop()


def test_the_next_worker_removes_the_folder_of_one_that_was_killed_whole(start_site):
    site = start_site("caffe")
    (users := site.temporary / "outboard-caffe-models").mkdir()
    family = site.family()
    for stop in (psutil.Process.suspend, psutil.Process.kill):
        for process in family[::-1]:
            stop(process)
    site.served.stop()
    (abandoned,) = set(site.temporary.iterdir()) - {users}
    site.start()
    assert not abandoned.exists()
    Served("tflite", env={"TMPDIR": str(site.temporary)}).stop()
    assert len(set(site.temporary.iterdir()) - {users}) == 1  # That of the one that runs.
    assert users.exists()


def test_a_front_that_is_a_containers_first_process_leaves_no_zombie(serve):
    unshare = namespace("--pid", "--fork", "--kill-child", "--mount-proc")
    worker = serve("caffe", command=[*unshare, *COMMAND])
    front, fork_server = worker.descendants()
    try:
        with worker.connect() as ob:
            ob.caffe.info()
            (orphan,) = fork_server.children()
            fork_server.kill()
            eventually(lambda: orphan.ppid() == front.pid)
        eventually(lambda: not orphan.is_running())
    finally:
        front.send_signal(signal.SIGINT)


@pytest.mark.parametrize("way", UPLOADS)
def test_a_runtime_killed_in_an_upload(sites, way, dice):
    name, upload = UPLOADS[way]
    with nothing_left(sites[name]), sites[name].served.connect() as other:
        bystander = getattr(other, name).tensor([7])
        for _ in range(20 if SOAK else 2):
            with sites[name].served.connect(timeout=PATIENCE_SECONDS) as ob:
                runtime = psutil.Process(getattr(ob, name).info().lease_pid)
                with fails("RUNTIME_CRASHED"), midway(runtime.kill, dice):
                    upload(getattr(ob, name))
        assert bystander.numpy() == [7]


@pytest.mark.parametrize("way", UPLOADS)
def test_a_front_killed_in_an_upload(start_site, way, dice):
    name, upload = UPLOADS[way]
    site, named = start_site(name), checks.segments()
    ob = site.served.connect(timeout=PATIENCE_SECONDS, retry_for=0.2)
    with ob, fails("WORKER_UNAVAILABLE"), midway(site.front.kill, dice):
        upload(getattr(ob, name))
    eventually(lambda: not site.family())
    assert not list(site.temporary.iterdir())
    eventually(lambda: checks.segments() <= named)


def test_clients_killed_in_a_transfer(sites, tmp_path, dice):
    jobs = [("tflite", "tensor"), ("caffe", "tensor"), ("tflite", "file"), ("pytorch", "download")]
    with nothing_left(*(sites[name] for name in dict(jobs))), Crowd() as crowd:
        crowd.add(sites["tflite"])
        for name, job in jobs * (10 if SOAK else 1):
            with doomed_client(sites[name], job, tmp_path, dice.random()) as (client, _):
                client.stdin.close()
                assert client.wait() == -signal.SIGKILL
        crowd.await_jobs(5)
    assert not list(tmp_path.iterdir())


def test_a_client_killed_while_its_shared_memory_has_a_name(sites, tmp_path):
    site = sites["tflite"]
    with nothing_left(site), doomed_client(site, "tensor", tmp_path, 0) as (client, runtime):

        def segments():
            opened = {Path(each.path) for each in psutil.Process(client.pid).open_files()}
            return checks.segments() & opened

        with stopped(runtime):
            client.stdin.close()
            (segment,) = eventually(segments)
            client.kill()
            client.wait()
            assert segment.stat().st_blocks == 0
    assert not segment.exists()
