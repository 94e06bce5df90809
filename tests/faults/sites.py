"""A worker under test, with a published model, and the processes that a fault can strike."""

import tempfile
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

import psutil

from tests.faults import traffic
from tests.support import COMMAND, Served


class Site:
    def __init__(self, name, files, folder, *flags, disks=None):
        self.name, self.files = name, files
        self.served = None
        self.temporary = Path(tempfile.mkdtemp(dir=disks.seen(folder) if disks else folder))
        self._environment = {"TMPDIR": str(folder / self.temporary.name)}
        # Half of the workers take large tensors through shared memory, and half through gRPC.
        sharing = ["--shared-memory"] * (name in ("pytorch", "tflite"))
        self._flags = ("--pool-size", 1, *sharing, *flags)
        self._command = [*disks.prefix, *COMMAND] if disks else COMMAND

    def start(self):
        self.served = Served(self.name, *self._flags, env=self._environment, command=self._command)
        self.address = self.served.address
        self.front = psutil.Process(self.served.process.pid)
        with self.served.connect() as ob:
            model = traffic.load_model(getattr(ob, self.name), self.name, self.files)
            #: What the model gives when nothing is wrong.
            self.expected = model.run(traffic.INPUTS[self.name])
            model.publish(traffic.PUBLISHED)

    def family(self):
        """The worker's processes, orphans included."""
        members = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if self._environment.items() <= process.environ().items():
                    members.append(process)
        return members

    def fork_server(self):
        return max(self.front.children(), key=psutil.Process.create_time)

    def instances(self):
        """The processes of published models. Only they map a workspace beside their link."""
        return [each for each in self.family() if each != self.front and links(each) == 2]

    def runtimes(self):
        """The processes of leases and of the pool."""
        return [each for each in self.family() if each != self.front and links(each) == 1]

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        if self.served:
            self.served.stop()


def links(process):
    """How many pieces of the memory between a front and its runtimes a process has mapped."""
    with suppress(OSError):
        return Path(f"/proc/{process.pid}/maps").read_text().count("memfd:outboard-link")
    return 0


class Sites(dict):
    """A worker of each name, started when it is first asked for."""

    def __init__(self, files, folder, **options):
        self._make = partial(Site, files=files, folder=folder, **options)
        self.stack = ExitStack()

    def __missing__(self, name):
        self[name] = self.stack.enter_context(self._make(name))
        return self[name]
