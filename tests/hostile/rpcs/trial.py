"""Sends requests to a scene, and collects each different way in which the worker falls short.

The faults are collected and not raised, because a request's outcome depends on those before it,
which Hypothesis cannot replay. Each is reported with the shortest request that caused it.
"""

import random
import re
from collections import Counter

import grpc

from outboard import wire
from tests.hostile.rpcs import jobs, scripts
from tests.hostile.rpcs.calls import HANG_SECONDS
from tests.hostile.rpcs.descriptors import handles_in
from tests.support import SEED

#: These start a process or a converter, or wait, and so get fewer tries.
COSTLY = frozenset(
    {"Publish", "RepositoryModelLoad", "RepositoryModelUnload", "ConvertToTfLite", "ExportToOnnx"}
    | {"RollBackModel", "RemoveModel", "OpenLease", "CloseLease", "ConfigureDevices"}
    | {"SubmitJob", "SetJobLearningRate", "CancelJob", "DeleteJob", "ListLeases", "EndLease"}
)
#: A valid request can ask these to go on for years. They must stop when the caller leaves.
_OPEN_ENDED = frozenset({"Fit", "TimePieces", "WaitEvent", "WatchEvents", "RunBatch"})
_PATIENCE_SECONDS = 2
_FOLLOW_UPS = 3


class Trial:
    """A context manager, which fails at its end if there was any fault."""

    def __init__(self, stage, script=scripts.everything):
        self.scene = stage.scene(script)
        self.outcomes = Counter()
        self._stage, self._script = stage, script
        self._unleased = stage.caller()
        self._faults = {}
        self._random = random.Random(SEED)
        stage.news()

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        with self.scene, self._unleased:
            print(f"{self.outcomes.total()} requests: {dict(self.outcomes)}")
            if not failure:
                assert not self._faults, "\n\n".join(self._faults.values())
                assert self.scene.ask("GetMemoryStats"), "the lease no longer works"

    def attempt(self, example, leased=True, depth=2, causes=()):
        """Send a request. If it succeeds, go on to use what it made or changed."""
        if example.alone:
            with self._stage.caller().open() as caller:
                return self._judged(caller, example, causes)
        scene = self.scene
        if example.prelude:
            self._prepare(example.prelude)
        outcome = self._judged(scene if leased else self._unleased, example, causes)
        made = [(k, h) for k, h in handles_in(*outcome.responses) if h.id not in scene.kinds]
        if outcome and depth:
            for sequel in self._sequels(example, made):
                if self.scene is scene:
                    self.attempt(sequel, depth=depth - 1 if made else 0, causes=(*causes, example))
        if self.scene is scene:
            self._tidy(example, outcome, [handle for _, handle in made])
        return outcome

    def _prepare(self, example):
        if example.prelude:
            self._prepare(example.prelude)
        example.send(self.scene)

    def _judged(self, caller, example, causes):
        open_ended = example.method.name in _OPEN_ENDED and example not in self.scene.examples
        seconds = _PATIENCE_SECONDS if open_ended else HANG_SECONDS
        outcome = example.send(caller, seconds)
        self.outcomes[outcome.reason or outcome.code.name] += 1
        gave_up = open_ended and outcome.code is grpc.StatusCode.DEADLINE_EXCEEDED
        # A stream of inferences reports its failures in its messages, so the log is read too.
        _, traced, traceback = self._stage.news().rpartition("Traceback (most recent call last)")
        if traced or (outcome.is_fault and not gave_up):
            self._note((*causes, example), str(outcome), traceback if traced else "")
        if outcome.lost_the_lease and caller is self.scene:
            self.scene.__exit__()
            self.scene = self._stage.scene(self._script)
        return outcome

    def _sequels(self, example, made):
        """Valid requests, with what was made in the place of the scene's own of that kind."""
        scene, new = self.scene, dict(made)
        used = {handle.id for handle in example.handles}
        wanted = {id for id, kind in scene.kinds.items() if kind in new} if new else used

        def places(each):
            return [handle for handle in each.handles if handle.id in wanted]

        fitting = [
            each
            for each in (scene.examples if wanted else ())
            if each.method.name not in (*COSTLY, "Deallocate") and places(each)
        ]
        for each in self._random.sample(fitting, min(len(fitting), _FOLLOW_UPS)):
            sequel = each.copy()
            if new:
                place = self._random.choice(places(sequel))
                place.id = new[scene.kinds[place.id]].id
            yield sequel

    def _tidy(self, example, outcome, made):
        ask = self.scene.ask
        if made:
            ask("Release", handles=made)
        if outcome and example.method.name == "OpenLease":
            self._stage.caller(**{wire.LEASE_HEADER: outcome.responses[0].lease_id}).__exit__()
        elif example.method.name in COSTLY:
            if example.method.service.endswith(".JobService"):
                jobs.tidy(self.scene)
            for model in ask("RepositoryIndex").responses[0].models:
                ask("RemoveModel", name=model.name)
                if model.name != scripts.PUBLISHED:
                    ask("RepositoryModelUnload", model_name=model.name)
            ask("RepositoryModelLoad", model_name=scripts.PUBLISHED)

    def _note(self, story, problem, traceback):
        report = "\n".join([*map(str, story), f"  {problem[:400]}", traceback[-1500:]])
        ours = re.findall(r'File "(.*outboard.*)", line (\d+)', traceback)
        kind = ours[-1] if ours else (str(story[0])[:60], re.sub(r"\d+", "", problem))
        self._faults[kind] = min(report, self._faults.get(kind, report), key=len)
