"""Make new tensors cheap. These settings hold for a whole process, so only the command line makes them."""

import ctypes
import os
import sys

# The options of glibc's `mallopt`.
_TRIM_THRESHOLD = -1
_MMAP_THRESHOLD = -3


def tune_allocation() -> None:
    # torch then asks Linux for huge pages, which makes a large new tensor far cheaper to fill.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        # glibc would hand each freed activation back to Linux, which clears its pages again for the next one.
        mallopt(_MMAP_THRESHOLD, 16 * 2**20)
        mallopt(_TRIM_THRESHOLD, 128 * 2**20)
