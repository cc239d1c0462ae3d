"""The lock that lets only one run of a job work at a time.

On a file system it is an operating system lock. On an object store it is a lease that expires. In
both cases, a killed run leaves nothing that must be removed by hand.
"""

import contextlib
import json
import threading
import time
import uuid
from collections.abc import Callable, Iterator

import filelock

from kmeans_pipeline.errors import LockedError
from kmeans_pipeline.runs.files import Folder

#: How often a lease is renewed within its lifetime. With three, one renewal can hang and be sent
#: again before the lease expires.
_RENEWALS = 3


def locked(folder: Folder, seconds: float) -> contextlib.AbstractContextManager[Callable[[], None]]:
    """Hold the lock of a job's folder, or raise LockedError if another run holds it.

    The `with` block gets a function that raises LockedError if the lock has since been lost.
    `seconds` is the lifetime of a lease on an object store.
    """
    return _file_lock(folder) if folder.is_local else _lease(folder, max(seconds, 3))


@contextlib.contextmanager
def _file_lock(folder: Folder) -> Iterator[Callable[[], None]]:
    """Lock `folder` on a file system. `FileLock` creates the folder if it is missing."""
    try:  # The operating system releases this lock when the process ends.
        lock = filelock.FileLock(folder.of(".lock"), blocking=False).acquire()
    except filelock.Timeout:
        raise _busy(folder) from None
    with lock:
        yield lambda: None


def _busy(folder: Folder) -> LockedError:
    return LockedError(f"Another run is using {folder.location}. Try again when it has ended.")


@contextlib.contextmanager
def _lease(folder: Folder, seconds: float) -> Iterator[Callable[[], None]]:
    """Lock `folder` on an object store, and yield a function that raises if the lock is lost.

    The lock is a lease: it expires after `seconds`, and a thread keeps renewing it. Raise
    LockedError if another run holds it.

    Leases are numbered files in `.leases/`, and the highest number is the current one. An object
    store has no locks, but a create-only write lets just one writer make the next file.
    """
    leases = Folder(folder.of(".leases"), seconds)
    leases_with_short_timeout = Folder(leases.location, seconds / _RENEWALS)
    holder, ended = uuid.uuid4().hex, threading.Event()
    earlier = [*filter(str.isdecimal, leases.names())]
    name = f"{int(earlier[-1]) + 1 if earlier else 0:012}"

    def content(expires: float) -> bytes:
        return json.dumps({"format": 1, "expires": expires, "holder": holder}).encode()

    def confirm() -> None:
        """Raise if a later lease exists. Renew first, so that the lease outlasts the next step."""
        leases.write(name, content(time.time() + seconds))
        if max(filter(str.isdecimal, leases.names()), default=None) != name:
            raise _busy(folder)

    def keep_renewing() -> None:
        while not ended.wait(seconds / _RENEWALS):
            with contextlib.suppress(OSError):  # Only `confirm` decides that the lease is lost.
                leases_with_short_timeout.write(name, content(time.time() + seconds))

    if earlier and leases.read_json(earlier[-1]).get("expires", 0) > time.time():
        raise _busy(folder)
    try:
        leases.fs.pipe_file(f"{leases.path}/{name}", content(time.time() + seconds), mode="create")
    except OSError as error:
        # If the store's reply was lost, the write is retried and fails on our own lease.
        existing = leases.read_json(name)
        if existing.get("holder") != holder:
            if existing or isinstance(error, FileExistsError):
                raise _busy(folder) from None
            raise
    confirm()
    renewer = threading.Thread(target=keep_renewing, daemon=True)
    renewer.start()
    try:
        leases.remove_entries(earlier)
        yield confirm
    finally:
        ended.set()
        renewer.join(seconds)
        with contextlib.suppress(OSError):  # If the release fails, the lease expires by itself.
            leases_with_short_timeout.write(name, content(expires=0))
