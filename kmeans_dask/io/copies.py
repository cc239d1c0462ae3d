"""Converted copies of text tables, and the removal of temporary files."""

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
    """Call `function(*arguments)` when `owner` is garbage collected, but not in a forked child.

    It is `weakref.finalize` for temporary files, which a child shares and must not remove. Return
    the finalizer, which the caller can call to clean up sooner.
    """
    process = os.getpid()
    return weakref.finalize(owner, lambda: function(*arguments) if os.getpid() == process else None)


#: The name of a converted copy. Version 0.1.0 wrote Zarr groups, and may have left partial ones.
_COPIES = re.compile(r"\.?input-[0-9a-f]{12}(-[0-9a-f]{8}|\.zarr(\.[0-9a-f]{8}\.partial(\.old)?)?)")


@dataclass(frozen=True, eq=False)
class Copy:
    """A folder that holds a text table, such as a CSV file, converted to a binary form.

    Rows are read from this copy, so that the text is parsed only once.
    """

    location: str

    @classmethod
    def temporary(cls) -> "Copy":
        """Return a temporary copy, whose folder is removed when this object is collected."""
        folder = tempfile.mkdtemp(prefix="kmeans-dask-")
        copy = cls(f"{folder}/input")
        finalize_here(copy, lambda: shutil.rmtree(folder, ignore_errors=True))
        return copy


def copies_in(folder: str | None) -> list[str]:
    """Return the names of the converted copies of text tables in a folder.

    The list is empty if `folder` is None or does not exist.
    """
    if folder is None:
        return []
    fs, path = filesystem(folder)
    return list(filter(_COPIES.fullmatch, names_in(fs, path))) if fs.exists(path) else []


def remove_other_copies(folder: str, keep: Copy | None) -> None:
    """Remove all converted copies of text tables from a folder, except `keep`.

    No other process may be using the folder.
    """
    for location in (f"{folder}/{name}" for name in copies_in(folder)):
        if keep is None or location != keep.location:
            remove_folder(location)
