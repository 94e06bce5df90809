"""The one way in to published models, from a request and a caller to outputs."""

import time
from collections.abc import Callable
from typing import TypeVar

from outboard.errors import (
    ModelNotFoundError,
    ModelNotReadyError,
    OutboardError,
    PermissionDeniedError,
)
from outboard_workers.core.front.auth import Access
from outboard_workers.core.front.calls import (
    Caller,
    ConcurrencyLimit,
    PolledCaller,
    Waiters,
    name_subject,
)
from outboard_workers.core.front.identity import Identity, Role
from outboard_workers.serving.front.conversion import fitted
from outboard_workers.serving.front.deployment import Deployment
from outboard_workers.serving.front.instance import Job
from outboard_workers.serving.front.messages import Header, Request, Response
from outboard_workers.serving.front.repository import Repository
from outboard_workers.serving.front.scheduler import RetiredError
from outboard_workers.serving.shared_memory import Regions
from outboard_workers.serving.workspace import Place

T = TypeVar("T")


class Inference:
    def __init__(self, repository: Repository, regions: Regions, access: Access) -> None:
        self.limit = ConcurrencyLimit()
        self.repository = repository
        self.regions = regions
        self.identify = access.identify

    def infer(self, request: Request, caller: Caller, read: Callable[[Response], T]) -> T:
        """What ``read`` makes of the response.

        It is given the outputs where the model left them, so that a protocol's own copy is the only
        one. It may run on another request's thread, and the instance waits until it returns.
        """
        try:
            return self._infer(request, caller, read)
        except OutboardError as error:
            name_subject(error, model=request.header.model, version=request.header.version)
            raise

    def _infer(self, request: Request, caller: Caller, read: Callable[[Response], T]) -> T:
        asked, identity = request.header, self.identify(caller)
        identity.check_name(asked.model, "model")
        with self.limit:
            places = self._locate(asked, identity) if asked.slices else ()
            while True:
                loaded = self._loaded(asked.model, asked.version)
                if isinstance(caller, PolledCaller):
                    caller.expect(brief=loaded is not None and loaded.scheduler.brief)
                deployment = loaded or self.repository.wake(
                    asked.model, asked.version, identity, Waiters([caller])
                )
                started = time.perf_counter_ns()
                try:
                    step = request.step if deployment.stateful else None
                    if step and not asked.version:
                        step = step._replace(live_since=deployment.live_since)
                    signature, given = deployment.signature, request
                    if (is_table := deployment.is_table) or asked.needs_fitting:
                        given = fitted(request, signature.inputs, deployment.float_type, is_table)
                    job = Job(given, signature.bind(given), places, caller, read, step)
                    result: T = deployment.scheduler.submit(job)
                    return result
                except RetiredError:
                    if deployment in self.repository.model(asked.model).serving.values():
                        raise  # Nothing took its place: the worker is stopping.
                except OutboardError as error:
                    deployment.statistics.count_failure(time.perf_counter_ns() - started)
                    name_subject(error, version=deployment.spec.version)
                    raise

    def find(self, name: str, version: str, caller: Caller) -> Deployment:
        """A version on standby is loaded first."""
        (identity := self.identify(caller)).check_name(name, "model")
        if deployment := self._loaded(name, version):
            return deployment
        with self.limit:
            return self.repository.wake(name, version, identity, Waiters([caller]))

    def _loaded(self, name: str, version: str) -> Deployment | None:
        try:
            return self.repository.model(name).find(version)
        except (ModelNotFoundError, ModelNotReadyError):
            return None

    def _locate(self, asked: Header, identity: Identity) -> tuple[Place, ...]:
        if identity.role < Role.USER:
            raise PermissionDeniedError("an inference token cannot use shared memory")
        return tuple(self.regions.locate(identity.name, each) for each in asked.slices)
