import pytest

from tests.hostile.rpcs.stage import Stage


@pytest.fixture(scope="session")
def stages(tmp_path_factory):
    """Gives the worker with a name and flags, started when it is first asked for."""
    started = {}

    def stage(worker, *flags):
        if (worker, flags) not in started:
            started[worker, flags] = Stage(worker, tmp_path_factory.mktemp(worker), *flags)
        return started[worker, flags]

    yield stage
    for each in started.values():
        each.stop()
