"""One team tries every method and route on the names of another's things."""

import json
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import grpc
import pytest
from google.protobuf.descriptor import FieldDescriptor

from outboard import wire
from outboard.errors import OutboardError
from outboard.inference.v1 import inference_pb2 as pb
from outboard.v1.data_set_pb2 import GetDataSetRequest
from outboard.v1.lease_pb2 import CloseLeaseRequest, ListLeasesRequest, OpenLeaseRequest
from outboard_workers.serving.http.routes import ROUTES
from tests.hostile.rpcs.calls import HANG_SECONDS
from tests.hostile.rpcs.descriptors import methods_of
from tests.jobs.training import ENDLESS, Training
from tests.support import eventually, fails, refused
from tests.teams import TeamsWorker

#: Each of the victim's names has this in it, and so must nothing that the other team gets unasked.
MARK = "vault"
MODEL, JOB, REGION = f"{MARK}-model", f"{MARK}-job", f"{MARK}-region"
WITH_NAMES = [f"{each}Service" for each in ("GRPCInference", "Publish", "Job", "DataSet", "Lease")]
ENTRIES = {
    MARK: {},
    "ads": {},
    "reader": {"role": "inference", "prefix": "ads-"},
    "ops": {"role": "admin", "prefix": ""},
    "small": {"max_jobs": 2},
    "hex": {"prefix": ""},
}


@pytest.fixture(scope="module")
def training(tmp_path_factory):
    return Training(tmp_path_factory.mktemp("training"))


@pytest.fixture(scope="module")
def worker(tmp_path_factory):
    folder = tmp_path_factory.mktemp("teams")
    flags = ("--shared-memory", "--store", folder / "store", "--job-slots", 1)
    yield (worker := TeamsWorker("pytorch", folder, *flags, entries=ENTRIES))
    worker.stop()


@pytest.fixture(scope="module")
def victim(worker, training):
    """With a finished job, the model that it published, a data set, a lease and a region."""
    with ExitStack() as cleanup:
        client = cleanup.enter_context(worker.client(MARK)).pytorch
        job = training.submit(client, JOB, publish=MODEL, epochs=1)
        assert job.wait().state == "succeeded"
        memory = cleanup.enter_context(tempfile.NamedTemporaryFile(dir=wire.SHARED_MEMORY_FOLDER))
        memory.truncate(64)
        raw = cleanup.enter_context(worker.raw(MARK))
        key = Path(memory.name).name
        raw.call(pb.SystemSharedMemoryRegisterRequest(name=REGION, key=key, byte_size=64))
        yield client
        assert [*raw.call(pb.SystemSharedMemoryStatusRequest()).regions] == [REGION]
        assert client.published(MODEL).run(training.x)
        assert job.status().state == "succeeded"
        assert len(client.datasets()) == 1


def answer(raw, method, request):
    """All that the caller learns."""
    call = raw.channel.unary_stream(method.path)
    replies = call(request.SerializeToString(), metadata=raw.metadata(), timeout=HANG_SECONDS)
    try:
        return b"".join(replies).decode("latin-1")
    except grpc.RpcError as error:
        return f"{dict(error.trailing_metadata())[wire.REASON_TRAILER]} {error.details()}"


def naming(method, name):
    """Requests with that in each field of text in turn."""
    for field in method.request.DESCRIPTOR.fields:
        if field.type == FieldDescriptor.TYPE_STRING and not field.is_repeated:
            yield method.request(**{field.name: name})


@pytest.mark.parametrize("team", ["ads", "reader"])
def test_no_method_tells_anothers_name_from_a_free_one(worker, victim, team):
    (data_set,) = (each.id for each in victim.datasets())
    with worker.raw(MARK) as raw:
        (label,) = (each.label for each in raw.call(ListLeasesRequest()).leases)
    pairs = [(name, f"{name[:-1]}_") for name in (MODEL, JOB, REGION, data_set, label)]
    with worker.raw(team) as raw:
        if team == "ads":
            raw.open()
        for method in methods_of("pytorch").values():
            if method.request in (OpenLeaseRequest, CloseLeaseRequest):
                continue
            for request in (method.request(), *naming(method, "ads-absent")):
                assert MARK not in answer(raw, method, request), method.name
            if method.service.rpartition(".")[2] not in WITH_NAMES:
                continue
            for used, free in pairs:
                for one, other in zip(naming(method, used), naming(method, free), strict=True):
                    told = answer(raw, method, one).replace(used, free)
                    assert told == answer(raw, method, other), method.name


@pytest.mark.parametrize("team", ["ads", "reader"])
def test_no_route_does(worker, victim, team):
    def told(route, name):
        bodies = {
            "EmbeddingsRequest": {"model": name, "input": "a"},
            "RerankRequest": {"model": name, "query": "a", "documents": ["b"]},
        }
        body = json.dumps(bodies.get(route.takes, {})) if route.method == "POST" else None
        path = route.path.format(name=name, version=1)
        reply = worker.send(route.method, path, body, token=f"key-of-{team}")
        return reply.status, reply.content.decode().replace(name, "NAME")

    for route in ROUTES:
        assert MARK not in told(route, "ads-absent")[1], route.pattern
        for name in (MODEL, REGION):
            assert told(route, name) == told(route, f"{name}x"), route.pattern


