"""Log lines, in one form for all of a worker's processes.

Native code writes to descriptors 1 and 2 as it likes, even half a line at a time. So in a JSON log
those lead to pipes, whose lines the front logs, and records have a descriptor of their own.
"""

import atexit
import faulthandler
import json
import logging
import os
import re
import threading
from datetime import UTC, datetime
from typing import TextIO

log = logging.getLogger(__name__)

#: Carries ``--log-format`` to the runtime processes.
FORMAT_VARIABLE = "OUTBOARD_LOG_FORMAT"

_STDOUT, _STDERR = 1, 2
_LINE_BYTES = 16 << 10
_FLUSH_SECONDS = 1

#: The descriptors 1 and 2 that the fork server starts with: for records, and for all else.
_runtime_output = (_STDERR, _STDERR)


def configure_front(worker: str, style: str) -> None:
    global _runtime_output
    _configure(worker, style, records := _own_copy(_STDERR))
    if style == "json":
        logging.raiseExceptions = False  # Or a log that cannot be written would feed on itself.
        faulthandler.enable(records)  # A front that crashes reads no pipe.
        # Two pipes, so that a runtime that fills one cannot block a thread that holds the GIL.
        _runtime_output = (records.fileno(), _logged_pipe("runtime", logging.INFO))
        os.dup2(pipe := _logged_pipe("front", logging.WARNING), _STDERR)
        os.close(pipe)
        atexit.register(os.close, _runtime_output[1])
        atexit.register(os.dup2, records.fileno(), _STDERR)


def runtime_output() -> tuple[int, int]:
    return _runtime_output


def configure_runtime(worker: str) -> None:
    _configure(worker, os.environ[FORMAT_VARIABLE], _own_copy(_STDOUT))
    os.dup2(_STDERR, _STDOUT)


def _configure(worker: str, style: str, stream: TextIO) -> None:
    """A record's ``extra={"fields": {...}}`` become keys in JSON, and KEY=VALUE in text."""
    handler = logging.StreamHandler(stream)
    text = _Text(f"%(asctime)s %(levelname)s {worker}: %(message)s")
    handler.setFormatter(_Json(worker) if style == "json" else text)
    logging.getLogger().addHandler(handler)
    logging.getLogger("outboard_workers").setLevel(logging.INFO)


def _own_copy(descriptor: int) -> TextIO:
    return os.fdopen(os.dup(descriptor), "w", errors="backslashreplace", closefd=False)


def _logged_pipe(source: str, level: int) -> int:
    """The end to write to. What was written is logged before the front exits, if that is closed."""
    reading, writing = os.pipe()

    def log_lines() -> None:
        with os.fdopen(reading, "rb") as pipe:
            while line := pipe.readline(_LINE_BYTES):
                if text := line.decode(errors="backslashreplace").rstrip():
                    log.log(level, "%s", text, extra={"fields": {"stderr": source}})

    reader = threading.Thread(target=log_lines, name=f"{source}-stderr", daemon=True)
    reader.start()
    atexit.register(reader.join, _FLUSH_SECONDS)
    return writing


def _quoted(value: object) -> str:
    """Or a name with a space in it could forge a field."""
    text = str(value)
    return json.dumps(text, ensure_ascii=False) if re.search(r'[\s"=]', text) else text


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:  # noqa: N802
        fields = (f"{key}={_quoted(value)}" for key, value in getattr(record, "fields", {}).items())
        line = " ".join([super().formatMessage(record), *fields])
        # Messages quote users' files, which must not be able to forge a line.
        return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line)


class _Json(logging.Formatter):
    def __init__(self, worker: str) -> None:
        super().__init__()
        self._worker = worker

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "worker": self._worker,
            "pid": record.process,
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info)
        return json.dumps(entry)
