"""Every pod of the PyTorch worker is replaced, while it trains and serves."""

import http.client
import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from datetime import UTC, datetime
from functools import partial

import grpc
import numpy as np
import pytest

import outboard
from outboard.inference.v1.inference_pb2 import ModelInferRequest, ModelInferResponse
from tests.deploy.programs import only
from tests.jobs.training import ENDLESS, Training, when

SERVICE = "outboard-pytorch"
X = np.float32([[1, 2, 3, 4]])


class Load(ExitStack):
    """Repeats calls until it is closed, and keeps what each gave. It then raises any failure."""

    def __init__(self):
        super().__init__()
        self._over = threading.Event()
        self._threads = self.enter_context(ThreadPoolExecutor(16))

    def repeat(self, call, pause=0.02):
        results = [call()]

        def run():
            while not self._over.wait(pause):
                results.append(call())

        self.callback(self._threads.submit(run).result)
        self.callback(self._over.set)
        return results


def plain_grpc(channel, token, name):
    """As another project's client calls, with no retries."""
    infer = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
    inputs = [{"name": name, "datatype": "FP32", "shape": X.shape}]
    request = ModelInferRequest(model_name="net", inputs=inputs, raw_input_contents=[X.tobytes()])
    reply = infer(request.SerializeToString(), metadata=[("authorization", f"Bearer {token}")])
    return np.frombuffer(ModelInferResponse.FromString(reply).raw_output_contents[0], np.float32)


def plain_http(connection, token):
    headers = {"authorization": f"Bearer {token}", "content-type": "application/json"}
    connection.request(
        "POST", "/v1/models/net:predict", json.dumps({"instances": X.tolist()}), headers
    )
    return json.load(connection.getresponse())["predictions"][0]


def timed_status(job):
    status = job.status()
    return datetime.now(UTC), status


def starts_of(job, pods):
    """When each group of its replicas began to train, and from which step."""
    for pod in pods:
        log = pod.container.logs().decode()
        pids = re.findall(rf"the job '{job}' runs in process (\d+)", log)
        for line in log.splitlines():
            start = re.search(r"process (\d+) trains as rank 0 of \d+, from step (\d+)", line)
            if start and start[1] in pids:
                yield datetime.fromisoformat(json.loads(line)["time"]), int(start[2])


def test_it_fails_no_request_and_loses_no_step(cluster, node, tmp_path):
    training = Training(tmp_path)
    (folder := tmp_path / "claim").mkdir()
    node.add_claim("store", folder, "ReadWriteMany")
    values = {"replicas": 2, "drainSeconds": 30}
    shared = {
        "store": {"volume": {"persistentVolumeClaim": {"claimName": "store"}}},
        "jobs": {"timeoutSeconds": 15},  # So that a busy machine gets no replica taken for dead.
    }
    cluster.install(only("pytorch", **values) | shared)
    node.run_pods(2)
    node.connect_network(outside=False)
    token, domain = cluster.secret("outboard-token")["token"], f"{cluster.namespace}.svc"

    with ExitStack() as stack:
        worker, balanced = (
            stack.enter_context(outboard.connect(pytorch=f"{n}.{domain}:7701", token=token)).pytorch
            for n in (SERVICE, f"{SERVICE}-models")
        )
        with outboard.connect(pytorch=f"{SERVICE}.{domain}:7701", token=token) as ob:
            (net := ob.pytorch.load(training.model)).publish("net")
            (expected,), name = net.run(X).values(), net.inputs[0].name
            # They have no checkpoint but those of a hand-over.
            settings = {"epochs": ENDLESS, "checkpoint_seconds": 3600}
            training.submit(ob.pytorch, "alone", **settings)
            training.submit(ob.pytorch, "shared", replicas=2, **settings)
        alone, both = jobs = worker.job("alone"), worker.job("shared")
        when(alone, lambda status: status.step)
        when(both, lambda status: status.step and status.replicas == 2)

        model = balanced.published("net")
        channel = stack.enter_context(grpc.insecure_channel(f"{SERVICE}.{domain}:7701"))
        web = stack.enter_context(closing(http.client.HTTPConnection(f"{SERVICE}.{domain}", 8701)))
        with Load() as load:
            answers = [
                load.repeat(lambda: next(iter(model.run(X).values()))[0]),
                load.repeat(lambda: plain_grpc(channel, token, name)),
                load.repeat(lambda: plain_http(web, token)),
            ]
            histories = [load.repeat(partial(timed_status, job), 0.2) for job in jobs]
            cluster.install(only("pytorch", **values, podLabels={"release": "2"}) | shared)
            old = node.roll()
            steps = [max(status.step for _, status in history) for history in histories]
            when(alone, lambda status: status.step > steps[0])
            when(both, lambda status: status.step > steps[1] and status.replicas == 2)

        for each in answers:
            assert np.array(each) == pytest.approx(np.tile(expected, (len(each), 1)), abs=1e-5)
        pods = [*old, *node.pods.values()]
        for job, history in zip(jobs, histories, strict=True):
            assert not any(status.crashes for _, status in history)
            # At least its start, and the hand-over from the last of the old pods.
            starts = list(starts_of(job.name, pods))
            assert len(starts) >= 2
            for started_at, step in starts:
                assert all(status.step <= step for at, status in history if at < started_at)
        for job in jobs:
            job.stop()
        assert [job.wait().state for job in jobs] == ["succeeded"] * 2

    cluster.kubectl("rollout", "status", "statefulset", SERVICE, "--timeout=60s")
    assert [pod.container.wait()["StatusCode"] for pod in old] == [0, 0]
    # The second new pod may have come too late for any client to look for it.
    assert any(pod.count("outboard_model_requests_total") for pod in node.pods.values())
