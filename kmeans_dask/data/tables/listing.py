"""The files of a table, in their order, and whether they have changed."""

import fnmatch
import glob
import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from kmeans_dask.data.fingerprints import fingerprint_files
from kmeans_dask.errors import DataError
from kmeans_dask.locations import Location, absolute, filesystem, is_url

#: What Spark, Hadoop and Arrow pass over. A name with = is a partition's folder.
_HIDDEN = re.compile(r"\..*|_[^=]*")


def is_parquet(path: str) -> bool:
    return path.lower().endswith((".parquet", ".pq"))


def table_files(pattern: Location) -> list[str]:
    """The files that a path or a glob names. A folder stands for its Parquet files."""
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
        found.update(filter(is_parquet, fs.find(name)) if is_folder else [name])
    files = [name for name in found if not _is_hidden(name.split("/")[len(fixed) :], wild)]
    if not files:
        note = " Names that start with _ or . are passed over." if found else ""
        raise DataError(
            f"{absolute(pattern)} does not exist, or matches no file. Check the path.{note}"
        )
    files.sort(key=_natural_order)
    return [fs.unstrip_protocol(name) for name in files] if is_url(pattern) else files


def _is_hidden(names: list[str], wild: list[str]) -> bool:
    """A pattern can still ask for such a name, by spelling out its first character."""
    asked = [part for part in wild if part.startswith(("_", "."))]
    hidden = filter(_HIDDEN.fullmatch, names)
    return any(not any(fnmatch.fnmatchcase(name, part) for part in asked) for name in hidden)


def _natural_order(path: str) -> tuple[list[tuple[str, int]], str]:
    """As text, except that a run of digits is one number."""
    pieces = re.findall(r"([0-9]+)|(.)", path)
    return [("0", int(digits)) if digits else (other, 0) for digits, other in pieces], path


@dataclass(frozen=True)
class Snapshot:
    """A table's files, as they were at one time."""

    patterns: Sequence[Location]
    files: list[str]
    stamp: str  #: Of their sizes and times.
    content: str | None  #: Of their bytes, if that was asked for.

    @classmethod
    def take(cls, patterns: Sequence[Location], content: bool = False) -> Self:
        files = [file for pattern in patterns for file in table_files(pattern)]
        stamp = fingerprint_files(files)
        return cls(patterns, files, stamp, fingerprint_files(files, True) if content else None)

    def confirm(self) -> None:
        if self.take(self.patterns, self.content is not None) != self:
            raise DataError(
                f"{absolute(self.patterns[0])} changed while it was being converted. "
                "Try again when it is complete."
            )
