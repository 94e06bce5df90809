"""Tokens files, and a worker that has one."""

import json
import re
import secrets
import shlex

import outboard
from tests.serving.http.client import HttpWorker
from tests.support import Raw, eventually


def write_tokens(path, **entries):
    """Unless it says otherwise, each is a user with the secret key-of-NAME and the prefix NAME-."""
    lines = []
    for name, given in entries.items():
        entry = {"name": name, "token": f"key-of-{name}", "role": "user", "prefix": f"{name}-"}
        lines += ["[[tokens]]", *(f"{k} = {json.dumps(v)}" for k, v in (entry | given).items())]
    (staged := path.with_suffix(".new")).write_text("\n".join(lines))
    staged.replace(path)
    return path


def mount_secret(folder, **files):
    """As the kubelet updates a Secret's volume: each name is a link through ``..data``."""
    (version := folder / f"..{secrets.token_hex(4)}").mkdir(parents=True)
    for name, content in files.items():
        (version / name).write_bytes(content)
        if not (folder / name).is_symlink():
            (folder / name).symlink_to(f"..data/{name}")
    (folder / "..data_tmp").symlink_to(version.name)
    (folder / "..data_tmp").replace(folder / "..data")


def reloads(worker):
    return worker.log.count(": reloaded ")


class TeamsWorker(HttpWorker):
    """It has the two tokens of the flags, and those of a file."""

    def __init__(self, worker, folder, *flags, entries, **options):
        self.entries = entries
        self.tokens = write_tokens(folder / "tokens.toml", **entries)
        super().__init__(worker, "--tokens", self.tokens, *flags, **options)

    def change_tokens(self, **changes):
        """Returns once the worker has them. None revokes one."""
        before, entries = reloads(self), self.entries | changes
        self.entries = {name: each for name, each in entries.items() if each is not None}
        write_tokens(self.tokens, **self.entries)
        eventually(lambda: reloads(self) > before)

    def raw(self, name):
        return Raw(self.address, authorization=f"Bearer key-of-{name}")

    def client(self, name):
        options = outboard.Options(retry_for=0)
        return outboard.connect(
            **{self.worker: self.address}, token=f"key-of-{name}", options=options
        )

    def audited(self, caller):
        """The fields of that token's audit lines."""
        lines = map(shlex.split, re.findall(r": audit (.*)", self.log))
        records = (dict(field.split("=", 1) for field in line) for line in lines)
        return [record for record in records if record.pop("caller") == caller]
