"""One run at a time may use a folder of unfinished work. This imports no torch, so a second run is refused at once."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from os import PathLike
from pathlib import Path

from filelock import FileLock, Timeout

from manyheads.errors import ManyheadsError
from manyheads.launch import is_main_process


class FolderInUse(ManyheadsError):
    pass


@contextmanager
def claimed(folder: str | PathLike[str] | None) -> Iterator[None]:
    """Hold the folder against other processes and threads. A thread may claim what it already holds.

    The system frees the lock when its process dies, so a killed run does not block its own resumption.
    """
    if folder is None or not is_main_process():
        yield
        return
    target = Path(folder).resolve()
    path = target.with_name(f".{target.name[:200]}.lock")
    lock = FileLock(path, blocking=False, is_singleton=True)
    try:
        lock.acquire()
    except Timeout:
        raise FolderInUse(
            f"another run is working in {folder}; wait for it to end, stop it, or choose another folder"
        ) from None
    except OSError as error:
        raise ManyheadsError(
            f"cannot write beside {folder}: {error.strerror}; choose a writable place"
        ) from error
    try:
        yield
    finally:
        if lock.lock_counter == 1:
            with suppress(OSError):  # Windows removes no open file, and filelock does that itself there
                path.unlink()
        lock.release()
