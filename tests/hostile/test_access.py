"""Who may call what, for every method that a running worker serves and every handle field."""

from contextlib import ExitStack

import grpc
import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from grpc_health.v1 import health, health_pb2
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from outboard import wire
from outboard.v1.handle_pb2 import GetMemoryStatsRequest
from outboard.v1.tensor_pb2 import Tensor
from outboard_workers.core.spec import WorkerSpec
from tests.hostile.rpcs import scripts
from tests.hostile.rpcs.calls import HANG_SECONDS, send
from tests.hostile.rpcs.descriptors import handle_paths, is_map, methods_of
from tests.hostile.rpcs.stage import INFERENCE_TOKEN, OWNER_TOKEN, USER_TOKEN
from tests.support import SOAK, Raw

INFERENCE_SERVICES = {
    "inference.GRPCInferenceService",
    "outboard.inference.v1.GRPCInferenceService",
}
FOR_THE_INFERENCE_TOKEN = {
    f"/{service}/{name}"
    for service in INFERENCE_SERVICES
    for name in (
        *("ServerLive", "ServerReady", "ServerMetadata", "ModelReady", "ModelMetadata"),
        *("ModelConfig", "ModelStatistics", "ModelInfer", "ModelStreamInfer"),
    )
}
#: Served, but not listed, as the reflection library has no descriptor for it.
NEWER_REFLECTION = "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo"
NO_SUCH_METHOD = "/outboard.v1.LeaseService/Nothing"
STRANGERS = [
    {},
    *({"authorization": f"Bearer {each}"} for each in (OWNER_TOKEN[:-1], OWNER_TOKEN + "x")),
    *({"authorization": each} for each in ("", "Bearer", OWNER_TOKEN, f"Basic {OWNER_TOKEN}")),
    {"authorization": f"Bearer {INFERENCE_TOKEN.upper()}"},
    {"x-authorization": f"Bearer {OWNER_TOKEN}"},
]
#: The proto says that a plan's source is ignored here.
IGNORED = {"Split.plan.model", "Split.plan.file.handle"}
#: Only the PyTorch worker takes it, and tests/hub gives that one another lease's handle.
IGNORED |= {"Publish.pretrained.handle"}
#: A job takes them only by value.
IGNORED |= {"SubmitJob.spec.loss.weight.handle", "SubmitJob.spec.loss.pos_weight.handle"}
# The four share their front, so a quick run starts only one of them a second time.
PLAIN = [f"{worker} --plain-grpc" for worker in (wire.WORKERS if SOAK else ["tflite"])]


@pytest.fixture(params=[*wire.WORKERS, *PLAIN])
def stage(request, stages):
    return stages(*request.param.split())


def served(stage):
    """The path of every method, as the worker's reflection lists them."""
    with stage.caller() as owner:
        ask = reflection_pb2_grpc.ServerReflectionStub(owner.channel).ServerReflectionInfo

        def answer(**question):
            request = reflection_pb2.ServerReflectionRequest(**question)
            return next(ask(iter([request]), metadata=owner.metadata()))

        paths = {NEWER_REFLECTION}
        for listed in answer(list_services="").list_services_response.service:
            files = answer(file_containing_symbol=listed.name).file_descriptor_response
            file = FileDescriptorProto.FromString(files.file_descriptor_proto[0])
            (service,) = (s for s in file.service if f"{file.package}.{s.name}" == listed.name)
            paths |= {f"/{listed.name}/{method.name}" for method in service.method}
    return paths


def reason(caller, path, request=b""):
    """Why a call fails, or "OK". One message, and one in answer, fit a method of any shape."""
    answers = caller.channel.unary_stream(path)(
        request, metadata=caller.metadata(), timeout=HANG_SECONDS
    )
    try:
        next(answers, None)
    except grpc.RpcError as error:
        return dict(error.trailing_metadata()).get(wire.REASON_TRAILER, error.code().name)
    answers.cancel()
    return "OK"


def reasons(stage, headers, paths):
    """What each path answers to these headers beside a real lease's, which must come to no harm."""
    with stage.caller().open() as owner, ExitStack() as stack:
        caller = Raw(stage.address, **headers, **{wire.LEASE_HEADER: owner.grant.lease_id})
        stack.enter_context(caller.channel)
        found = {path: reason(caller, path) for path in paths}
        assert not owner.call(GetMemoryStatsRequest()).stats.live_handles
    return found


def test_the_descriptors_that_these_tests_walk_are_all_that_is_served(stage):
    ours = {method.path for method in methods_of(stage.worker).values()}
    aliases = {path.replace("outboard.inference.v1", "inference") for path in ours}
    paths = served(stage)
    assert {path for path in paths if not path.startswith("/grpc.")} == ours | aliases
    with stage.caller() as owner:
        assert reason(owner, NO_SUCH_METHOD) == "UNSUPPORTED"
        # Not a request of any method, so that nothing is opened or unloaded.
        found = {reason(owner, path, b"\xff") for path in paths if path.startswith("/outboard.")}
        assert found <= {"OK", "LEASE_REQUIRED", "INVALID_ARGUMENT"}
        assert reason(owner, NEWER_REFLECTION, b"\x3a\x00") == "OK"


