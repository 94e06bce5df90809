"""Has a worker download a model from the hub, with progress."""

from collections.abc import Iterator
from functools import partial

from outboard._client.transport.lease import Lease
from outboard._client.transport.progress import Progress, with_progress
from outboard.errors import UnsupportedError
from outboard.v1.hub_pb2 import FetchModelRequest, FetchModelResponse
from outboard.wire.pretrained import HubName


def fetch_model(lease: Lease, name: str) -> str:
    """The name with its commit, which the lease's replica now has in its cache."""

    def follow(report: Progress | None, messages: Iterator[bytes]) -> str:
        source = name
        for reply in map(FetchModelResponse.FromString, messages):
            source = reply.source
            if report and reply.total_bytes:
                report(reply.done_bytes, reply.total_bytes)
        return source

    HubName.parse(name)  # A message cannot hold every string.
    request = FetchModelRequest(name=name)
    try:
        return with_progress(lambda report: lease.read_stream(request, partial(follow, report)))
    except UnsupportedError:  # The request that has the name will get a clearer refusal.
        return name
