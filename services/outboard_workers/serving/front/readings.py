"""The metrics of published models, and of the store."""

from collections.abc import Iterator, Sequence

from outboard_workers.core.front.metrics import Reading
from outboard_workers.serving.front.model import Model
from outboard_workers.serving.front.stored import Stored


def of_models(models: Sequence[Model]) -> Iterator[Reading]:
    """Only a published name becomes a label, and there is a limit on those."""
    failed = sum(bool(each.failures) for each in models)
    yield Reading("models", "Published models.", len(models))
    yield Reading("models_failed", "Those with a version that cannot be loaded.", failed)
    ready, depth, requests, latency, queue = [], [], [], [], []
    for model in models:
        label, totals = {"model": model.name}, model.lifetime_totals()
        if model.failures or not model.is_unloaded:  # Or an alert would fire for it.
            ready.append((label, float(model.ready)))
        depth.append((label, sum(each.scheduler.depth for each in model.serving.values())))
        requests += [
            ({**label, "outcome": "success"}, totals.successes),
            ({**label, "outcome": "failure"}, totals.failures),
        ]
        if model.serving or totals.successes:  # Each is many series, which one on standby spares.
            latency.append((label, totals.latency))
            queue.append((label, totals.queue))
    yield Reading("model_ready", "1 if the model's live version can take a request.", ready)
    yield Reading("model_queue_depth", "Requests waiting for an instance.", depth)
    yield Reading("model_requests", "Finished requests to the model.", requests, "counter")
    yield Reading("model_request_seconds", "Answered requests' time.", latency, "histogram")
    yield Reading("model_queue_seconds", "The part of it spent waiting.", queue, "histogram")


def of_store(stored: Stored) -> Iterator[Reading]:
    usage = stored.catalog.objects.usage()
    times = [({"operation": name}, each.times) for name, each in usage.items()]
    failures = [({"operation": name}, each.failures) for name, each in usage.items()]
    yield Reading("store_up", "1 if the store answered the last poll.", int(not stored.problem))
    yield Reading("store_request_seconds", "Requests to the store.", times, "histogram")
    yield Reading("store_failures", "Those that failed.", failures, "counter")
