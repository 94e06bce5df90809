"""What counts against a container's memory limit. Compose and the pods have their own tests."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from tempfile import TemporaryFile

import pytest

import outboard
from outboard._client.transport.transfer import upload_file
from outboard.errors import MemoryLimitExceededError
from tests.core.front.test_budget import hold, is_whole
from tests.deploy.programs import kernel_kills
from tests.support import eventually, fails


class Contained(ExitStack):
    def __init__(self, engine, **options):
        super().__init__()
        self.container = engine.containers.run(
            f"outboard-tflite:{outboard.__version__}",
            ["--no-token"],
            **{"mem_limit": "1g", "memswap_limit": "1g", "shm_size": "1g", **options},
            detach=True,
        )
        self.callback(self.container.remove, force=True, v=True)
        self.container.reload()

    def connect(self):
        address = f"{self.container.attrs['NetworkSettings']['IPAddress']}:7703"
        client = outboard.connect(tflite=address, options=outboard.Options(retry_for=120))
        return self.enter_context(client).tflite

    def write(self, path, mebibytes):
        done = self.container.exec_run(f"dd if=/dev/zero of={path} bs=1M count={mebibytes}")
        assert done.exit_code == 0, done.output


@pytest.fixture
def worker(engine):
    with Contained(engine) as made:
        yield made


def await_end(tensor, match):
    with fails("MEMORY_LIMIT_EXCEEDED", match):
        eventually(lambda: not is_whole(tensor))


def test_the_page_cache_does_not_count_and_shared_memory_does(worker):
    tensor = hold(worker.connect(), 500)
    worker.write("/tmp/cached", 700)
    assert is_whole(tensor)
    worker.write("/dev/shm/held", 300)
    await_end(tensor, "largest process")
    assert kernel_kills(worker.container) == 0


def test_uploads_to_a_scratch_in_memory_count_against_their_lease(engine):
    with Contained(engine, tmpfs={"/tmp": "size=1g"}) as worker, TemporaryFile() as file:
        file.truncate(450 << 20)
        tensor = hold(uploader := worker.connect(), 1)
        upload_file(uploader._driver.lease, file)
        assert is_whole(smaller := hold(worker.connect(), 350))
        await_end(tensor, r"held 4\d\d")
        assert is_whole(smaller)


def test_of_many_leases_that_grow_at_once_some_are_left_and_the_kernel_kills_none(worker):
    def grow(client):
        try:
            return is_whole(hold(client, 300))
        except MemoryLimitExceededError:
            return False

    clients = [worker.connect() for _ in range(8)]
    bystander = hold(worker.connect(), 20)
    with ThreadPoolExecutor(len(clients)) as threads:
        assert any(list(threads.map(grow, clients)))
    assert is_whole(bystander)
    assert kernel_kills(worker.container) == 0


def test_a_new_limit_is_followed(worker):
    tensor = hold(worker.connect(), 500)
    worker.container.update(mem_limit="680m", memswap_limit="680m")
    await_end(tensor, "limit is 680.0 MiB")


def test_a_process_that_the_kernel_killed_says_so(worker):
    """The front is frozen, so the kernel has to act."""
    tensor = hold(worker.connect(), 600)
    worker.container.kill("SIGSTOP")
    worker.write("/dev/shm/held", 500)
    worker.container.kill("SIGCONT")
    await_end(tensor, "the kernel killed this process")