def test_every_method_but_health_needs_a_token(stage):
    paths = served(stage) | {NO_SUCH_METHOD}
    checks = {path for path in paths if path.startswith(f"/{health.SERVICE_NAME}/")}
    assert len(checks) == len(health_pb2.DESCRIPTOR.services_by_name["Health"].methods)
    for headers in STRANGERS[:2]:
        found = reasons(stage, headers, paths)
        assert {path for path in paths if found[path] != "UNAUTHENTICATED"} == checks, headers
        assert found[f"/{health.SERVICE_NAME}/Check"] == "OK"


@pytest.mark.parametrize("headers", STRANGERS)
def test_what_is_nearly_a_token_is_none(stages, headers):
    (found,) = reasons(stages("tflite"), headers, ["/outboard.v1.LeaseService/CloseLease"]).values()
    assert found == "UNAUTHENTICATED"


def test_the_inference_token_reaches_published_models_and_nothing_else(stage):
    headers = {"authorization": f"Bearer {INFERENCE_TOKEN}"}
    paths = {path for path in served(stage) if not path.startswith(f"/{health.SERVICE_NAME}/")}
    found = reasons(stage, headers, paths)
    assert {path for path in paths if found[path] != "PERMISSION_DENIED"} == FOR_THE_INFERENCE_TOKEN

    with stage.scene() as scene, Raw(stage.address, **headers) as caller:
        infer, stream = scene.methods["ModelInfer"], scene.methods["ModelStreamInfer"]
        *by_value, in_shared_memory = scene.examples_of(infer)
        assert all(each.send(caller) for each in by_value)
        scene.play(in_shared_memory)
        assert in_shared_memory.send(caller).reason == "PERMISSION_DENIED"
        (streamed,) = send(caller, stream, in_shared_memory.requests).responses
        assert "PERMISSION_DENIED" in streamed.error_message


@pytest.mark.parametrize("token", [USER_TOKEN, OWNER_TOKEN], ids=["user", "admin"])
def test_users_and_admins_reach_every_method_and_no_other_tokens_lease(stage, token):
    paths = {path for path in served(stage) if not path.startswith("/grpc.")}
    with Raw(stage.address, authorization=f"Bearer {token}") as caller:
        found = {reason(caller, path, b"\xff") for path in paths}
        assert found <= {"OK", "LEASE_REQUIRED", "INVALID_ARGUMENT"}
        assert reason(caller, NEWER_REFLECTION, b"\x3a\x00") == "OK"
    if token == USER_TOKEN:
        methods = WorkerSpec.named(stage.worker).methods
        needing_lease = {method.path for method in methods if not method.lease_optional}
        found = reasons(stage, {"authorization": f"Bearer {token}"}, needing_lease)
        assert found.pop("/outboard.v1.LeaseService/CloseLease") == "OK"  # As for any that is gone.
        assert set(found.values()) == {"LEASE_UNKNOWN"}


def plant(message, path, handle):
    """Put a handle's id at the end of a chain of fields."""
    for field in path:
        if isinstance(message, Tensor):
            message.CopyFrom(Tensor(name=message.name))
        message = getattr(message, field.name)
        if is_map(field):
            message = message[min(message, default="any")]
        elif field.is_repeated:
            message = message[0] if message else message.add()
    message.id = handle


def holdings(scene):
    stats = scene.call(GetMemoryStatsRequest()).stats
    return stats.live_handles, stats.live_bytes


@pytest.mark.parametrize("worker", wire.WORKERS)
def test_no_field_takes_another_leases_handle(stages, worker):
    """In each valid request, in each place that can hold a handle, alone and in a batch."""
    with stages(worker).scene() as victim, stages(worker).scene() as thief:
        before, stolen, unread = holdings(victim), max(victim.kinds), set()
        for method in thief.methods.values():
            for path in handle_paths(method.request.DESCRIPTOR):
                for example in thief.examples_of(method):
                    (request, *_) = example.copy().requests
                    plant(request, path, stolen)
                    if send(thief, method, [request]).reason == "HANDLE_UNKNOWN":
                        break
                else:
                    unread.add(".".join([method.name, *(field.name for field in path)]))
                    continue
                outcome = thief.ask("RunBatch", steps=[scripts.step(request)])
                assert outcome.reason == "HANDLE_UNKNOWN" or "in a batch" in outcome.message
        assert holdings(victim) == before
    unread -= IGNORED
    assert not unread, f"no request in scripts.py makes the worker read {sorted(unread)}"
