"""Removing files with their owner. A forked child shares them, and must leave them alone.

A folder that is read in place of the input.
"""

import functools
import os
import re
import shutil
import tempfile
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from kmeans_dask.io.atomic import remove_folder
from kmeans_dask.io.filesystems import filesystem
from kmeans_dask.io.listing import names_in


def finalize_here(
    owner: object, function: Callable[..., Any], *arguments: Any
) -> Callable[[], Any]:
    """As `weakref.finalize`, but the function runs only in this process."""
    return weakref.finalize(owner, _call_in, os.getpid(), function, *arguments)


def _call_in(process: int, function: Callable[..., Any], *arguments: Any) -> None:
    if os.getpid() == process:
        function(*arguments)


#: The name of a copy. Those of 0.1.0 are Zarr groups, of which a kill may have left drafts.
_COPIES = re.compile(r"\.?input-[0-9a-f]{12}(-[0-9a-f]{8}|\.zarr(\.[0-9a-f]{8}\.partial(\.old)?)?)")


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


def copies_in(folder: str | None) -> list[str]:
    if folder is None:
        return []
    fs, path = filesystem(folder)
    return list(filter(_COPIES.fullmatch, names_in(fs, path))) if fs.exists(path) else []


def remove_other_copies(folder: str, keep: Copy | None) -> None:
    """Remove every copy but one from a folder that only the caller is using."""
    for location in (f"{folder}/{name}" for name in copies_in(folder)):
        if keep is None or location != keep.location:
            remove_folder(location)
