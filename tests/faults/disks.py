"""Small disks that really fill up: a tmpfs each, in a mount namespace of the test's own."""

import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from outboard import wire
from tests.support import ROOT, lacking, tool

PAGE = 4096
_MOUNT = 'for each; do mount -t tmpfs -o size=48m tmpfs "$each" || exit; done; echo ready; exec cat'


def namespace(*flags):
    """The start of a command that runs in new namespaces."""
    command = [tool("unshare"), "--map-root-user", *flags]
    if subprocess.run([*command, "true"], capture_output=True).returncode:
        lacking("the right to make namespaces")
    return command


class Disks:
    """For commands that start with ``prefix``, ``folder`` and /dev/shm are small."""

    def __init__(self, folder):
        self.folder = folder
        self._holder = subprocess.Popen(
            [*namespace("--mount"), "sh", "-c", _MOUNT, "sh", folder, wire.SHARED_MEMORY_FOLDER],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._holder.stdout.readline()
        target = f"--target={self._holder.pid}"
        self.prefix = [tool("nsenter"), target, "--user", "--mount", "--preserve-credentials"]
        self.prefix.append(f"--wd={ROOT}")

    def seen(self, path):
        """Where this process finds a path of the namespace."""
        return Path(f"/proc/{self._holder.pid}/root{path}")

    def run(self, function, *arguments):
        """Calls a test module's function, with strings, in a process in the namespace."""
        name = function.__name__
        code = f"import sys; from {function.__module__} import {name}; {name}(*sys.argv[1:])"
        command = [*self.prefix, sys.executable, "-c", code, *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True)
        assert not done.returncode, done.stderr[-4000:]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._holder.communicate()


@contextmanager
def filled(folder, room=0):
    """Leaves only ``room`` bytes free on the folder's disk."""
    ballast, disk = Path(folder, "ballast"), os.statvfs(folder)
    assert disk.f_blocks * disk.f_frsize <= 48 << 20, "this is not one of the small disks"
    with ballast.open("wb") as file:
        ballast.unlink()
        if (size := disk.f_bavail * disk.f_frsize - room) > 0:
            os.posix_fallocate(file.fileno(), 0, size)
        yield


def rooms():
    """From nothing upwards, so that a write fails at ever later points, and in the end fits."""
    yield 0
    room = PAGE
    while room < 48 << 20:
        yield room
        room = max(room + PAGE, room * 3 // 2 // PAGE * PAGE)
