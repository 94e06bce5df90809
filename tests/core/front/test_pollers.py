"""The threads behind unary calls, with a queue of functions in place of gRPC's."""

import queue
import threading
from concurrent.futures import Future

import pytest

from outboard_workers.core.front import pollers


class Server:
    def __init__(self):
        self.arrivals = queue.SimpleQueue()
        self.pollers = pollers.Pollers(self.serve_next, most_threads=100)
        self.pollers.start()

    def serve_next(self):
        if not (arrival := self.arrivals.get()):
            self.arrivals.put(None)
            return False
        work, brief, done = arrival
        self.pollers.begin(may_be_brief=True)
        if not brief:
            self.pollers.keep_polling()
        work()
        done.set_result(threading.get_ident())
        return self.pollers.end(brief)

    def start(self, work=lambda: None, brief=True):
        self.arrivals.put((work, brief, done := Future()))
        return done

    def run(self, count):
        """The thread that served each of that many brief calls."""
        return [call.result(30) for call in [self.start() for _ in range(count)]]


@pytest.fixture
def server():
    made = Server()
    yield made
    made.pollers.close(lambda: made.arrivals.put(None))


@pytest.fixture
def no_watchdog(monkeypatch):
    monkeypatch.setattr(pollers.Pollers, "_watch", lambda _: None)


def test_a_run_of_brief_calls_comes_down_to_one_thread(no_watchdog, server):
    for _ in range(100):
        server.run(1)
    assert len(set(server.run(500))) == 1


def test_calls_that_are_expected_to_wait_overlap(no_watchdog, server):
    server.run(200)
    together = threading.Barrier(40, timeout=30)
    calls = [server.start(together.wait, brief=False) for _ in range(40)]
    assert len({call.result(60) for call in calls}) == 40


def test_brief_calls_that_stall_hold_up_nobody(server):
    release, stalled = threading.Event(), []
    for _ in range(20):
        server.run(100)
        stalled.append(server.start(release.wait))
    assert not any(call.done() for call in stalled)
    release.set()
    assert len({call.result(30) for call in stalled}) == 20
