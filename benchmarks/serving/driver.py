"""Times servers through tritonclient, in that client's environment. JSON in, and JSON out."""

import json
import secrets
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from typing import Any

import numpy as np
import psutil
import tritonclient.grpc as triton
import tritonclient.http as triton_http
from tritonclient.utils import InferenceServerException, shared_memory

from benchmarks.serving.plan import Figures, Target, Trial

_THROUGHPUT_ROUNDS = 9
_THROUGHPUT_SECONDS = 0.6


@contextmanager
def caller(target: Target, trial: Trial, x: Any) -> Iterator[Callable[[], Any]]:
    """A function that makes one call on a connection of its own, and returns the output."""
    options = {"headers": {"authorization": f"Bearer {target.token}"}} if target.token else {}
    own = [("grpc.max_receive_message_length", -1), ("grpc.use_local_subchannel_pool", 1)]
    given = triton.InferInput(target.input, x.shape, "FP32")
    wanted = triton.InferRequestedOutput(target.output)
    with triton.InferenceServerClient(target.address, channel_args=own) as client:
        if not trial.shared_memory:

            def call() -> Any:
                result = client.infer(
                    target.model, [given.set_data_from_numpy(x)], outputs=[wanted], **options
                )
                return result.as_numpy(target.output)

            yield call
            return
        name = f"benchmark-{secrets.token_hex(8)}"
        region = shared_memory.create_shared_memory_region(name, f"/{name}", 2 * x.nbytes)
        try:
            shared_memory.set_shared_memory_region(region, [x])
            client.register_system_shared_memory(name, f"/{name}", 2 * x.nbytes, **options)
            given.set_shared_memory(name, x.nbytes)
            wanted.set_shared_memory(name, x.nbytes, offset=x.nbytes)

            def call_in_place() -> Any:
                client.infer(target.model, [given], outputs=[wanted], **options)
                return shared_memory.get_contents_as_numpy(region, x.dtype, x.shape, x.nbytes)

            yield call_in_place
            with suppress(InferenceServerException):  # Triton replies before it lets go of it.
                client.unregister_system_shared_memory(name, **options)
        finally:
            shared_memory.destroy_shared_memory_region(region)


@contextmanager
def http_caller(target: Target, trial: Trial, x: Any) -> Iterator[Callable[[], Any]]:
    binary = trial.http == "binary"
    headers = {"content-type": "application/octet-stream" if binary else "application/json"}
    headers |= {"authorization": f"Bearer {target.token}"} if target.token else {}
    given = triton_http.InferInput(target.input, x.shape, "FP32")
    wanted = triton_http.InferRequestedOutput(target.output, binary)
    with triton_http.InferenceServerClient(target.address) as client:

        def call() -> Any:
            inputs = [given.set_data_from_numpy(x, binary)]
            result = client.infer(target.model, inputs, outputs=[wanted], headers=dict(headers))
            return result.as_numpy(target.output)

        yield call


def run(trial: Trial) -> dict[str, Figures]:
    x = np.random.default_rng(0).random(trial.shape, np.float32)
    targets, connect = trial.targets, http_caller if trial.http else caller
    with ExitStack() as stack:
        calls = {
            name: [
                stack.enter_context(connect(target, trial, x)) for _ in range(trial.clients or 1)
            ]
            for name, target in targets.items()
        }
        _check_agreement([np.array(each[0]()) for each in calls.values()])
        times: dict[str, list[float]] = {name: [] for name in targets}
        cpu = dict.fromkeys(targets, 0.0)
        for _ in range(trial.rounds):
            for name, target in targets.items():
                before = _cpu_seconds(target.pid)
                times[name] += (_timed(calls[name][0]) for _ in range(trial.calls))
                cpu[name] += _cpu_seconds(target.pid) - before
        rates: dict[str, list[float]] = {name: [] for name in targets}
        for _ in range(_THROUGHPUT_ROUNDS if trial.clients else 0):
            for name in targets:
                rates[name].append(_throughput(calls[name]))
    return {
        name: Figures(
            median=statistics.median(times[name]),
            p99=float(np.percentile(times[name], 99)) if len(times[name]) >= 200 else 0,
            throughput=statistics.median(rates[name] or [0]),
            cpu=cpu[name] / len(times[name]),
            memory=sum(each.memory_full_info().pss for each in _family(target.pid)),
        )
        for name, target in targets.items()
    }


def _check_agreement(answers: list[Any]) -> None:
    for answer in answers[1:]:
        if not np.allclose(answer, answers[0], rtol=1e-4, atol=1e-5):
            raise RuntimeError("the servers did not do the same work")


def _timed(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def _throughput(calls: list[Callable[[], Any]]) -> float:
    def keep_calling(call: Callable[[], Any]) -> int:
        count = 0
        while time.perf_counter() < start + _THROUGHPUT_SECONDS:
            call()
            count += 1
        return count

    start = time.perf_counter()
    with ThreadPoolExecutor(len(calls)) as threads:
        return sum(threads.map(keep_calling, calls)) / (time.perf_counter() - start)


def _family(pid: int) -> list[psutil.Process]:
    leader = psutil.Process(pid)
    return [leader, *leader.children(recursive=True)]


def _cpu_seconds(pid: int) -> float:
    return sum(sum(each.cpu_times()[:2]) for each in _family(pid))


if __name__ == "__main__":
    fields = json.load(sys.stdin)
    fields["targets"] = {name: Target(**each) for name, each in fields["targets"].items()}
    json.dump({name: asdict(each) for name, each in run(Trial(**fields)).items()}, sys.stdout)
