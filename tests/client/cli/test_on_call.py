"""What an operator sees of a worker in trouble, and can do about it."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from outboard.pytorch import SGD, layers
from tests.support import COMMAND, cli, eventually, fails, is_gone, scrape


def test_a_runaway_fit_is_listed_and_ended(ob, cli_workers):
    pid = ob.pytorch.info().lease_pid
    kind, worker, label = psutil.Process(pid).cmdline()[0].split()
    assert (kind, worker) == ("outboard-lease", "pytorch")
    optimizer = ob.pytorch.optimizer(ob.pytorch.build(1, [layers.Linear(out_features=1)]), SGD())
    x = np.zeros((64, 1), "float32")

    with ThreadPoolExecutor() as threads, ob.new_client() as bystander:
        kept = bystander.pytorch.tensor([7])
        fit = threads.submit(lambda: list(optimizer.fit(x, x, loss="mse_loss", epochs=10**6)))

        def busy():
            (lease,) = (each for each in bystander.pytorch.leases() if each.label == label)
            return lease.call == "Fit" and lease.cpu_cores > 0 and lease

        try:
            lease = eventually(busy)
            assert (lease.pid, lease.gpu_bytes) == (pid, 0)
            assert lease.physical_bytes > 1 << 20
            assert lease.age.ToTimedelta() >= lease.call_time.ToTimedelta()
            (row,) = (each for each in cli("leases", "list").stdout.splitlines() if label in each)
            assert "Fit for 0:" in row
            ended = cli("leases", "end", label, "0badf00d", status=1)
        except BaseException:
            ob.close()  # Or the thread would be waited for.
            raise
        assert f"Ended the pytorch lease {label}" in ended.stdout
        assert "no open lease has the label 0badf00d" in ended.stderr
        with fails("LEASE_CLOSED", "an operator"):
            fit.result()
        eventually(lambda: is_gone(pid))
        assert kept.numpy() == [7]
        with fails("LEASE_NOT_FOUND"):
            bystander.pytorch.end_lease(label)


def test_status_fails_for_a_worker_that_should_answer(monkeypatch, tmp_path):
    monkeypatch.setenv("OUTBOARD_CAFFE", f"unix:{tmp_path}/absent.sock")
    assert "not answering" in cli("status", status=1).stdout


@pytest.mark.large
def test_status_shows_failed_models_jobs_and_the_store(serve, tmp_path, monkeypatch):
    (models := tmp_path / "models").mkdir()
    (models / "broken.bundle").write_text("not a model")
    worker = serve(
        "pytorch", "--models", models, "--store", store := tmp_path / "store", "--job-slots=0"
    )
    monkeypatch.setenv("OUTBOARD_PYTORCH", worker.address)
    (table := tmp_path / "table.csv").write_text("x,y\n" + "1,a\n2,b\n" * 20)
    with worker.connect() as ob:
        ob.pytorch.submit(
            "stuck", task="table-classification", data=ob.pytorch.dataset(table, label="y")
        )
    shown = cli("status", status=1).stdout
    assert "The pytorch model broken version 1 has failed" in shown
    assert "is not ready: none of the models" in shown
    assert f"The store {store} answers" in shown
    assert ["stuck", "queued"] in [line.split()[:2] for line in shown.splitlines()]

    with subprocess.Popen(
        [*COMMAND, "status", "--watch", "--json"], stdout=subprocess.PIPE
    ) as watch:
        try:
            reports = (json.loads(line)["workers"]["pytorch"] for line in watch.stdout)
            reports = (each for each in reports if "store" in each or worker.process.poll())
            assert [each["name"] for each in next(reports)["failed_models"]] == ["broken"]
            store.rename(tmp_path / "unmounted")
            assert any(str(store) in each["store"]["problem"] for each in reports)
            worker.process.kill()
            assert any(each["state"] == "not answering" for each in reports)
        finally:
            watch.terminate()


@pytest.mark.large
def test_leases_of_every_replica_behind_a_name(serve, monkeypatch):
    replicas = [serve("tflite", token="sesame") for _ in range(2)]
    monkeypatch.setenv("OUTBOARD_TFLITE", f"ipv4:{','.join(each.address for each in replicas)}")
    monkeypatch.setenv("OUTBOARD_TOKEN", "sesame")
    with replicas[0].connect() as first, replicas[1].connect() as second:
        pids = [each.tflite.info().lease_pid for each in (first, second)]
        listed = cli("leases", "list", "--json").stdout
        rows = json.loads(listed)["leases"]
        assert [(row["address"], row["pid"]) for row in rows] == [
            (each.address, pid) for each, pid in zip(replicas, pids, strict=True)
        ]
        cli("leases", "end", rows[1]["label"])
        assert first.tflite.info()
        with fails("LEASE_CLOSED"):
            second.tflite.info()


@pytest.mark.large
def test_metrics_count_jobs_steps_and_ends(serve, tmp_path):
    worker = serve("pytorch", "--metrics-listen=127.0.0.1:0", "--job-slots=1")
    (table := tmp_path / "table.csv").write_text("x,y\n" + "1,a\n2,b\n" * 20)
    with worker.connect() as ob:
        given = {"task": "table-classification", "data": ob.pytorch.dataset(table, label="y")}
        endless = ob.pytorch.submit("endless", **given, epochs=10**7, validation=0)
        brief = ob.pytorch.submit("brief", **given, epochs=1)
        eventually(lambda: scrape(worker)["outboard_job_steps_total",] > 0, 120)
        eventually(lambda: scrape(worker)["outboard_job_wait_seconds",] > 0)
        endless.cancel()
        brief.wait()
    eventually(lambda: scrape(worker)["outboard_job_attempts_total", "succeeded"] == 1)
    now = scrape(worker)
    assert now["outboard_job_attempts_total", "cancelled"] == 1
    assert now["outboard_job_attempts_total", "crashed"] == now["outboard_job_wait_seconds",] == 0
