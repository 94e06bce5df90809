import os
from contextlib import closing

import pytest

from outboard_workers.core.common import link


def test_how_a_process_ended_is_heard_though_it_left_a_call_unread():
    ours, theirs = link.create_channel()
    with closing(link.Link(ours, buffer := link.create_buffer())) as front:
        os.close(buffer)
        front.send(link.Kind.CALL)
        with theirs:
            theirs.send(link.exit_frame(-9))
        assert front.receive()[::2] == (link.Kind.EXIT, -9)
        with pytest.raises(ConnectionError):
            front.receive()
