"""Whoever trains a job, and whatever befalls them, it ends with the bits of one replica's run."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import psutil
import pytest
import torch

from outboard import pytorch
from tests.faults.namespaces import Link
from tests.jobs.cluster import Cluster, place_of, training_on
from tests.jobs.training import ENDLESS, weights_of, when
from tests.pytorch.conftest import exported
from tests.pytorch.jobs.eager import Bags, Branching
from tests.pytorch.tasks import tiny
from tests.store.conftest import Folder
from tests.support import COMMAND, SOAK, eventually

pytestmark = pytest.mark.filterwarnings("ignore:the job ", "ignore::DeprecationWarning")

#: 181 rows train, so the last batch has 5, which are too few for four shards under BatchNorm.
RECIPE = {"shards": 4, "validation": 0.11, "epochs": 1000 if SOAK else 160}


def on_a_folder(cluster):
    if not (SOAK or isinstance(cluster.place, Folder)):
        pytest.skip("the kind of store plays little part in this, so it is left to make soak")


def listening(process):
    return [each.laddr for each in process.net_connections() if each.status == psutil.CONN_LISTEN]


@pytest.fixture
def same_bits(training, undisturbed):
    """Runs a job around a block, which gets its replicas by rank, and compares its result."""

    @contextmanager
    def run(cluster, name, replicas, **given):
        cluster.scale(replicas)
        recipe = RECIPE | given
        expected = undisturbed(cluster.client, **recipe)
        training.submit(cluster.client, name, replicas=replicas, **recipe)
        try:
            yield training_on(cluster.replicas, name)
            status = (job := cluster.client.job(name)).wait()
        finally:
            cluster.client.job(name).cancel()
        assert (status.state, status.error) == ("succeeded", None)
        assert [each.epoch for each in status.history] == [*range(1, recipe["epochs"] + 1)]
        assert weights_of(job) == expected

    return run


def test_rank_0_is_killed_twice(cluster, same_bits, report):
    with same_bits(cluster, "kills", 3, checkpoint_seconds=3600) as members:
        seconds = []
        while len(members) > 1:
            step, killed_at = members[0].client.job("kills").status().step, time.monotonic()
            members[0].kill()
            members = training_on(members[1:], "kills")
            seconds.append(round(time.monotonic() - killed_at, 1))
            assert place_of(members[0], "kills")[2] >= step - 1
        report(seconds_to_train_again=seconds)


def test_a_member_whose_process_is_killed_joins_again(cluster, same_bits):
    on_a_folder(cluster)
    with same_bits(cluster, "rejoin", 2, checkpoint_seconds=3600) as (first, second):
        (process := first.job_process("rejoin")).kill()
        eventually(lambda: first.job_process("rejoin") not in (None, process))
        assert training_on([first, second], "rejoin") == [second, first]


def test_a_frozen_rank_0_is_left_behind_and_commits_nothing(cluster, same_bits):
    with same_bits(cluster, "asleep", 2, checkpoint_seconds=0.2) as (first, second):
        job, process = second.client.job("asleep"), first.job_process("asleep")
        with first.frozen():
            training_on([second], "asleep")
            stored = job.status().checkpoint_step
        eventually(lambda: first.job_process("asleep") != process)
        assert job.status().checkpoint_step >= stored


def test_all_get_sigterm_and_no_step_is_lost(cluster, same_bits):
    with same_bits(cluster, "drained", 2, checkpoint_seconds=3600) as members:
        step = members[0].client.job("drained").status().step
        with ThreadPoolExecutor() as threads:
            list(threads.map(lambda each: each.terminate(), members))
        (successor,) = training_on([cluster.start()], "drained")
        assert place_of(successor, "drained")[2] >= step


def test_the_store_is_down_for_a_while(cluster, same_bits):
    with same_bits(cluster, "no-store", 2, checkpoint_seconds=0.2), cluster.place.down():
        time.sleep(2)


def test_a_new_rate_and_a_stop_reach_all_at_one_step(cluster, training):
    on_a_folder(cluster)
    first, second = cluster.scale(2)
    job = training.submit(first.client, "orders", replicas=2, epochs=ENDLESS, scheduler=None)
    training_on([first, second], "orders")
    addresses = [a for each in (first, second) for a in listening(each.job_process("orders"))]
    assert addresses
    assert {each.ip for each in addresses} == {"127.0.0.1"}
    second.client.job("orders").set_lr(0.0)
    when(job, lambda status: status.lr == 0)
    job.stop()
    status = job.wait()
    assert (status.state, status.stopped, status.lr) == ("succeeded", True, 0)


def test_a_step_that_fails_on_one_member_fails_the_job_with_its_cause(cluster, tmp_path):
    """Only the last row of the last batch is bad, which is in the second member's shard."""
    on_a_folder(cluster)
    cluster.scale(2)
    tokens = np.arange(12_000).reshape(-1, 2) % 40
    tokens[-1] = 41
    np.savez(tmp_path / "tokens.npz", x=tokens, y=tokens[:, 0] % 3)
    job = cluster.client.submit(
        "bad-row",
        model=exported(Bags(), torch.tensor(tokens[:4])),
        data=cluster.client.dataset(tmp_path / "tokens.npz"),
        optimizer=pytorch.SGD(),
        batch_size=2,
        shuffle=False,
        replicas=2,
        threads=1,
    )
    training_on(cluster.replicas, "bad-row")
    status = job.wait()
    assert (status.state, status.crashes) == ("failed", 0)
    assert "index out of range" in status.error.message