def test_an_admin_sees_all_and_a_team_its_own(worker, victim):
    for team in (MARK, "ops"):
        with worker.client(team) as ob:
            assert MODEL in [each.name for each in ob.pytorch.published_models()]
            assert JOB in [each.name for each in ob.pytorch.jobs()]
            assert any(each.id.startswith(f"{MARK}-") for each in ob.pytorch.datasets())
    with fails("MODEL_NOT_FOUND", f"this token has '{MODEL}'"):
        victim.published(f"{MARK}-modle").run([1.0])


def test_a_job_reads_and_publishes_only_within_the_prefix(worker, victim, training):
    with worker.client("ads") as ob:
        for name, given in (
            (JOB, {}),
            ("ads-job", {"publish": MODEL}),
            ("ads-job", {"data": victim.datasets()[0].id}),
            ("ads-job", {"validation": victim.dataset(training.data)}),
        ):
            with fails("PERMISSION_DENIED", "start with 'ads-'"):
                training.submit(ob.pytorch, name, **given)
        with fails("PERMISSION_DENIED", "start with 'ads-'"):
            ob.pytorch.load(training.model).publish(MODEL)


def test_the_same_file_is_a_data_set_of_each_teams_own(worker, victim, training):
    with worker.client("ads") as ads, worker.client("ops") as ops, worker.client("hex") as other:
        own, plain = (each.pytorch.dataset(training.data) for each in (ads, ops))
        assert (own.id, victim.datasets()[0].id) == (f"ads-{plain.id}", f"{MARK}-{plain.id}")
        worker.change_tokens(hex={"prefix": plain.id[0]})
        assert plain.id not in [each.id for each in other.pytorch.datasets()]
        for team, unknown in (("hex", plain.id), ("ads", own.id[:-1])):
            with worker.raw(team) as raw, refused("DATA_SET_NOT_FOUND"):
                raw.call(GetDataSetRequest(id=unknown))

        job = training.submit(ops.pytorch, f"{MARK}-of-ops", data=own, epochs=ENDLESS)
        with fails("DATA_SET_IN_USE", "another token's job"):
            own.delete()
        job.cancel()
        own.delete()
        assert not ads.pytorch.datasets()


def test_a_region_is_its_own_tokens(worker, victim):
    place = {"shared_memory_region": {"string_param": REGION}}
    place["shared_memory_byte_size"] = {"int64_param": 16}
    tensor = {"name": "x", "datatype": "FP32", "shape": [1, 4], "parameters": place}
    with worker.raw("ads") as raw, refused("INVALID_ARGUMENT", "no shared-memory region"):
        raw.call(pb.ModelInferRequest(model_name="ads-model", inputs=[tensor]))


def test_submissions_at_once_stay_within_max_jobs(worker, training):
    with worker.client("small") as ob, ThreadPoolExecutor() as threads:
        arguments = training.arguments(ob.pytorch, epochs=ENDLESS)

        def submit(number):
            try:
                return ob.pytorch.submit(f"small-{number}", **arguments)
            except OutboardError as error:
                return error.reason

        outcomes = list(threads.map(submit, range(4)))
        jobs = [each for each in outcomes if each != "LIMIT_EXCEEDED"]
        assert len(jobs) == len(ob.pytorch.jobs()) == 2
        jobs[0].cancel()
        for job in (submit(4), jobs[1]):
            job.cancel()


def test_changes_are_logged_with_the_tokens_name(worker, victim, training):
    assert {"action": "submit-job", "job": JOB} in worker.audited(MARK)
    assert [each["model"] for each in worker.audited(MARK) if each["action"] == "publish"] == [
        MODEL
    ]
    name, before = "ads-a caller=ops", len(worker.audited("ads"))
    with worker.client("ads") as ob:
        model = ob.pytorch.load(training.model)
        served = [model.publish(name) for _ in range(2)][-1]
        served.rollback(1)
        ob.pytorch.published(name).unload()
        ob.pytorch.published(name).remove()
        job = training.submit(ob.pytorch, name, epochs=ENDLESS)
        job.set_lr(0.5)
        job.stop()
        job.cancel()
        eventually(lambda: job.status().end_time, 120)  # Its result may be on its way.
        job.delete()
    records = [each for each in worker.audited("ads")[before:] if "data_set" not in each]
    assert all(name in (each.get("model"), each.get("job")) for each in records)
    assert [(each["action"], each.get("version")) for each in records] == [
        *(("publish", "1"), ("publish", "2"), ("rollback", "1")),
        *(("unload", "all"), ("remove", "1,2")),
        *((f"{verb}-job", None) for verb in ("submit", "adjust", "stop", "cancel", "delete")),
    ]
