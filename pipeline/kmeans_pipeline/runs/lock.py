"""One run of a job at a time. A killed run leaves nothing to clear by hand."""

import contextlib
import json
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock

from kmeans_pipeline.errors import LockedError
from kmeans_pipeline.runs.files import Folder

#: Renewals in a lease's time. One may then hang and be sent again before the lease lapses.
_RENEWALS = 3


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
    lease, ended = _Lease(folder, seconds), threading.Event()
    lease.take()
    renewer = threading.Thread(target=lease.renew_until, args=(ended,), daemon=True)
    renewer.start()
    try:
        lease.remove_earlier()
        yield lease.confirm
    finally:
        ended.set()
        renewer.join(seconds)
        with contextlib.suppress(OSError):  # It lapses by itself.
            lease.release()


class _Lease:
    """An object store has no locks, but only one writer can create the next numbered lease."""

    def __init__(self, folder: Folder, seconds: float) -> None:
        self._folder = folder
        self._seconds = seconds
        self._leases = Folder(folder.of(".leases"), seconds)
        self._hurried = Folder(folder.of(".leases"), seconds / _RENEWALS)
        self._holder = uuid.uuid4().hex
        self._earlier = self._names()
        self._name = f"{int(self._earlier[-1]) + 1 if self._earlier else 0:012}"

    def _names(self) -> list[str]:
        return list(filter(str.isdecimal, self._leases.names()))

    def _terms(self, expires: float) -> bytes:
        return json.dumps({"format": 1, "expires": expires, "holder": self._holder}).encode()

    def _extended(self) -> bytes:
        return self._terms(time.time() + self._seconds)

    def take(self) -> None:
        leases = self._leases
        if self._earlier and leases.read_json(self._earlier[-1]).get("expires", 0) > time.time():
            raise _busy(self._folder)
        try:
            leases.fs.pipe_file(f"{leases.path}/{self._name}", self._extended(), mode="create")
        except OSError as error:
            # A write whose reply was lost is sent again, and then finds its own lease there.
            terms = leases.read_json(self._name)
            if terms.get("holder") != self._holder:
                if terms or isinstance(error, FileExistsError):
                    raise _busy(self._folder) from None
                raise
        self.confirm()

    def remove_earlier(self) -> None:
        for name in self._earlier:
            self._leases.remove(name)

    def renew_until(self, ended: threading.Event) -> None:
        while not ended.wait(self._seconds / _RENEWALS):
            with contextlib.suppress(OSError):  # Only `confirm` can tell whether it is lost.
                self._hurried.write(self._name, self._extended())

    def confirm(self) -> None:
        """It is lost only if a later one exists. Renewed first, it outlasts what follows."""
        self._leases.write(self._name, self._extended())
        if max(self._names(), default=None) != self._name:
            raise _busy(self._folder)

    def release(self) -> None:
        self._hurried.write(self._name, self._terms(0))
