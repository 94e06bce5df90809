"""Keeps Hugging Face's libraries off the network. Only the front downloads."""

import os

_VARIABLES = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    # By default, transformers fetches native kernels from the hub, and runs them.
    "USE_HUB_KERNELS": "0",
    # We report missing weights ourselves, and keep to a process's own count of threads.
    "TRANSFORMERS_VERBOSITY": "error",
    "TOKENIZERS_PARALLELISM": "false",
}


def go_offline() -> None:
    """In each runtime process, before those libraries are imported. It overrides the operator."""
    os.environ.update(_VARIABLES)
