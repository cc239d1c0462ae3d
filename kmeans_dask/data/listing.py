"""The files of an input, in their order, and whether they have changed."""

import contextlib
import fnmatch
import glob
import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Self

from kmeans_dask.data.fingerprints import fingerprint_files
from kmeans_dask.errors import DataError
from kmeans_dask.locations import Location, absolute, filesystem, is_url

#: What Spark, Hadoop and Arrow pass over. A name with = is a partition's folder.
_HIDDEN = re.compile(r"\..*|_[^=]*")


def files_of(pattern: Location, is_wanted: Callable[[str], Any] = bool) -> list[str]:
    """The files that a path, a folder or a glob names: those that are wanted, if any are."""
    fs, path = filesystem(pattern)
    if fs.exists(path):
        fixed, wild = path.split("/"), []
        matches = {path: fs.isdir(path)}
    else:
        parts = path.split("/")
        fixed = list(itertools.takewhile(lambda part: not glob.has_magic(part), parts))
        wild = parts[len(fixed) :]
        matches = {name: d["type"] == "directory" for name, d in fs.glob(path, detail=True).items()}
    found: set[str] = set()
    for name, is_folder in matches.items():
        found.update(fs.find(name) if is_folder else [name])
    files = [name for name in found if not _is_hidden(name.split("/")[len(fixed) :], wild)]
    if not files:
        note = " Names that start with _ or . are passed over." if found else ""
        raise DataError(
            f"{absolute(pattern)} does not exist, or matches no file. Check the path.{note}"
        )
    files = sorted(list(filter(is_wanted, files)) or files, key=_natural_order)
    return [fs.unstrip_protocol(name) for name in files] if is_url(pattern) else files


def names_in(fs: Any, path: str) -> set[str]:
    return {entry.rstrip("/").rpartition("/")[2] for entry in fs.ls(path, detail=False)}


def _is_hidden(names: list[str], wild: list[str]) -> bool:
    """A pattern can still ask for such a name, by spelling out its first character."""
    asked = [part for part in wild if part.startswith(("_", "."))]
    hidden = filter(_HIDDEN.fullmatch, names)
    return any(not any(fnmatch.fnmatchcase(name, part) for part in asked) for name in hidden)


def _natural_order(path: str) -> tuple[list[Any], str]:
    """As text, except that a run of digits is one number."""
    pieces = re.split(r"([0-9]+)", path)
    # A text keeps a digit at its end, so that it compares with a longer one as the names do.
    key: list[Any] = [int(piece) if i % 2 else f"{piece}0" for i, piece in enumerate(pieces)]
    key[-1] = pieces[-1]
    return key, path


@dataclass(frozen=True)
class Snapshot:
    """A table's files, as they were at one time."""

    name: str
    list_files: Callable[[], list[str]] = field(compare=False)
    files: list[str]
    stamp: str  #: Of their sizes and times.
    content: str | None  #: Of their bytes, if that was asked for.

    @classmethod
    def take(cls, name: str, list_files: Callable[[], list[str]], content: bool = False) -> Self:
        files = list_files()
        stamp = fingerprint_files(files)
        of_bytes = fingerprint_files(files, content=True) if content else None
        return cls(name, list_files, files, stamp, of_bytes)

    @contextlib.contextmanager
    def unchanged(self) -> Iterator[None]:
        """It raises unless the files are still the same after the block."""
        try:
            yield
        except DataError:
            self._confirm()  # A file that is being written can look damaged.
            raise
        self._confirm()

    def _confirm(self) -> None:
        if self.take(self.name, self.list_files, self.content is not None) != self:
            raise DataError(
                f"{self.name} changed while it was being converted. Try again when it is complete."
            )
