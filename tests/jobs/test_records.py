"""What members may do to a job's record, on a real store, in orders that timing rarely gives."""

import threading

import pytest

from outboard.errors import RuntimeCrashedError
from outboard.pytorch.v1 import jobs_pb2 as pb
from outboard_workers.jobs.front import transitions
from outboard_workers.jobs.front.heartbeats import Heartbeats
from outboard_workers.jobs.front.keys import Keyring
from outboard_workers.jobs.front.membership import Membership
from outboard_workers.jobs.front.storage import Storage
from outboard_workers.jobs.front.transitions import FencedError
from outboard_workers.jobs.member_pb2 import Rendezvous
from outboard_workers.jobs.record_pb2 import Claim, Heartbeat
from outboard_workers.store.blobs import Blob
from outboard_workers.store.objects import open_store
from tests.support import eventually

CRASH = RuntimeCrashedError("the runtime process was killed by SIGSEGV")


class Scene:
    """Each member has a Storage of its own, as each replica does."""

    def __init__(self, place, folder):
        self.place, self._folder = place, folder
        status = pb.JobStatus(name="job", id="id", spec={"replicas": 3}, steps=100)
        self.storage().record("job").change(lambda job: job.status.CopyFrom(status))

    def storage(self):
        return Storage(open_store(self.place.location), "pytorch")

    @property
    def job(self):
        return self.storage().record("job").poll()

    def change(self, edit, *arguments):
        return self.storage().record("job").change(lambda job: edit(job, *arguments))

    def member(self, name, key=b"key", joined=True):
        keys = Keyring(key.split(b","))
        claim = Claim(id=name, replica=name, key_checks=keys.checks)
        if not self.change(transitions.add_claim, "id", claim):
            return None
        if joined:
            self.change(transitions.join, name)
        return Membership(self.storage().record("job"), "id", name, keys)

    def files(self, **contents):
        for name, content in contents.items():
            (self._folder / name).write_text(content)
        return {name: self._folder / name for name in contents}

    def stored(self):
        return sorted(self.place.read(key).decode() for key in self.place.keys("blobs"))


@pytest.fixture
def scene(place, tmp_path):
    return Scene(place, tmp_path)


def at(step):
    return pb.JobStatus(step=step)


def test_an_evicted_member_commits_nothing_and_leaves_no_file(scene):
    frozen = scene.member("a")
    frozen.commit_checkpoint(at(1), scene.files(weights="first"))
    scene.change(transitions.evict, ["a"])
    scene.member("b")
    before = scene.job
    for attempt in (
        lambda: frozen.commit_checkpoint(at(9), scene.files(weights="late")),
        lambda: frozen.commit_result(at(100), scene.files(bundle="late")),
        lambda: frozen.swap_rendezvous(Rendezvous(generation=before.generation, state=b"late")),
        lambda: frozen.change(lambda job: transitions.fail(job, CRASH)),
    ):
        with pytest.raises(FencedError):
            attempt()
    assert not frozen.is_active()
    assert (scene.job, scene.stored()) == (before, ["first"])


def test_a_member_that_is_evicted_between_its_upload_and_its_write_commits_nothing(scene):
    frozen, record = scene.member("a"), scene.storage().record("job")
    create = frozen.record._objects.create

    def freeze_before_the_record(key, content):
        if "/records/" in key and scene.job.members:
            scene.change(transitions.evict, ["a"])
            record.collect("id")
        return create(key, content)

    frozen.record._objects.create = freeze_before_the_record
    with pytest.raises(FencedError):
        frozen.commit_checkpoint(at(5), scene.files(weights="late"))
    assert (scene.job.checkpoint, scene.stored()) == ({}, [])


def test_a_checkpoint_replaces_an_earlier_one_and_never_a_later(scene):
    first, second = scene.member("a"), scene.member("b")
    first.commit_checkpoint(at(1), scene.files(weights="1", best="best"))
    best = scene.job.checkpoint["best"]
    second.commit_checkpoint(at(3), scene.files(weights="3", best="best"))
    first.commit_checkpoint(at(2), scene.files(weights="2", best="best"))
    assert scene.stored() == ["3", "best"]
    assert (scene.job.status.checkpoint_step, scene.job.checkpoint["best"]) == (3, best)


def test_collection_spares_what_a_member_is_about_to_commit(scene):
    scene.member("a")
    record = scene.storage().record("job")
    for sender, path in scene.files(a="under way", b="abandoned").items():
        record.blobs("id").put(Blob.of(path, sender), path, lambda: None)
    scene.storage().sweep()
    assert scene.stored() == ["under way"]


