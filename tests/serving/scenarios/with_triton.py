"""Run by test_protocol.py, in an environment that has tritonclient and Outboard's client."""

import json
import queue
import secrets
import sys

import numpy as np
import tritonclient.grpc as triton
from google.protobuf.descriptor import FieldDescriptor
from tritonclient.utils import InferenceServerException, np_to_triton_dtype, shared_memory

import outboard
from outboard.inference.v1 import inference_pb2 as ours

client = triton.InferenceServerClient(sys.argv[1])
auth = {"headers": {"authorization": "Bearer sesame"}}
a, b = np.arange(8, dtype="float32").reshape(2, 4), np.ones((2, 4), "float32")


def tensor(name, array):
    made = triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype))
    return made.set_data_from_numpy(array)


def status_of(call, *arguments, **options):
    try:
        call(*arguments, **options)
    except InferenceServerException as error:
        return error.status().removeprefix("StatusCode.")
    return "OK"


def same_on_the_wire(mine, theirs):
    for field in mine.fields:
        # KServe's fields, which Triton's clients pass over.
        if mine.name in ("RepositoryModelLoadResponse", "RepositoryModelUnloadResponse"):
            continue
        if (mine.name, field.name) == ("ModelMetadataResponse", "properties"):
            assert field.number not in theirs.fields_by_number  # So its clients pass over it.
            continue
        twin = theirs.fields_by_name[field.name]
        assert (field.number, field.type) == (twin.number, twin.type), field.full_name
        if field.type == FieldDescriptor.TYPE_MESSAGE:
            same_on_the_wire(field.message_type, twin.message_type)
        elif field.type == FieldDescriptor.TYPE_ENUM:
            numbers = [{v.name: v.number for v in each.enum_type.values} for each in (field, twin)]
            assert numbers[0].items() <= numbers[1].items()


def schema():
    theirs = triton.service_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"]
    for method in ours.DESCRIPTOR.services_by_name["GRPCInferenceService"].methods:
        same_on_the_wire(method.input_type, theirs.methods_by_name[method.name].input_type)
        same_on_the_wire(method.output_type, theirs.methods_by_name[method.name].output_type)


def descriptions():
    assert status_of(client.is_server_live) == "UNAUTHENTICATED"
    assert client.is_server_live(**auth)
    assert not client.is_server_ready(**auth)  # The model "training" is refused.
    client.unload_model("training", **auth)
    assert client.is_server_ready(**auth)
    assert status_of(client.load_model, "training", **auth) == "INVALID_ARGUMENT"
    assert client.is_model_ready("arithmetic", "1", **auth)
    assert not client.is_model_ready("nowhere", **auth)
    assert status_of(client.get_model_metadata, "nowhere", **auth) == "NOT_FOUND"
    assert {"statistics", "system_shared_memory"} <= {
        *client.get_server_metadata(**auth).extensions
    }
    metadata = client.get_model_metadata("arithmetic", as_json=True, **auth)
    assert metadata["inputs"][1] == {"name": "b", "datatype": "FP32", "shape": ["-1", "4"]}
    config = client.get_model_config("lookup", **auth).config
    assert (config.max_batch_size, config.input[0].dims, config.output[0].dims) == (8, [], [1])
    assert config.input[0].data_type == triton.model_config_pb2.TYPE_INT64


def inference():
    def counted():
        return client.get_inference_statistics("arithmetic", **auth).model_stats[0]

    before = counted()
    result = client.infer("arithmetic", [tensor("b", b), tensor("a", a)], request_id="7", **auth)
    assert (result.get_response().id, result.get_response().model_version) == ("7", "1")
    np.testing.assert_array_equal(result.as_numpy("difference"), a - b)
    wanted = [triton.InferRequestedOutput("difference")]
    inputs = [tensor("a", a), tensor("b", b)]
    result = client.infer(
        "arithmetic", inputs, outputs=wanted, compression_algorithm="gzip", **auth
    )
    assert result.as_numpy("sum") is None
    np.testing.assert_array_equal(result.as_numpy("difference"), a - b)
    assert status_of(client.infer, "arithmetic", inputs[:1], **auth) == "INVALID_ARGUMENT"
    for dtype in "? u1 u2 u4 u8 i1 i2 i4 i8 f2 f4 f8".split():  # noqa: SIM905
        echoed = client.infer("echo", [tensor("x", a.astype(dtype))], **auth).as_numpy("output")
        np.testing.assert_array_equal(echoed, a.astype(dtype), strict=True)

    # perf_analyzer stops unless the entry has a version, and these counts rise together.
    after = counted()
    assert (after.version, after.inference_count - before.inference_count) == ("1", 2)
    phases = after.inference_stats
    counts = {getattr(phases, f"compute_{each}").count for each in ("input", "infer", "output")}
    assert counts == {phases.success.count, phases.queue.count} == {after.execution_count}
    assert phases.success.ns > phases.compute_infer.ns > 0
    assert phases.fail.count == before.inference_stats.fail.count + 1


