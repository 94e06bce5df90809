"""Log lines, in one form for all of a worker's processes."""

import json
import logging
from datetime import UTC, datetime

#: Carries ``--log-format`` to the runtime processes.
FORMAT_VARIABLE = "OUTBOARD_LOG_FORMAT"


def configure(worker: str, style: str) -> None:
    """A record's ``extra={"fields": {...}}`` become keys in JSON, and KEY=VALUE in text."""
    handler = logging.StreamHandler()
    text = _Text(f"%(asctime)s %(levelname)s {worker}: %(message)s")
    handler.setFormatter(_Json(worker) if style == "json" else text)
    logging.getLogger().addHandler(handler)
    logging.getLogger("outboard_workers").setLevel(logging.INFO)


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:  # noqa: N802
        fields = (f"{key}={value}" for key, value in getattr(record, "fields", {}).items())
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
