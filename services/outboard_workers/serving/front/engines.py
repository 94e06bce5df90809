"""Has a version's engine chosen, once, before any instance starts."""

import logging
import time

from outboard.errors import InvalidModelError, LeaseClosedError, LeaseLostError
from outboard_workers.core.common.internal_pb2 import ChooseEngineRequest
from outboard_workers.core.front.calls import Waiters
from outboard_workers.core.front.process import RuntimeProcess
from outboard_workers.serving.front.instance import VersionSpec

log = logging.getLogger(__name__)


def choose_engine(spec: VersionSpec) -> None:
    """The choice goes into its folder, unless that has one.

    It takes a process of its own, because an exporter may crash or hang, and keeps much memory.
    """
    if not (settings := spec.settings).engine:
        return
    request = ChooseEngineRequest(
        folder=str(spec.folder), settings=settings, input_positions=spec.config.input_positions
    )
    process = RuntimeProcess(spec.host, spec.quota, "model", spec.title)
    try:
        waiters = Waiters([], waits_until=time.monotonic() + settings.load_timeout_seconds, grace=0)
        process.call_internal(request, waiters)
    except LeaseLostError as error:
        if settings.engine != "auto":
            raise InvalidModelError(f"while the model was exported, {error.message}") from None
        log.warning("a model keeps its first engine, as the trial of another was lost: %s", error)
    finally:
        process.end(LeaseClosedError("the engine is chosen"))
