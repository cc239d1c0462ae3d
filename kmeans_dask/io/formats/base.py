"""The interface of a format."""

import os
import re
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, ClassVar, NamedTuple

from kmeans_dask.errors import DataError, SettingError
from kmeans_dask.io.columns import Column, ColumnLookup
from kmeans_dask.io.filesystems import FileVersion
from kmeans_dask.io.manifest import Manifest, StoredFile
from kmeans_dask.io.options import ReadOptions
from kmeans_dask.io.source import Source


class Opened(NamedTuple):
    rows: Source
    members: ColumnLookup | None = None


class Format(ABC):
    #: What the setting `format` calls it, if its data lies in files.
    name: ClassVar[str | None] = None
    #: Whether `weights` and `reference` may be the names of its members.
    has_members: ClassVar[bool] = False
    #: Whether it has typed columns, from which the features are chosen.
    is_table: ClassVar[bool] = False
    #: Whether it may be many files whose rows follow one another.
    has_shards: ClassVar[bool] = False
    #: Those of `ReadOptions.given_settings` that have a meaning here.
    settings: ClassVar[frozenset[str]] = frozenset({"feature_dim", "nodata"})

    @property
    def is_stored(self) -> bool:
        return self.name is not None

    @abstractmethod
    def recognises(self, data: Any) -> bool:
        """Whether this format should open a path or an object, judged without reading it."""

    @abstractmethod
    def open(self, data: Any, options: ReadOptions) -> Opened:
        """Describe the rows. A format that is stored gets the manifest of its path as `data`."""

    def coded(self, data: Any, names: tuple[str, ...]) -> tuple[Any, dict[str, Column]]:
        """An object with codes in those columns of categories, and the columns as they were.

        A table's files are coded as they are read, and an array's numbers are their own codes.
        """
        return data, {}

    def open_column(
        self, data: Any, role: str, shape: tuple[int, ...], options: ReadOptions
    ) -> Source:
        """One number for each row of another input, whose rows have that shape."""
        raise DataError(f"{data} cannot hold the {role}. Give a Zarr array or a .npy file.")

    def likely_categories(self, data: Any, options: ReadOptions) -> dict[str, int]:
        return {}

    def members(self, data: Any, options: ReadOptions) -> ColumnLookup | None:
        """For an export. Where it can, it leaves the rows alone."""
        return self.open(data, options).members if options.id_column or options.carry else None

    def check_settings(self, data: Any, given: Iterable[str]) -> None:
        for name in given:
            if name not in self.settings:
                what = data if is_location(data) else f"a {type(data).__name__}"
                raise SettingError(f"{name} has no meaning for {what}. Leave it out.")


class FileFormat(Format):
    """One that is known by its files' endings."""

    name: ClassVar[str]
    endings: ClassVar[str]  #: As a regular expression.
    #: The endings of files that cannot hold rows of this format, and often lie beside its files.
    side_endings: ClassVar[tuple[str, ...]] = ()
    has_members = True

    def recognises(self, data: Any) -> bool:
        return is_location(data) and bool(re.search(rf"(?i)\.({self.endings})$", os.fspath(data)))

    def is_side(self, path: str) -> bool:
        return path.lower().endswith(self.side_endings)

    def side_files_of(self, location: str) -> dict[str, FileVersion]:
        """The files beside a data file that change its values, by their full paths."""
        return {}

    def one_file(self, manifest: Manifest, kind: str, options: ReadOptions) -> StoredFile:
        first, *others = manifest.stored_files(kind, options.trusts_marks)
        if others:
            raise DataError(
                f"{manifest} names {len(others) + 1} files, and the format {self.name} takes one. "
                "Name it, or join them into one file or a Zarr store."
            )
        return first


def is_location(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def is_instance(value: Any, module: str, *names: str) -> bool:
    """An instance check that imports nothing."""
    loaded = sys.modules.get(module)
    return loaded is not None and isinstance(value, tuple(getattr(loaded, n) for n in names))
