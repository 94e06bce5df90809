"""The Hugging Face Hub, which only the front reaches. A runtime process is given a folder."""

from outboard_workers.hub.fetching import Hub, Progress, Snapshot

__all__ = ["Hub", "Progress", "Snapshot"]
