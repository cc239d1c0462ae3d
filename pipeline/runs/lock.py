"""One run of a job at a time. A killed run leaves nothing to clear by hand."""

import contextlib
import json
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock

from pipeline.errors import LockedError
from pipeline.runs.files import Folder


@contextlib.contextmanager
def locked(folder: Folder, seconds: float) -> Iterator[Callable[[], None]]:
    """Yields a function that raises if the lock has since been lost."""
    if not folder.is_local:
        with _lease(folder, max(seconds, 3)) as confirm:
            yield confirm
        return
    Path(folder.path).mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder.of(".lock"), blocking=False)
    try:
        lock.acquire()  # The operating system releases it when the process ends.
    except filelock.Timeout:
        raise _busy(folder) from None
    try:
        yield lambda: None
    finally:
        lock.release()


def _busy(folder: Folder) -> LockedError:
    return LockedError(f"Another run is using {folder.location}. Try again when it has ended.")


@contextlib.contextmanager
def _lease(folder: Folder, seconds: float) -> Iterator[Callable[[], None]]:
    """An object store has no locks, but only one writer can create the next numbered lease."""
    leases = folder / ".leases"
    earlier = list(filter(str.isdecimal, leases.names()))
    if earlier and leases.read_json(earlier[-1]).get("expires", 0) > time.time():
        raise _busy(folder)
    name, ended = f"{int(earlier[-1]) + 1 if earlier else 0:012}", threading.Event()

    def terms(expires: float) -> bytes:
        return json.dumps({"format": 1, "expires": expires}).encode()

    def renew() -> None:
        while not ended.wait(seconds / 3):
            with contextlib.suppress(OSError):
                leases.write(name, terms(time.time() + seconds))

    def confirm() -> None:
        if max(filter(str.isdecimal, leases.names()), default=None) != name:
            raise _busy(folder)

    try:
        leases.fs.pipe_file(f"{leases.path}/{name}", terms(time.time() + seconds), mode="create")
    except FileExistsError:
        raise _busy(folder) from None
    renewer = threading.Thread(target=renew, daemon=True)
    renewer.start()
    try:
        for old in earlier:
            leases.remove(old)
        yield confirm
    finally:
        ended.set()
        renewer.join()
        with contextlib.suppress(OSError):
            leases.write(name, terms(0))