def test_a_sweep_mends_a_submission_that_was_cut_short(scene):
    (path,) = scene.files(model="of a job that never got a record").values()
    scene.storage().record("other").blobs("lost").put(Blob.of(path), path, lambda: None)
    scene.storage().sweep()
    assert scene.storage().queue.poll() == {"id": "job"}
    assert len(scene.stored()) == 1  # Its submission may only be slow.
    scene.storage().sweep(abandoned_after=-60)
    assert scene.stored() == []


def test_the_first_result_is_the_only_one(scene):
    first, second = scene.member("a"), scene.member("b")
    second.commit_result(at(100), scene.files(bundle="b's"))
    with pytest.raises(FencedError):
        first.commit_result(at(100), scene.files(bundle="a's"))
    scene.change(transitions.cancel)
    assert (scene.job.status.state, scene.stored()) == (pb.JOB_STATE_SUCCEEDED, ["b's"])


def test_members_join_up_to_the_number_of_replicas_and_with_one_key(scene):
    assert scene.member("a")
    assert not scene.member("a")
    assert not scene.member("b", key=b"of another token")
    assert scene.member("b")
    assert scene.member("c", joined=False)
    assert not scene.member("d")
    assert (transitions.joined(scene.job), scene.job.generation) == (["a", "b"], 2)
    scene.change(transitions.evict, ["a", "b", "c"])
    assert scene.member("d", key=b"of another token")


def test_members_with_any_key_in_common_read_each_others_state(scene):
    old = scene.member("a", key=b"old")
    assert not scene.member("b", key=b"new")
    old.record.poll()
    old.add_keys(Keyring([b"new"]))
    new = scene.member("b", key=b"new,other")
    assert not scene.member("c", key=b"old")
    for version, (writer, reader) in enumerate([(old, new), (new, old)]):
        state = Rendezvous(generation=2, version=version, state=writer.id.encode())
        assert writer.swap_rendezvous(state)
        assert reader.rendezvous().state == state.state


def test_a_rendezvous_state_that_no_member_signed_is_never_passed_on(scene):
    first, second = scene.member("a"), scene.member("b")
    generation = scene.job.generation
    assert first.swap_rendezvous(Rendezvous(generation=generation, state=b"a's"))
    assert not second.swap_rendezvous(Rendezvous(generation=generation, state=b"b's"))
    assert second.rendezvous() == Rendezvous(generation=generation, version=1, state=b"a's")
    scene.change(setattr, "rendezvous_state", b"changed in the store")
    assert second.rendezvous() == Rendezvous(generation=generation + 1)


def test_members_that_cannot_reach_each_other_leave_the_job_to_the_oldest(scene):
    scene.member("a"), scene.member("b")
    for step in (5, 8):
        for member in "ab":  # Both see each failure.
            scene.change(transitions.regroup, member, 2 + (step == 8), step)
        assert transitions.joined(scene.job) == ["a", "b"]
    scene.change(transitions.regroup, "b", scene.job.generation, 8)
    assert transitions.joined(scene.job) == ["a"]


def test_only_crashes_with_no_progress_between_use_up_the_tries(scene):
    def crash(times):
        for _ in range(times):
            scene.member("a")
            scene.change(transitions.crash, "a", CRASH)

    crash(transitions.MAX_TRIES - 1)
    scene.member("b").commit_checkpoint(at(1), scene.files(weights="1"))
    crash(transitions.MAX_TRIES)  # While the other trains on.
    scene.change(transitions.evict, ["b"])
    crash(transitions.MAX_TRIES - 1)
    assert not scene.job.status.state
    crash(1)
    assert scene.job.status.state == pb.JOB_STATE_FAILED
    assert scene.job.status.error.message.endswith(f"the last time, {CRASH.message}")


def test_a_job_that_keeps_taking_its_replica_down_fails(scene):
    for _ in range(transitions.MAX_REPLICAS_LOST):
        assert scene.member("a", joined=False)
        scene.change(transitions.evict, ["a"])
    assert "went silent 20 times in a row" in scene.job.status.error.message


def test_a_claim_lapses_only_once_the_heartbeats_stop(scene):
    ours, theirs = (Heartbeats(open_store(scene.place.location), "jobs", 0.2) for _ in "ab")
    patient = Claim(id="a", replica=theirs.replica, timeout_seconds=3600, joined=True)
    closed, heartbeat = threading.Event(), Heartbeat(progress={"a": at(7)})
    beating = threading.Thread(target=theirs.beat_until, args=(closed, lambda: heartbeat))
    beating.start()
    try:
        assert eventually(lambda: list(ours.progress_of([patient]))) == [at(7)]
    finally:
        closed.set()
        beating.join()
    assert scene.place.keys("heartbeats") == []
    hasty = Claim(id="b", replica=theirs.replica, timeout_seconds=0.2)
    assert not ours.lapsed([patient, hasty])  # Its silence counts only from the first look.
    assert eventually(lambda: ours.lapsed([patient, hasty])) == {"b"}
