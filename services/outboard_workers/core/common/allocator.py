"""Tunes glibc's allocator in the worker's own processes. With another C library it does nothing."""

import ctypes
import mmap

_LIBC = ctypes.CDLL(None)
_IS_GLIBC = hasattr(_LIBC, "gnu_get_libc_version")
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8
_MADV_HUGEPAGE = 14
_MADV_POPULATE_WRITE = 23


def reuse_large_blocks() -> None:
    """Keep freed blocks: page faults on fresh ones cost more than copying a message into them."""
    if _IS_GLIBC:
        _LIBC.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        _LIBC.mallopt(_M_TRIM_THRESHOLD, 128 << 20)


def share_one_arena() -> None:
    """``trim`` cannot shrink the arenas that other threads get, and the front has many threads."""
    if _IS_GLIBC:
        _LIBC.mallopt(_M_ARENA_MAX, 1)


def prefer_huge_pages(memory: memoryview) -> None:
    """For a large block that has yet to be touched."""
    _advise(memory, _MADV_HUGEPAGE)


def populate(memory: memoryview) -> None:
    """Take its page faults now, without the GIL. Another thread may be writing to it."""
    _advise(memory, _MADV_POPULATE_WRITE)


def trim() -> None:
    if _IS_GLIBC:
        _LIBC.malloc_trim(0)


def _advise(memory: memoryview, advice: int) -> None:
    """A kernel that does not know the advice refuses it, which costs only speed."""
    if _IS_GLIBC:
        start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        page = ctypes.c_void_p(start - start % mmap.PAGESIZE)
        _LIBC.madvise(page, ctypes.c_size_t(len(memory)), advice)
