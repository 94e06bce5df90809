"""Turns a worker's flags and variables on this machine into a container's, with their mounts."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from outboard._client.files import writing
from outboard._client.launch import launcher
from outboard.errors import InvalidArgumentError

# The image has its own.
_LISTENERS = ("OUTBOARD_LISTEN", "OUTBOARD_HEALTH_LISTEN", "OUTBOARD_HTTP_LISTEN")
_PATH_FLAGS = (
    "--models",
    "--tokens",
    "--inference-token-file",
    "--tls-cert",
    "--tls-key",
    "--tls-client-ca",
)
#: Not those that name a path. A container has a cache of its own, which ends with it.
_HUB_VARIABLES = (
    "HF_TOKEN",
    "HF_ENDPOINT",
    "HF_HUB_OFFLINE",
    "HF_HUB_DISABLE_XET",
    "HF_HUB_DOWNLOAD_TIMEOUT",
    "HF_HUB_ETAG_TIMEOUT",
)
_STORE = "--store"
_CREDENTIAL_PREFIXES = {"s3": "AWS_", "gs": "GOOGLE_", "az": "AZURE_"}
_CREDENTIAL_FILES = (
    "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE",
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AZURE_FEDERATED_TOKEN_FILE",
    "GOOGLE_APPLICATION_CREDENTIALS",
    "GOOGLE_SERVICE_ACCOUNT",
    "GOOGLE_SERVICE_ACCOUNT_PATH",
)


class ContainerSettings:
    def __init__(self, worker: str, flags: Sequence[str], environment: Mapping[str, str]) -> None:
        #: By their paths in the container.
        self.mounts: dict[str, Any] = {}
        #: Whom the container must run as, to use the store's files. None: the image's user.
        self.user: str | None = None
        self.variables = {
            name: self._inside(name.replace("OUTBOARD_", "--").replace("_", "-").lower(), value)
            for name, value in launcher.without(_LISTENERS, environment).items()
            if name.startswith(("OUTBOARD_", "OTEL_"))
        }
        if worker == "pytorch":  # The others never reach the hub, and need not have its token.
            self.variables |= {n: environment[n] for n in _HUB_VARIABLES if n in environment}
        store = self.variables.pop("OUTBOARD_STORE", "")
        self.command = ["--supervised"]
        arguments = iter(flags)
        for argument in arguments:
            flag, equals, value = argument.partition("=")
            if flag == _STORE:
                store = value if equals else next(arguments, "")
            elif equals and flag in _PATH_FLAGS:
                self.command += [flag, self._inside(flag, value)]
            else:
                self.command.append(self._inside(self.command[-1], argument))
        if store:
            self.variables["OUTBOARD_STORE"] = self._store(store, environment)

    def _inside(self, flag: str, value: str) -> str:
        return self._mount(flag, Path(value)) if flag in _PATH_FLAGS and value else value

    def _store(self, location: str, environment: Mapping[str, str]) -> str:
        scheme, is_url, rest = location.partition("://")
        if not is_url or (scheme == "file" and rest.startswith("/")):
            folder = Path(unquote(rest) if is_url else location).expanduser()
            with writing(folder):
                folder.mkdir(parents=True, exist_ok=True)
            return self._mount_as_owner(_STORE, folder, writable=True)
        # A model is code, so a container gets credentials only for the cloud that it must reach.
        for name, value in environment.items():
            if name.startswith(_CREDENTIAL_PREFIXES.get(scheme, ())) and value:
                is_file = name in _CREDENTIAL_FILES
                self.variables[name] = self._mount_as_owner(name, Path(value)) if is_file else value
        return location

    def _mount_as_owner(self, setting: str, path: Path, writable: bool = False) -> str:
        target = self._mount(setting, path, writable)
        self.user = f"{path.stat().st_uid}:{path.stat().st_gid}"
        return target

    def _mount(self, setting: str, path: Path, writable: bool = False) -> str:
        if not path.exists():
            raise InvalidArgumentError(f"{setting} names {path}, which does not exist")
        target = f"/mnt/{setting.removeprefix('--')}"
        self.mounts[target] = {
            "Type": "bind",
            "Source": str(path.resolve()),
            "Target": target,
            "ReadOnly": not writable,
        }
        return target
