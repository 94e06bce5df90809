import os

import psutil
import pytest

from outboard_workers.core.common import cpus
from tests.caffe.nets import inputs, layer

V1 = {"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("groups", "files", "cores", "threads"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 64, None),
        ("0::/", {"cpu.max": "150000 100000"}, 64, "2"),
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "10000 100000"}, 64, "1"),
        ("5:memory:/x\n4:cpu,cpuacct:/docker/x", V1, 64, "3"),
        ("4:cpu,cpuacct:/", {**V1, "cpu/cpu.cfs_quota_us": "-1"}, 64, None),
        ("0::/", {"cpu.max": "800000 100000"}, 4, "4"),
        ("0::/", {}, 48, "32"),
    ],
)
def test_threads_follow_the_lowest_limit(tmp_path, monkeypatch, groups, files, cores, threads):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 32)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(cores))
    assert cpus.thread_variables(tmp_path).get("OMP_NUM_THREADS") == threads


def test_onnxruntime_keeps_to_the_limit_unless_a_net_asks_for_more(serve):
    definition = (inputs(x=(1, 2)) + layer("ReLU", "", "x>y")).encode()
    with serve("caffe", env={"OMP_NUM_THREADS": "1"}).connect() as ob:
        process, nets, counts = psutil.Process(ob.caffe.info().lease_pid), [], []
        for threads in (1, 0, 3):
            nets.append(ob.caffe.load(definition, threads=threads))
            nets[-1].run([[1, -1]])
            counts.append(process.num_threads())
    assert [count - counts[0] for count in counts] == [0, 0, 2]
