"""A part's spilled rows: each span's values as they were read, uncompressed, in one file.

The file is read and not mapped. Every byte goes through a checksum anyway, and under a map a file
that is cut short or a disk that fails would kill the process.
"""

import contextlib
import itertools
import os
import threading
import uuid
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kmeans_dask.data.finalizers import finalize_here
from kmeans_dask.exact.buffers import recycled
from kmeans_dask.exact.sparse import SparseRows, arrays_of
from kmeans_dask.runtime.reading import Block
from kmeans_dask.runtime.spill_folders import SpillFolder


class _Entry(NamedTuple):
    offset: int
    #: By role and in the file's order, each array's shape and type. Sparse rows have several.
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
                finalize_here(self, _remove, self._path, self.folder)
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
                values[role], *indices = arrays
                if indices:
                    values[role] = SparseRows(
                        values[role], indices[0], indices[1], entry.n_features
                    )
            return values
        return None

    def mark_damaged(self, span: int) -> None:
        self._damaged.add(span)


def _remove(path: Path, folder: SpillFolder) -> None:
    with contextlib.suppress(OSError):
        folder.give_back(path.stat().st_size)
        path.unlink()
