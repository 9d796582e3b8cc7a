import ctypes
import gc
import platform

M_TRIM_THRESHOLD = -1
M_MMAP_MAX = -4


def keep_freed_memory() -> None:
    """Stops glibc from handing each large buffer back to the kernel and faulting it in again.

    Decoding and training free and allocate the same sizes over and over.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, 1 << 30)


def collect_garbage_less_often() -> None:
    """By default, making many rows sets off full collections, each of which visits every module."""
    gc.set_threshold(50_000)
