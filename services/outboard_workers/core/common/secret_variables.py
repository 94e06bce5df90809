"""The variables that the front keeps from the processes that it starts."""

import os
import re

_WORKER = ("OUTBOARD_TOKEN", "OUTBOARD_INFERENCE_TOKEN", "OUTBOARD_TLS", "OTEL_EXPORTER_")
_STORE = ("OUTBOARD_STORE", "AWS_", "GOOGLE_", "SERVICE_ACCOUNT", "AZURE_", "IDENTITY_", "MSI_")
#: Its token, and the folder of that token's file.
_HUB = ("HF_", "HUGGING_FACE_", "HUGGINGFACE_")
#: Such as those that a tokens file was filled in from. A proxy's URL may hold a password.
_BY_NAME = re.compile(
    r"(^|_)(TOKENS?|SECRETS?|PASSWORD|CREDENTIALS?|KEY|PROXY)($|_)", re.IGNORECASE
)


def runtime_environment() -> dict[str, str]:
    """Models are code, and have no business with any secret."""
    return {
        name: value
        for name, value in hub_environment().items()
        if not (name.startswith(_HUB) or _BY_NAME.search(name))
    }


def hub_environment() -> dict[str, str]:
    return {k: v for k, v in os.environ.items() if not k.startswith((*_WORKER, *_STORE))}
