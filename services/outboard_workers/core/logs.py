"""Log lines, in one form for all of a worker's processes."""

import logging


def configure(worker: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter(f"%(asctime)s %(levelname)s {worker}: %(message)s"))
    logger = logging.getLogger("outboard_workers")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
