"""The disk tier of the chunk cache: spill files, their folder, and how much disk they may take.

Each partition has one file, with its values as they were read, uncompressed. The file is read and
not memory-mapped. Every byte goes through a checksum anyway, and with a map a truncated file or a
failing disk would kill the process.
"""

import contextlib
import os
import shutil
import tempfile
import threading
import uuid
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
from filelock import FileLock

from kmeans_dask.backends.reference.arrays import recycled
from kmeans_dask.backends.reference.rows import arrays_of, from_arrays
from kmeans_dask.engine import chunks, config
from kmeans_dask.io.copies import finalize_here

_PREFIX = "kmeans-dask-spill-"
#: Two files in each spill folder. The owner locks the first, and only then creates the second. So
#: a folder that has the second file and is not locked was left by a process that died.
_LOCK, _CLAIMED = "lock", "claimed"
#: The fractions of a disk's free space that stay free: by default, and even with a spill limit.
#: Labels and the report may have to go to the same disk.
_USUALLY_FREE, _ALWAYS_FREE = 1 / 2, 1 / 10


class SpillSpace(NamedTuple):
    """The disk space that is available for spill files."""

    parent: Path  #: The folder in which spill folders are made.
    n_bytes: int
    #: The bytes of the disk that must stay free. Every write checks this, so it also holds when
    #: several processes share the disk.
    least_free: int = 0
    warning: str | None = None  #: A warning for the user, if there is a problem with the folder.


def spill_space(settings: config.SpillSettings, processes: int = 1) -> SpillSpace:
    """Return the disk space that this many processes on this machine may spill to together."""
    parent = Path(settings.folder or config.local_folder())
    nearest = next(folder for folder in (parent, *parent.parents) if os.access(folder, os.F_OK))
    try:
        if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
            raise OSError(f"{nearest} is not a folder that can be written to")
        if (in_memory := is_in_memory(nearest)) and not settings.folder:
            raise OSError("it is in memory")
        free = shutil.disk_usage(nearest).free
    except OSError as error:
        return SpillSpace(parent, 0, warning=_cannot_spill(parent, error.strerror or error))
    spilled = 0  # The size of the spill files that all processes have there.
    with contextlib.suppress(OSError):  # Another fit may be removing its files.
        for file in parent.glob(f"{_PREFIX}*/*"):
            spilled += file.stat().st_size
    least_free = int((_ALWAYS_FREE if settings.limit else _USUALLY_FREE) * (free + spilled))
    n_bytes = min(free - least_free, processes * settings.limit if settings.limit else free)
    warning = f"Rows spill to {parent}, which is in memory, so they take more than the limit."
    return SpillSpace(parent, max(0, n_bytes), least_free, warning if in_memory else None)


def is_in_memory(folder: Path) -> bool:
    """Return whether a folder is on a file system that lives in RAM, such as a tmpfs."""
    mounts = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    real = folder.resolve()
    return next((mounts[p] for p in (real, *real.parents) if p in mounts), "") in ("tmpfs", "ramfs")


def _cannot_spill(parent: Path, reason: object) -> str:
    return (
        f"Rows cannot spill to {parent} ({reason}), so more are read again. Set `compute.spill` "
        "to a folder on a disk with room, or from Python `kmeans-dask.spill` in Dask's "
        "configuration."
    )


