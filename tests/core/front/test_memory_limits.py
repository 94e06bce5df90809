"""On copies of a cgroup's files. tests/deploy has real containers."""

import psutil
import pytest

from outboard_workers.core.front.memory_limits import Limits, budget_within

M = 1 << 20
NONE_V1 = 9223372036854771712


def v2(limit="max", anon=0, shmem=0, high="max"):
    stat = {
        "anon": anon,
        "file": 900 * M + shmem,
        "shmem": shmem,
        "active_anon": anon,
        "inactive_anon": shmem,
        "active_file": 400 * M,
        "inactive_file": 500 * M,
        "slab_reclaimable": 30 * M,
        "pagetables": 2 * M,
    }
    return {"memory.max": limit, "memory.high": high, "memory.stat": stat}


def v1(limit=NONE_V1, anon=0, shmem=0, inherited=NONE_V1):
    stat = {
        "rss": 1,
        "active_anon": 1,
        "hierarchical_memory_limit": min(limit, inherited),
        "total_rss": anon,
        "total_cache": 900 * M + shmem,
        "total_active_anon": anon,
        "total_inactive_anon": shmem,
        "total_inactive_file": 900 * M,
    }
    return {"memory.limit_in_bytes": limit, "memory.stat": stat}


def limits_of(root, membership, groups):
    (root / "proc/self").mkdir(parents=True)
    (root / "proc/self/cgroup").write_text(membership + "\n")
    for group, files in groups.items():
        (folder := root / "sys/fs/cgroup" / group).mkdir(parents=True, exist_ok=True)
        for name, held in files.items():
            lines = [f"{k} {v}" for k, v in held.items()] if isinstance(held, dict) else [held]
            (folder / name).write_text("".join(f"{line}\n" for line in lines))
    return Limits(root)


@pytest.mark.parametrize(
    ("membership", "groups", "expected"),
    [
        ("0::/", {"": v2(1024 * M, 100 * M, 50 * M)}, {1024: 152}),
        ("0::/", {"": v2(1024 * M, high=800 * M)}, {800: 2}),
        (
            "0::/pod/app",
            {"pod": v2(1024 * M, 700 * M), "pod/app": v2(512 * M, 100 * M)},
            {1024: 702, 512: 102},
        ),
        ("0::/pod/app", {"pod": v2(512 * M, 300 * M), "pod/app": v2(anon=9 * M)}, {512: 302}),
        ("4:memory:/docker/x\n0::/", {"memory": v1(1024 * M, 100 * M, 50 * M)}, {1024: 150}),
        ("4:memory:/pod/x", {"memory": v1(anon=100 * M, inherited=512 * M)}, {512: 100}),
        (
            "5:cpu:/other\n4:memory:/a/b",
            {"memory/a": v1(512 * M, 300 * M), "memory/a/b": v1(anon=M, inherited=512 * M)},
            {512: 300},
        ),
    ],
    ids=["v2", "high", "nested", "parent", "v1", "v1 unseen parent", "v1 parent"],
)
def test_each_limit_counts_what_the_kernel_cannot_drop(tmp_path, membership, groups, expected):
    limits = limits_of(tmp_path, membership, groups)
    assert {each.limit // M: each.used // M for each in limits.read()} == expected
    assert limits.container == min(expected) * M


@pytest.mark.parametrize("groups", [{}, {"": v2()}, {"": v2(1 << 50)}, {"memory": v1()}])
def test_with_no_lower_limit_it_is_the_machines_memory(tmp_path, groups):
    limits = limits_of(tmp_path, "4:memory:/\n0::/", groups)
    (usage,) = limits.read()
    assert (limits.container, usage.limit) == (0, psutil.virtual_memory().total)
    assert 0 < usage.used < usage.limit


@pytest.mark.parametrize("name", ["memory.events", "memory.oom_control"])
def test_the_kernels_kills_are_counted(tmp_path, name):
    assert limits_of(tmp_path, "0::/", {"": {name: {"oom": 5, "oom_kill": 3}}}).oom_kills() == 3


def test_the_reserve_is_as_the_manual_says():
    limits = (512, 1024, 2048, 10240, 102400)
    assert [limit - budget_within(limit * M) // M for limit in limits] == [
        128,
        256,
        256,
        1024,
        4096,
    ]
