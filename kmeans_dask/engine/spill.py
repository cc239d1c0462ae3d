"""Objects that own caches, of which a process has one copy however often they are sent to it.

Where spilled rows go on a process's own disk, and how much of it they may take.

A part's spilled rows: each span's values as they were read, uncompressed, in one file.

The file is read and not mapped. Every byte goes through a checksum anyway, and under a map a file
that is cut short or a disk that fails would kill the process.
"""

import contextlib
import itertools
import math
import os
import shutil
import tempfile
import threading
import uuid
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import psutil
from filelock import FileLock

from kmeans_dask.backends.reference.arrays import recycled
from kmeans_dask.backends.reference.sparse import arrays_of, from_arrays
from kmeans_dask.engine import config
from kmeans_dask.engine.chunks import Block
from kmeans_dask.engine.config import SpillSettings
from kmeans_dask.io.copies import finalize_here


class Name(NamedTuple):
    family: str  #: The same for all that serve one executor.
    own: str

    @classmethod
    def new(cls, family: str) -> "Name":
        return cls(family, uuid.uuid4().hex)


_lock = threading.RLock()
_residents: "weakref.WeakValueDictionary[Name, Resident]" = weakref.WeakValueDictionary()


class Resident(ABC):
    """Only its description is pickled. So it arrives empty, unless it lives there already."""

    def __init__(self, name: Name, *description: Any) -> None:
        """The arguments are those of the subclass, which calls this last."""
        self.name = name
        self._description = description
        _residents[name] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, (type(self), self.name, *self._description)

    @abstractmethod
    def close(self) -> None:
        """Free what it holds, for good."""

    @classmethod
    def here(cls, family: str | None = None) -> list[Self]:
        """Those in this process."""
        living = (reference() for reference in _residents.valuerefs())
        return [r for r in living if isinstance(r, cls) and family in (None, r.name.family)]


def _arrive(kind: type[Resident], name: Name, *description: Any) -> Resident:
    with _lock:
        return _residents.get(name) or kind(name, *description)


def close_family(family: str) -> None:
    for resident in Resident.here(family):
        resident.close()


_PREFIX = "kmeans-dask-spill-"
#: The owner holds the first as a lock. The second appears only after that, so a folder that has
#: it and is not locked was left by a process that died.
_LOCK, _CLAIMED = "lock", "claimed"
#: Shares of the disk's free space that stay free: by default, and whatever the limit says. Labels
#: and the report may have to go to the same disk.
_USUALLY_FREE, _ALWAYS_FREE = 1 / 2, 1 / 10
_IN_MEMORY = ("tmpfs", "ramfs")


class Room(NamedTuple):
    """What may be spilled."""

    parent: Path
    n_bytes: int
    #: Of the disk. Every write checks it, so all who share the disk keep to it.
    least_free: int = 0
    complaint: str | None = None


def room_for(settings: SpillSettings, processes: int = 1) -> Room:
    """For so many processes on this machine together."""
    parent = _parent_for(settings)
    nearest = next(folder for folder in (parent, *parent.parents) if os.access(folder, os.F_OK))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        reason = f"{nearest} is not a folder that can be written to"
        return Room(parent, 0, complaint=_not_spilling(parent, reason))
    complaint = None
    if is_in_memory(nearest):
        if not settings.folder:
            return Room(parent, 0, complaint=_not_spilling(parent, "it is in memory"))
        complaint = f"Rows spill to {parent}, which is in memory, so they take more than the limit."
    free = shutil.disk_usage(nearest).free
    share = _ALWAYS_FREE if settings.limit else _USUALLY_FREE
    least_free = int(share * (free + _bytes_spilled_in(parent)))
    allowed = processes * settings.limit if settings.limit else free
    return Room(parent, max(0, min(free - least_free, allowed)), least_free, complaint)


def _parent_for(settings: SpillSettings) -> Path:
    return Path(settings.folder or config.local_folder())


def _bytes_spilled_in(parent: Path) -> int:
    total = 0
    with contextlib.suppress(OSError):  # Another fit may be ending.
        for file in parent.glob(f"{_PREFIX}*/*"):
            total += file.stat().st_size
    return total


