"""Two network namespaces, and a link between them that can be cut."""

import subprocess
from contextlib import ExitStack, contextmanager

from tests.faults.disks import namespace
from tests.support import tool

_HOLD = ["sh", "-c", "ip link set lo up && echo ready && exec cat"]


class Link(ExitStack):
    """A command that starts with ``prefixes[N]`` has the address ``hosts[N]``."""

    hosts = ("10.0.0.1", "10.0.0.2")

    def __init__(self):
        super().__init__()
        tool("ip")
        self.prefixes = []
        self._hold(namespace("--net"))
        second = self._hold([*self.prefixes[0], "unshare", "--net"])
        self._ip(0, f"link add link0 type veth peer name link0 netns {second}")
        for side, host in enumerate(self.hosts):
            self._ip(side, f"address add {host}/24 dev link0")
            self._ip(side, "link set link0 up")

    @contextmanager
    def cut(self):
        """Packets vanish, and neither side is told."""
        peers = list(enumerate(reversed(self.hosts)))
        for side, peer in peers:
            self._ip(side, f"neighbor replace {peer} dev link0 lladdr 02:00:00:00:00:99")
        try:
            yield
        finally:
            for side, peer in peers:
                self._ip(side, f"neighbor delete {peer} dev link0")

    def listening(self, side):
        """The address of each TCP port that is open there."""
        listed = subprocess.check_output([*self.prefixes[side], "ss", "-Hltn"], text=True)
        return {line.split()[3].rpartition(":")[0] for line in listed.splitlines()}

    def _hold(self, start):
        holder = self.enter_context(
            subprocess.Popen([*start, *_HOLD], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        )
        self.callback(holder.kill)
        assert holder.stdout.readline() == b"ready\n"
        enter = [tool("nsenter"), f"--target={holder.pid}", "--user", "--preserve-credentials"]
        self.prefixes.append([*enter, "--net"])
        return holder.pid

    def _ip(self, side, arguments):
        subprocess.run([*self.prefixes[side], "ip", *arguments.split()], check=True)
