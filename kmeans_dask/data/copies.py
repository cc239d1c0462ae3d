"""A folder that is read in place of the input."""

import functools
import shutil
import tempfile
from dataclasses import dataclass

from kmeans_dask.data.finalizers import finalize_here


@dataclass(frozen=True, eq=False)
class Copy:
    location: str

    @classmethod
    def temporary(cls) -> "Copy":
        """A place that is removed when nothing in this process refers to it any longer."""
        folder = tempfile.mkdtemp(prefix="kmeans-dask-")
        copy = cls(f"{folder}/input")
        finalize_here(copy, functools.partial(shutil.rmtree, folder, ignore_errors=True))
        return copy
