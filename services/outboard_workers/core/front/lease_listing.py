"""Open leases as ListLeases describes them."""

import time
from collections.abc import Iterator, Sequence
from datetime import timedelta

from outboard.v1.lease_pb2 import LeaseInfo
from outboard.wire.methods import Method
from outboard_workers.core.common import gpu_memory
from outboard_workers.core.front.leases import Lease
from outboard_workers.core.spec import INTERNAL_CALLS

#: The kernel counts CPU time in hundredths of a second.
_CPU_SAMPLE_SECONDS = 0.2


def describe(leases: Sequence[Lease], methods: Sequence[Method]) -> Iterator[LeaseInfo]:
    if not leases:
        return
    samples = [(time.monotonic(), each.process.cpu_seconds()) for each in leases]
    time.sleep(_CPU_SAMPLE_SECONDS)
    on_gpus = gpu_memory.by_pid()
    for lease, (sampled_at, cpu_before) in zip(leases, samples, strict=True):
        process, running = lease.process, lease.process.running
        now, cpu = time.monotonic(), process.cpu_seconds()
        info = LeaseInfo(
            label=lease.label,
            owner=lease.owner.name,
            client=lease.client,
            pid=process.pid,
            cpu_cores=max(cpu - cpu_before, 0) / (now - sampled_at),
            cpu_seconds=cpu,
            physical_bytes=process.physical_bytes(),
            gpu_bytes=on_gpus[process.pid],
        )
        info.age.FromTimedelta(timedelta(seconds=now - lease.opened_at))
        if running:
            number, began_at = running
            info.call = (INTERNAL_CALLS.get(number) or methods[number]).name
            info.call_time.FromTimedelta(timedelta(seconds=now - began_at))
        if not process.failure:
            yield info