def is_in_memory(folder: Path) -> bool:
    mounts = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    real = folder.resolve()
    return next((mounts[p] for p in (real, *real.parents) if p in mounts), "") in _IN_MEMORY


def _not_spilling(parent: Path, reason: object) -> str:
    return (
        f"Rows cannot spill to {parent} ({reason}), so more are read again. Set `compute.spill` "
        "to a folder on a disk with room, or from Python `kmeans-dask.spill` in Dask's "
        "configuration."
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
        self._remove: Callable[[], object] | None = None
        self._is_stopped = False
        super().__init__(name, settings)

    def prepare(self) -> Room:
        """The first call removes what killed processes have left."""
        with self._lock:
            if self._room is None:
                parent = _parent_for(self.settings)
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
            # The limit is the process's, however many inputs are open in it.
            taken = sum(folder._taken for folder in SpillFolder.here() if folder._path)
            if taken + n_bytes > (self.settings.limit or math.inf):
                return None
            if room.complaint and not room.n_bytes:
                return None
            self._path = self._path or self._create(room.parent)
            if shutil.disk_usage(self._path).free - n_bytes < room.least_free:
                self.complaint = _not_spilling(room.parent, "the rest of its disk is to stay free")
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
        self._remove = finalize_here(self, _remove_folder, path, lock)
        lock.acquire()
        (path / _CLAIMED).touch(0o600)
        return path

    def close(self) -> None:
        with self._lock:
            self._is_stopped = True
            if self._remove:
                self._remove()
            self._path = None


def _remove_folder(path: Path, lock: FileLock) -> None:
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


class _Entry(NamedTuple):
    offset: int
    #: By role and in the file's order, each array's shape and type.
    forms: dict[str, list[tuple[tuple[int, ...], np.dtype[Any]]]]
    n_features: int


class SpillFile:
    """A cache. Whoever reads from it checks the values."""

    def __init__(self, folder: SpillFolder) -> None:
        self.folder = folder
        self.n_bytes = 0
        self._lock = threading.Lock()
        self._path: Path | None = None
        self._entries: dict[int, _Entry] = {}
        self._damaged: set[int] = set()

    def holds(self, span: int) -> bool:
        return span in self._entries and span not in self._damaged

    def put(self, span: int, values: Block) -> None:
        """If there is room. A span that was damaged takes its old place."""
        try:
            entry = self._entries.get(span) or self._new_entry(values)
            if entry is None or self._path is None:
                return
            descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o600)
            with os.fdopen(descriptor, "wb") as file:
                file.seek(entry.offset)
                for array in itertools.chain(*map(arrays_of, values.values())):
                    file.write(np.ascontiguousarray(array).data)
        except OSError as error:
            self.folder.stop(error)
            return
        self._entries[span] = entry
        self._damaged.discard(span)

    def _new_entry(self, values: Block) -> _Entry | None:
        n_bytes = sum(array.nbytes for array in values.values())
        if (folder := self.folder.take(n_bytes)) is None:
            return None
        with self._lock:
            if self._path is None:
                self._path = folder / uuid.uuid4().hex
                finalize_here(self, _remove_file, self._path, self.folder)
            offset, self.n_bytes = self.n_bytes, self.n_bytes + n_bytes
        forms = {role: [(a.shape, a.dtype) for a in arrays_of(v)] for role, v in values.items()}
        return _Entry(offset, forms, values["rows"].shape[1])

    def get(self, span: int) -> Block | None:
        """None unless as many bytes can be read as were written."""
        entry = self._entries[span]
        values: dict[str, Any] = {}
        with contextlib.suppress(OSError), open(str(self._path), "rb") as file:  # noqa: PTH123
            file.seek(entry.offset)
            for role, forms in entry.forms.items():
                arrays: Any = [recycled(*form) for form in forms]
                if any(file.readinto(array.data) != array.nbytes for array in arrays):
                    return None
                values[role] = from_arrays(arrays, entry.n_features)
            return values
        return None

    def mark_damaged(self, span: int) -> None:
        self._damaged.add(span)


def _remove_file(path: Path, folder: SpillFolder) -> None:
    with contextlib.suppress(OSError):
        folder.give_back(path.stat().st_size)
        path.unlink()
