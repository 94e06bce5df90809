"""The process that downloads one model, and reports to the front in lines of JSON.

The hub's own client does the work, so its variables, token and cache apply as anywhere else.
"""

import errno
import json
import logging
import os
import re
import shutil
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path
from typing import Any

from huggingface_hub import constants, errors, hf_hub_download, model_info
from huggingface_hub.utils.tqdm import tqdm

from outboard.errors import (
    HubUnavailableError,
    ModelNotFoundError,
    OutboardError,
    OutOfSpaceError,
    PermissionDeniedError,
)
from outboard.wire import pretrained
from outboard.wire.pretrained import HubName
from outboard.wire.sizes import format_size
from outboard.wire.undumpable import make_undumpable
from outboard_workers.core.common import lifeline
from outboard_workers.hub import cache


def main() -> None:
    make_undumpable()  # It has the hub's token.
    # An exit, unlike the signal's own action, lets the client delete its unfinished file.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    lifeline.call_on_close(sys.stdin.fileno(), lambda: sys.exit(1))
    logging.disable()  # The worker's log has a format of its own.
    name = HubName.parse(sys.argv[1])
    try:
        try:
            with _explaining(name):
                commit, files = _from_hub(name)
        except HubUnavailableError as error:
            if not (cached := cache.find(name)):
                raise
            commit, files = cached
            if not constants.is_offline_mode():
                _tell(warning=f"{error.message}; using commit {commit} from the cache")
        source = str(name._replace(revision=commit))
        _tell(source=source, files={relative: str(path) for relative, path in files.items()})
    except OutboardError as error:
        _tell(reason=error.reason, message=error.message)


def _from_hub(name: HubName) -> tuple[str, dict[str, Path]]:
    repository = name.repository
    info = model_info(repository, revision=name.revision, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    if not re.fullmatch("[0-9a-f]{40}", commit := info.sha or ""):
        raise ValueError("its answer names no commit")
    source, done, total = str(name._replace(revision=commit)), 0, 0

    def advance(size: int) -> None:
        nonlocal done
        if total:
            done += size
            _tell(progress=[source, min(done, total), total])

    def download(file: str) -> Path:
        return Path(hf_hub_download(repository, file, revision=commit, tqdm_class=_bar(advance)))

    def read(file: str, size: int) -> bytes:
        with download(file).open("rb") as content:
            return content.read(size)

    present = {each.rfilename for each in info.siblings or ()}
    names = pretrained.needed(present, read, name.title)
    plans = [hf_hub_download(repository, each, revision=commit, dry_run=True) for each in names]
    total = sum(plan.file_size or 0 for plan in plans if plan.will_download)
    _check_space(total, name)
    _tell(progress=[source, 0, total])
    # Weights come last, so that a download that was cut short never looks whole.
    paths = [download(each) for each in names]
    snapshot = paths[0].parents[names[0].count("/")]
    cache.record(snapshot, name.revision, present)
    return commit, pretrained.files_in(snapshot, name.title)


def _bar(advance: Callable[[int], None]) -> Any:
    """The client reports progress only to a class like tqdm's."""

    class Bar(tqdm):
        def __init__(self, **_: object) -> None:
            super().__init__(disable=True)  # type: ignore[no-untyped-call]

        def update(self, n: float | None = 1) -> None:
            advance(int(n or 0))

        # With these two, Xet storage counts its traffic apart from the file's bytes.
        def update_transfer(self, _: int) -> None: ...
        def set_transfer_postfix_str(self, *_: object, **__: object) -> None: ...

    return Bar


def _check_space(size: int, name: HubName) -> None:
    root = Path(constants.HF_HUB_CACHE).absolute()
    if size > (free := shutil.disk_usage(next(filter(Path.exists, (root, *root.parents)))).free):
        raise OutOfSpaceError(
            f"{name.title} takes {format_size(size)}, and the worker's cache has "
            f"{format_size(free)} free; make room, or set HF_HUB_CACHE to a larger disk"
        )


@contextmanager
def _explaining(name: HubName) -> Iterator[None]:
    title = name.title
    try:
        yield
    except errors.GatedRepoError:
        raise PermissionDeniedError(
            f"{title} is gated; accept its terms on the hub, and give the worker that account's "
            "token in HF_TOKEN"
        ) from None
    except errors.RevisionNotFoundError:
        raise ModelNotFoundError(
            f"hf:{name.repository} has no branch, tag or commit {name.revision!r}"
        ) from None
    except (errors.RepositoryNotFoundError, errors.DisabledRepoError):
        raise _not_found(name) from None
    except errors.OfflineModeIsEnabled:
        raise HubUnavailableError(
            f"{title} is not in the worker's cache, and HF_HUB_OFFLINE forbids a download"
        ) from None
    except errors.HfHubHTTPError as error:
        status = error.response.status_code
        if status == HTTPStatus.NOT_FOUND:  # From a mirror, which gives no reason.
            raise _not_found(name) from None
        if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            raise PermissionDeniedError(
                f"the hub refuses {title} with status {status}; check the name's spelling, and "
                "the worker's HF_TOKEN"
            ) from None
        raise _unreachable(name, f"it answered with status {status}") from None
    except OutboardError:
        raise
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES, errno.ENOTDIR):
            raise OutOfSpaceError(
                f"{title} cannot be written to the worker's cache: {error.strerror}; set "
                "HF_HUB_CACHE to a folder that the worker can write to, and that has room"
            ) from None
        raise _unreachable(name, str(error.__cause__ or error)) from None
    except Exception as error:  # A proxy's page, or a failure in native code, can be anything.
        raise _unreachable(name, str(error) or type(error).__name__) from None


def _not_found(name: HubName) -> ModelNotFoundError:
    return ModelNotFoundError(
        f"the hub has no model {name.title}; check its spelling, or if it is private, give the "
        "worker a token that may read it, in HF_TOKEN"
    )


def _unreachable(name: HubName, cause: str) -> HubUnavailableError:
    cause = re.sub(r"https?://\S+", "its address", cause)  # A URL may hold a password or signature.
    return HubUnavailableError(
        f"the worker cannot get {name.title} from the hub: {' '.join(cause.split())[:200]}"
    )


def _tell(**report: object) -> None:
    os.write(sys.stdout.fileno(), f"{json.dumps(report)}\n".encode())


if __name__ == "__main__":
    main()