class SpillFolder(config.WorkerLocal):
    """The private folder for one executor's spill files in one process. It is made on first use."""

    def __init__(self, executor_id: str, settings: config.SpillSettings) -> None:
        self.settings = settings
        #: A message for the user, if rows do not spill as they would expect.
        self.warning: str | None = None
        self._lock = threading.RLock()
        self._space: SpillSpace | None = None
        self._allocated = 0
        self._path: Path | None = None
        self._on_close = contextlib.ExitStack()  #: Deletes the folder, once it exists.
        self._is_stopped = False
        super().__init__(executor_id, executor_id, settings)

    def prepare(self) -> SpillSpace:
        """Return the disk space for spill files, as it was measured on the first call.

        The first call also deletes the spill folders that dead processes left behind.
        """
        with self._lock:
            if self._space is None:
                _remove_abandoned_folders(Path(self.settings.folder or config.local_folder()))
                self._space = spill_space(self.settings)
            return self._space

    def allocate(self, n_bytes: int) -> Path | None:
        """Reserve `n_bytes` of disk space, and return the folder to write in, creating it if new.

        Return None if the spill limit or the disk has no room, or if spilling has stopped.
        """
        with self._lock:
            if self._is_stopped:
                return None
            space = self.prepare()
            self.warning = space.warning
            # The limit applies to the whole process, however many inputs are open in it.
            used = sum(folder._allocated for folder in SpillFolder.instances() if folder._path)
            is_unusable = space.warning and not space.n_bytes
            if is_unusable or used + n_bytes > (self.settings.limit or np.inf):
                return None
            if self._path is None:
                space.parent.mkdir(parents=True, exist_ok=True)
                path = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=space.parent))
                lock = FileLock(path / _LOCK, timeout=0, mode=0o600, thread_local=False)
                self._on_close.callback(finalize_here(self, _remove_folder, path, lock))
                lock.acquire()
                (path / _CLAIMED).touch(0o600)
                self._path = path
            if shutil.disk_usage(self._path).free - n_bytes < space.least_free:
                self.warning = _cannot_spill(space.parent, "the rest of its disk is to stay free")
                return None
            self._allocated += n_bytes
            return self._path

    def remove_file(self, path: Path) -> None:
        """Delete a spill file, and count its bytes as free again."""
        with contextlib.suppress(OSError), self._lock:
            self._allocated -= path.stat().st_size
            path.unlink()

    def stop(self, error: OSError) -> None:
        """Refuse all further allocations, because a write has failed."""
        with self._lock:
            self._is_stopped = True
            self.warning = _cannot_spill(self.prepare().parent, error.strerror or error)

    def close(self) -> None:
        with self._lock:
            self._is_stopped, self._path = True, None
            self._on_close.close()


def _remove_folder(path: Path, lock: FileLock) -> None:
    shutil.rmtree(path, ignore_errors=True)
    lock.release()


def _remove_abandoned_folders(parent: Path) -> None:
    """Delete the spill folders under `parent` whose processes have died."""
    with contextlib.suppress(OSError):
        for folder in parent.glob(f"{_PREFIX}*"):
            # A lock that is held raises `TimeoutError`, and another user's `PermissionError`.
            with contextlib.suppress(OSError):
                if (folder / _CLAIMED).exists() and not folder.is_symlink():
                    with FileLock(folder / _LOCK, timeout=0):
                        shutil.rmtree(folder)


#: The shape and type of each array of one chunk, by role and in the order of the file.
_Layouts = dict[str, list[tuple[tuple[int, ...], np.dtype[Any]]]]


class SpillFile:
    """A file on local disk that holds one partition's chunks as they were read, by chunk number.

    The file can be damaged or deleted at any time, so the caller must check what it gets back.
    """

    def __init__(self, folder: SpillFolder) -> None:
        self.n_bytes = 0
        self._folder = folder
        self._lock = threading.Lock()
        self._path: Path | None = None
        #: By chunk number, the chunk's offset in the file, and its layouts.
        self._places: dict[int, tuple[int, _Layouts]] = {}
        #: The chunks that were written. The caller removes one that it finds damaged.
        self.intact: set[int] = set()

    def put(self, number: int, values: chunks.Block) -> None:
        """Write the arrays of the partition's chunk `number`, or do nothing if there is no room.

        A chunk that was written before is overwritten in place. A failed write raises nothing, and
        stops further spilling into the folder.
        """
        n_bytes = sum(array.nbytes for array in values.values())
        layouts = {role: [(a.shape, a.dtype) for a in arrays_of(v)] for role, v in values.items()}
        try:
            if number not in self._places and (folder := self._folder.allocate(n_bytes)):
                with self._lock:  # The chunk gets a place at the end of the file.
                    if self._path is None:
                        self._path = folder / uuid.uuid4().hex
                        finalize_here(self, self._folder.remove_file, self._path)
                    self._places.setdefault(number, (self.n_bytes, layouts))
                    self.n_bytes += n_bytes
            if self._path and number in self._places:
                with os.fdopen(os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
                    file.seek(self._places[number][0])
                    for arrays in map(arrays_of, values.values()):
                        file.writelines(np.ascontiguousarray(array).data for array in arrays)
                self.intact.add(number)
        except OSError as error:
            self._folder.stop(error)

    def get(self, number: int, n_features: int) -> chunks.Block:
        """Return the arrays of chunk `number`, or raise `OSError` if they cannot all be read.

        The chunk must have been written with `put`, and its rows have `n_features` columns. Its
        bytes are not checked here.
        """
        (offset, by_role), values = self._places[number], chunks.Block()
        with open(str(self._path), "rb") as file:  # noqa: PTH123
            file.seek(offset)
            for role, layouts in by_role.items():
                arrays: Any = [recycled(*layout) for layout in layouts]
                if any(file.readinto(array.data) != array.nbytes for array in arrays):
                    raise OSError(f"{self._path} is too short")
                values[role] = from_arrays(arrays, n_features)
        return values