def streaming():
    answers = queue.Queue()
    client.start_stream(lambda result, error: answers.put((result, error)), **auth)
    for number, model in enumerate(("echo", "nowhere", "echo")):
        client.async_stream_infer(model, [tensor("x", a + number)], request_id=str(number))
    _, (_, error), (last, _) = (answers.get(timeout=60) for _ in range(3))
    client.stop_stream()
    assert "no model 'nowhere'" in error.message()
    assert last.get_response().id == "2"
    assert last.get_response().parameters["triton_final_response"].bool_param
    np.testing.assert_array_equal(last.as_numpy("output"), a + 2)


def sequences():
    def step(sequence, x, **flags):
        reply = client.infer(
            "tally", [tensor("x", np.float32([x]))], sequence_id=sequence, **flags, **auth
        )
        return reply.as_numpy("output").item()

    assert [step(7, 1, sequence_start=True), step("7", 10, sequence_start=True)] == [1, 10]
    assert [step(0, 5), step(7, 1, sequence_end=True), step("7", 10)] == [5, 2, 20]
    assert status_of(step, 7, 1) == "INVALID_ARGUMENT"
    assert status_of(step, 0, 1, priority=1) == "UNIMPLEMENTED"


def regions():
    client.unregister_system_shared_memory(**auth)
    client.unregister_cuda_shared_memory(**auth)
    key = f"/test-{secrets.token_hex(8)}"
    region = shared_memory.create_shared_memory_region("io", key, 64)
    try:
        shared_memory.set_shared_memory_region(region, [a])
        client.register_system_shared_memory("io", key, 64, **auth)
        assert client.get_system_shared_memory_status(**auth).regions["io"].byte_size == 64
        first = triton.InferInput("a", a.shape, "FP32").set_shared_memory("io", 32)
        wanted = [triton.InferRequestedOutput(name) for name in ("sum", "difference")]
        wanted[0].set_shared_memory("io", 32, offset=32)
        result = client.infer("arithmetic", [first, tensor("b", b)], outputs=wanted, **auth)
        np.testing.assert_array_equal(result.as_numpy("difference"), a - b)
        total = shared_memory.get_contents_as_numpy(region, np.float32, a.shape, offset=32).copy()
        np.testing.assert_array_equal(total, a + b)
        client.unregister_system_shared_memory("io", **auth)
        assert not client.get_system_shared_memory_status(**auth).regions
    finally:
        shared_memory.destroy_shared_memory_region(region)


def repository():
    def states():
        return {
            m.name: (m.state, m.reason) for m in client.get_model_repository_index(**auth).models
        }

    client.unload_model("arithmetic", **auth)
    assert states()["arithmetic"] == ("UNAVAILABLE", "unloaded")
    group = {"count": 2, "kind": "KIND_CPU"}
    config = json.dumps({"max_batch_size": 4, "dynamic_batching": {}, "instance_group": [group]})
    client.load_model("arithmetic", config=config, **auth)
    loaded = client.get_model_config("arithmetic", **auth).config
    assert (loaded.max_batch_size, loaded.instance_group[0].count) == (4, 2)
    client.load_model("arithmetic", **auth)
    assert states()["arithmetic"] == ("READY", "")

    with open(sys.argv[2], "rb") as file:  # noqa: PTH123
        content = file.read()
    client.load_model("sent", config="{}", files={"file:3/model.pt": content}, **auth)
    assert client.infer("sent", [tensor("x", a)], **auth).get_response().model_version == "3"
    client.unload_model("sent", **auth)
    escape = {"config": "{}", "files": {"file:1/../../model.pt": content}}
    assert status_of(client.load_model, "sent", **escape, **auth) == "INVALID_ARGUMENT"
    assert "sent" not in states()


def beside_our_client():
    with outboard.connect(pytorch=sys.argv[1], token="sesame") as ob:
        np.testing.assert_array_equal(ob.pytorch.published("echo").run(a)["output"], a)
        np.testing.assert_array_equal(ob.pytorch.tensor(a).numpy(), a)


for scenario in (
    schema,
    descriptions,
    inference,
    streaming,
    sequences,
    regions,
    repository,
    beside_our_client,
):
    scenario()