@pytest.mark.parametrize("case", ["sparse", "unused", "lbfgs", "table", *["text"] * SOAK])
def test_any_model_and_optimizer(cluster, training, same_bits, case, tmp_path):
    on_a_folder(cluster)
    cluster.scale(3)
    if case == "sparse":
        tokens = (np.abs(training.x) * 10).astype(np.int64) % 40
        np.savez(tmp_path / "tokens.npz", x=tokens, y=training.y)
        given = {
            "model": exported(Bags(), torch.tensor(tokens)),
            "data": cluster.client.dataset(tmp_path / "tokens.npz").id,
            "optimizer": pytorch.SparseAdam(),
            "accumulate": 3,
        }
    elif case == "unused":
        torch.jit.script(Branching()).save(tmp_path / "branching.pt")
        given = {"model": tmp_path / "branching.pt", "optimizer": pytorch.AdamW(), "clip_norm": 0.5}
    elif case in ("table", "text"):
        rows = zip(training.x[:, 0], training.y, strict=True)
        lines = (f"{x:.2f},{'the ' * (row % 5)}parcel,c{y}\n" for row, (x, y) in enumerate(rows))
        (tmp_path / "rows.csv").write_text("x,words,label\n" + "".join(lines))
        options = {"text": "words"} if case == "text" else {}
        data = cluster.client.dataset(tmp_path / "rows.csv", **options).id
        given = {"data": data, "model": None, "validation": 0.2, "epochs": 80}
        if case == "text":
            given |= {"model": tiny.text_model(tmp_path / "base"), "lora": 2, "epochs": 40}
    else:
        given = {"optimizer": pytorch.LBFGS(lr=0.01, max_iter=2, history_size=2), "epochs": 40}
    with same_bits(cluster, case, 3, **{"shards": 5, "epochs": 100, "validation": 0.0, **given}):
        pass


def test_the_link_between_two_members_is_cut(same_bits, tmp_path_factory, report):
    folder = tmp_path_factory.mktemp("cut")
    with Link() as link, Cluster(Folder(folder / "store")) as cluster:
        for host, prefix in zip(link.hosts, link.prefixes, strict=True):
            flags = ("--listen", f"unix:{folder}/{host}", "--job-host", host)
            cluster.start(*flags, command=[*prefix, *COMMAND])
        with same_bits(cluster, "cut", 2, checkpoint_seconds=3600) as (oldest, _):
            assert [link.listening(0), link.listening(1)] == [{host} for host in link.hosts]
            step, cut_at = oldest.client.job("cut").status().step, time.monotonic()
            with link.cut():
                training_on([oldest], "cut")
                report(seconds_to_train_again=round(time.monotonic() - cut_at, 1))
                assert place_of(oldest, "cut")[2] >= step
