"""A folder that is read in place of the input."""

import os
import shutil
import tempfile
import weakref
from dataclasses import dataclass


@dataclass(frozen=True, eq=False)
class Copy:
    location: str

    @classmethod
    def temporary(cls) -> "Copy":
        """A place that is removed when nothing in this process refers to it any longer."""
        folder = tempfile.mkdtemp(prefix="kmeans-dask-")
        copy = cls(f"{folder}/input")
        weakref.finalize(copy, _remove, folder, os.getpid())
        return copy


def _remove(folder: str, owner: int) -> None:
    if os.getpid() == owner:  # A forked child shares the folder.
        shutil.rmtree(folder, ignore_errors=True)
