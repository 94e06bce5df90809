"""DeviceService."""

import resource
import sys

import psutil

from outboard.v1.device_pb2 import Device, ListDevicesRequest, ListDevicesResponse
from outboard_workers.core.runtime.context import Context
from outboard_workers.core.runtime.operations import operation

_MAXRSS_UNIT = 1 if sys.platform == "darwin" else 1024


@operation
def list_devices(request: ListDevicesRequest, context: Context) -> ListDevicesResponse:
    used = psutil.Process().memory_info().rss
    host = Device(
        name="cpu",
        type="CPU",
        gpu_id=-1,
        memory_limit=context.limits.memory_limit,
        memory_used=used,
        memory_peak=max(used, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * _MAXRSS_UNIT),
    )
    return context.runtime.devices(host)
