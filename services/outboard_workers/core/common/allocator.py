"""Tunes glibc's allocator in the worker's own processes. With another C library it does nothing."""

import ctypes

_LIBC = ctypes.CDLL(None)
_IS_GLIBC = hasattr(_LIBC, "gnu_get_libc_version")
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8


def reuse_large_blocks() -> None:
    """Keep freed blocks: page faults on fresh ones cost more than copying a message into them."""
    if _IS_GLIBC:
        _LIBC.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        _LIBC.mallopt(_M_TRIM_THRESHOLD, 128 << 20)


def share_one_arena() -> None:
    """``trim`` cannot shrink the arenas that other threads get, and the front has many threads."""
    if _IS_GLIBC:
        _LIBC.mallopt(_M_ARENA_MAX, 1)


def trim() -> None:
    if _IS_GLIBC:
        _LIBC.malloc_trim(0)
