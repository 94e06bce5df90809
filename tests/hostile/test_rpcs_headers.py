"""Wrong headers, on a method of each shape, through both of the front's servers."""

import pytest

from outboard import wire
from tests.hostile.rpcs import scripts

VALUES = [
    "",
    " ",
    "0",
    "-1",
    "+1",
    "1.5",
    "1 2",
    "0x1",
    "1" * 20,
    "9" * 21,
    "x" * 4000,
    "%s{}\\\"'",
]
NAMES = [wire.LEASE_HEADER, wire.SEQUENCE_HEADER, wire.REQUEST_ID_HEADER, "traceparent"]
RPCS = ["Heartbeat", "GetInfo", "ReadTensor", "Upload", "Download", "CopyAttached", "ModelReady"]


@pytest.mark.parametrize("flags", [[], ["--plain-grpc"]], ids=["express", "plain"])
def test_wrong_headers(stages, flags):
    stage, reasons = stages("tflite", *flags), set()
    with stage.scene(scripts.core) as scene:
        scene.guess_the_rest()
        lease = {wire.LEASE_HEADER: scene.grant.lease_id}
        for name in NAMES:
            for value in (*VALUES, scene.grant.lease_id[:-1]):
                scene.headers |= {name: value}
                for rpc in RPCS:
                    outcome = scene.examples_of(scene.methods[rpc])[0].send(scene)
                    named_no_lease = name == wire.LEASE_HEADER and outcome.lost_the_lease
                    assert named_no_lease or not outcome.is_fault, (rpc, name, value, outcome)
                    reasons.add(outcome.reason)
                scene.headers = {**stage.headers, **lease}
        assert scene.ask("GetInfo")
    assert reasons == {"", "INVALID_ARGUMENT", "LEASE_REQUIRED", "LEASE_UNKNOWN", "WRONG_REPLICA"}
