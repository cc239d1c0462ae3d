"""Where spilled rows go on a process's own disk, and how much of it they may take."""

import contextlib
import os
import shutil
import tempfile
import threading
import weakref
from pathlib import Path
from typing import NamedTuple

import psutil
from filelock import FileLock

from kmeans_dask.runtime import surroundings
from kmeans_dask.runtime.residents import Name, Resident
from kmeans_dask.runtime.settings import SpillSettings

_PREFIX = "kmeans-dask-spill-"
#: The owner holds the first as a lock. The second appears only after that, so a folder that has
#: it and is not locked was left by a process that died.
_LOCK, _CLAIMED = "lock", "claimed"
#: Shares of the disk's free space that stay free: by default, and whatever the limit says. Labels
#: and the report may have to go to the same disk.
_USUALLY_FREE, _ALWAYS_FREE = 1 / 2, 1 / 10
_IN_MEMORY = ("tmpfs", "ramfs")


class Room(NamedTuple):
    """What a process may spill."""

    parent: Path
    n_bytes: int
    least_free: int = 0  #: Of the disk. Workers that share one keep to this together.
    complaint: str | None = None


def room_for(settings: SpillSettings, processes: int = 1) -> Room:
    """For so many processes on this machine together."""
    parent = Path(settings.folder or surroundings.local_folder())
    nearest = next(folder for folder in (parent, *parent.parents) if os.access(folder, os.F_OK))
    complaint = None
    if is_in_memory(nearest):
        if not settings.folder:
            return Room(parent, 0, complaint=_not_spilling(parent, "it is in memory"))
        complaint = f"Rows spill to {parent}, which is in memory, so they take more than the limit."
    free = shutil.disk_usage(nearest).free
    least_free = int(free * (_ALWAYS_FREE if settings.limit else _USUALLY_FREE))
    allowed = processes * settings.limit if settings.limit else free
    return Room(parent, min(free - least_free, allowed), least_free, complaint)


def is_in_memory(folder: Path) -> bool:
    mounts = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    real = folder.resolve()
    return next((mounts[p] for p in (real, *real.parents) if p in mounts), "") in _IN_MEMORY


def _not_spilling(parent: Path, reason: object) -> str:
    return (
        f"Rows cannot spill to {parent} ({reason}), so more are read again. Name a folder on a "
        "disk in `compute.spill`, or in a program `kmeans-dask.spill` in Dask's configuration."
    )


class SpillFolder(Resident):
    """One executor's files in one process. It is made for the first, and only its user sees it."""

    def __init__(self, name: Name, settings: SpillSettings) -> None:
        self.settings = settings
        #: For the user, if spilling is not as they would expect.
        self.complaint: str | None = None
        self._lock = threading.RLock()
        self._room: Room | None = None
        self._taken = 0
        self._path: Path | None = None
        self._remove: weakref.finalize[..., SpillFolder] | None = None
        self._is_stopped = False
        super().__init__(name, settings)

    def prepare(self) -> Room:
        """The first call removes what killed processes have left."""
        with self._lock:
            if self._room is None:
                parent = Path(self.settings.folder or surroundings.local_folder())
                _sweep(parent)
                try:
                    self._room = room_for(self.settings)
                except OSError as error:
                    self._room = Room(parent, 0, complaint=_not_spilling(parent, error.strerror))
            return self._room

    def take(self, n_bytes: int) -> Path | None:
        """The folder, if it has room for so much more."""
        with self._lock:
            if self._is_stopped:
                return None
            room = self.prepare()
            self.complaint = room.complaint
            if self._taken + n_bytes > room.n_bytes:
                return None
            self._path = self._path or self._create(room.parent)
            if shutil.disk_usage(self._path).free - n_bytes < room.least_free:
                return None
            self._taken += n_bytes
            return self._path

    def give_back(self, n_bytes: int) -> None:
        with self._lock:
            self._taken -= n_bytes

    def stop(self, error: OSError) -> None:
        """Take no more, after a write has failed."""
        with self._lock:
            self._is_stopped = True
            self.complaint = _not_spilling(self.prepare().parent, error.strerror or error)

    def _create(self, parent: Path) -> Path:
        parent.mkdir(parents=True, exist_ok=True)
        path = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
        lock = FileLock(path / _LOCK, timeout=0, mode=0o600, thread_local=False)
        self._remove = weakref.finalize(self, _remove, path, lock, os.getpid())
        lock.acquire()
        (path / _CLAIMED).touch(0o600)
        return path

    def close(self) -> None:
        with self._lock:
            self._is_stopped = True
            if self._remove:
                self._remove()


def _remove(path: Path, lock: FileLock, owner: int) -> None:
    if os.getpid() == owner:  # A forked child shares the folder.
        shutil.rmtree(path, ignore_errors=True)
        lock.release()


def _sweep(parent: Path) -> None:
    with contextlib.suppress(OSError):
        for folder in parent.glob(f"{_PREFIX}*"):
            # A lock that is held raises `TimeoutError`, and another user's `PermissionError`.
            with contextlib.suppress(OSError):
                if (folder / _CLAIMED).exists() and not folder.is_symlink():
                    with FileLock(folder / _LOCK, timeout=0):
                        shutil.rmtree(folder)
