"""No request, however wrong, crashes or hangs a worker, or gets an error that blames the worker."""

import hypothesis
import pytest

from outboard import wire
from tests.hostile.rpcs.descriptors import methods_of
from tests.hostile.rpcs.mutations import mutators
from tests.hostile.rpcs.trial import COSTLY, Trial
from tests.support import SEED, SOAK

ROUNDS = 30 if SOAK else 4
_CHANGES_IN_A_ROUND = 3
SERVICES = [
    (worker, service.rpartition(".")[2])
    for worker in wire.WORKERS
    for service in sorted({method.service for method in methods_of(worker).values()})
]


def for_each_mutator(rounds):
    """Runs the function that it decorates."""
    settings = hypothesis.settings(
        max_examples=rounds,
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    return lambda test: hypothesis.seed(SEED)(settings(hypothesis.given(mutators)(test)))()


def try_a_change(trial, method, mutator):
    example = mutator.mutate(mutator.pick(trial.scene.examples_of(method)), trial.scene)
    trial.attempt(example, leased=not (method.lease_optional and mutator.chance(4)))


@pytest.mark.parametrize("worker", wire.WORKERS)
def test_every_method_has_a_request_that_succeeds(stages, worker):
    """Or the changes below would all be refused at the door."""
    with Trial(stages(worker)) as trial:
        outcomes = {each: trial.attempt(each, depth=0) for each in trial.scene.examples}
    assert {each.method for each in outcomes} == set(methods_of(worker).values())
    refused = [
        f"{each.method.name}: {outcome}" + "; write a valid request in scripts.py" * each.guessed
        for each, outcome in outcomes.items()
        if not outcome
    ]
    assert not refused, "\n".join(refused)


@pytest.mark.parametrize(("worker", "service"), SERVICES)
def test_changed_requests(stages, worker, service):
    methods = [each for each in methods_of(worker).values() if each.service.endswith(f".{service}")]
    with Trial(stages(worker)) as trial:

        @for_each_mutator(ROUNDS)
        def _(mutator):
            for method in methods * _CHANGES_IN_A_ROUND:
                if method.name not in COSTLY or mutator.chance(10):
                    try_a_change(trial, method, mutator)


@pytest.mark.parametrize("worker", wire.WORKERS)
def test_methods_in_any_order(stages, worker):
    """One service leaves state, such as a mode or a failed stream, that another then meets."""
    left_out = (*COSTLY, "Release", "Deallocate")
    methods = [each for each in methods_of(worker).values() if each.name not in left_out]
    methods = [each for each in methods if not each.service.startswith("outboard.inference")]
    with Trial(stages(worker)) as trial:

        @for_each_mutator(ROUNDS)
        def _(mutator):
            for method in mutator.random.choices(methods, k=10):
                try_a_change(trial, method, mutator)
                trial.attempt(mutator.pick(trial.scene.examples_of(mutator.pick(methods))), depth=0)
