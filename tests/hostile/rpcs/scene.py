"""A lease that holds an object of every kind, and valid requests that use them."""

import re
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property

from google.protobuf.message import Message
from google.protobuf.text_format import MessageToString

from outboard.v1.lease_pb2 import EndLeaseRequest, OpenLeaseRequest
from outboard.wire.methods import Method
from tests.hostile.rpcs.calls import HANG_SECONDS, send
from tests.hostile.rpcs.descriptors import copy_of, handles_in, methods_of, values_in
from tests.support import Raw

#: Stands for the label of a lease that is opened to be ended.
SPARE_LEASE = "spare"
_LONG = re.compile(r"(?:\\[0-7]{3}[^\\\"]{0,20}){20,}|\S{200,}")


@dataclass(frozen=True, eq=False)
class Example:
    method: Method
    #: One, unless the method takes a stream.
    requests: list[Message | bytes]
    #: Sent before it each time, for a request that uses up what it needs.
    prelude: "Example | None" = None
    #: It needs a lease that has done nothing else.
    alone: bool = False
    #: Made from the descriptor and not written by hand, so it may be refused.
    guessed: bool = False

    @cached_property
    def handles(self):
        messages = (each for each in self.requests if isinstance(each, Message))
        return [handle for _, handle in handles_in(*messages)]

    def __str__(self):
        text = " | ".join(
            repr(each) if isinstance(each, bytes) else MessageToString(each, as_one_line=True)
            for each in self.requests
        )
        return f"{self.method.name} {_LONG.sub(lambda long: long[0][:40] + '...', text)[:1500]}"

    def send(self, caller, seconds=HANG_SECONDS):
        requests = self.requests
        if requests == [EndLeaseRequest(label=SPARE_LEASE)]:
            requests = [EndLeaseRequest(label=caller.call(OpenLeaseRequest()).label)]
        return send(caller, self.method, requests, seconds)

    def copy(self):
        return replace(self, requests=list(map(copy_of, self.requests)))


class Scene(Raw):
    def __init__(self, worker):
        super().__init__(worker.address, **worker.headers)
        self.methods = methods_of(worker.worker)
        self.examples = []
        #: The kind of each handle that the scene holds.
        self.kinds = {}
        self.open(ttl={"seconds": 3600})

    def request(self, rpc, /, **fields):
        return Example(self.methods[rpc], [self.methods[rpc].request(**fields)])

    def add(self, rpc, /, prelude=None, alone=False, **fields):
        """Write down an example."""
        self.examples.append(replace(self.request(rpc, **fields), prelude=prelude, alone=alone))
        return self.examples[-1]

    def add_stream(self, rpc, /, *messages):
        method = self.methods[rpc]
        self.examples.append(Example(method, [method.request(**each) for each in messages]))
        return self.examples[-1]

    def ask(self, rpc, /, **fields):
        """The outcome of a request, which is not written down."""
        return self.request(rpc, **fields).send(self)

    def play(self, example):
        """Send a request that must succeed, and keep what it makes."""
        outcome = example.send(self)
        assert outcome, f"{example.method.name}: {outcome}"
        for kind, handle in handles_in(*outcome.responses):
            self.kinds.setdefault(handle.id, kind)
        return outcome.responses[-1]

    def do(self, rpc, /, **fields):
        """Write down an example, and play it."""
        return self.play(self.add(rpc, **fields))

    def examples_of(self, method):
        return [each for each in self.examples if each.method is method]

    def guess_the_rest(self):
        """A method with no example takes each field from another's of the same name and type."""
        known = {}
        for example in reversed(self.examples):
            for described, value in example.requests[0].ListFields():
                known[_signature(described)] = value
        for method in self.methods.values():
            if not self.examples_of(method):
                fields = method.request.DESCRIPTOR.fields
                values = {f.name: known.get(_signature(f)) for f in fields if f.message_type}
                self.examples.append(Example(method, [method.request(**values)], guessed=True))

    @cached_property
    def seen(self):
        """The examples' messages by their type, and their strings by field name and under str."""
        seen = defaultdict(list)
        for example in self.examples:
            for described, value in values_in(example.requests[0]):
                for key in (described.name, str) if isinstance(value, str) else [type(value)]:
                    if value not in seen[key]:
                        seen[key].append(value)
        return seen


def _signature(described):
    return described.name, described.message_type, described.is_repeated
