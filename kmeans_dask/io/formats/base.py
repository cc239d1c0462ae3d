"""`Format`, the interface of a kind of input.

To add a file format, subclass `FileFormat` in a module of this package, and list it in
`formats/__init__.py`. `numpy_files.py` is a short example.
"""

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
    """What a format returns for an input: its rows, and its other columns if it has any."""

    rows: Source
    members: ColumnLookup | None = None


class Format(ABC):
    """A kind of input, such as Parquet files or a pandas frame. `format_of` returns one.

    Attributes
    ----------
    name : str or None
        The value of the setting `format` that selects it. None for objects in memory.
    is_stored : bool
        Whether the data lies in files or an object store.
    is_table : bool
        Whether the data has typed columns, from which the features are chosen.
    has_members : bool
        Whether `weights` and `reference` may name columns or arrays inside the input.
    has_shards : bool
        Whether an input may be many files whose rows follow one another.
    settings : frozenset of str
        The format-specific arguments of `open_points` that it accepts.
    """

    name: ClassVar[str | None] = None
    is_table: ClassVar[bool] = False
    has_members: ClassVar[bool] = False
    has_shards: ClassVar[bool] = False
    settings: ClassVar[frozenset[str]] = frozenset({"feature_dim", "nodata"})

    @property
    def is_stored(self) -> bool:
        return self.name is not None

    @abstractmethod
    def recognises(self, data: Any) -> bool:
        """Return whether this format should open a path or an object, without reading it."""

    @abstractmethod
    def open(self, data: Any, options: ReadOptions) -> Opened:
        """Describe an input's rows and columns. For a path, `data` is that path's `Manifest`."""

    def coded(self, data: Any, names: tuple[str, ...]) -> tuple[Any, dict[str, Column]]:
        """Return a frame with numeric codes in the named category columns, and the originals.

        Only frames in memory change. Table files are coded as they are read, and an array's numbers
        are their own codes.
        """
        return data, {}

    def open_column(
        self, data: Any, role: str, shape: tuple[int, ...], options: ReadOptions
    ) -> Source:
        """Open `data` as the "weights" or "reference" of another input, as `role` says.

        `shape` is that of the other input's grid of rows.
        """
        raise DataError(f"{data} cannot hold the {role}. Give a Zarr array or a .npy file.")

    def likely_categories(self, data: Any, options: ReadOptions) -> dict[str, int]:
        """Return a table's text columns that suit `one_hot`, with their numbers of values."""
        return {}

    def members(self, data: Any, options: ReadOptions) -> ColumnLookup | None:
        """Return the input's columns for an export, if possible without opening its rows."""
        return self.open(data, options).members if options.id_column or options.carry else None

    def check_settings(self, data: Any, given: Iterable[str]) -> None:
        """Raise if one of the settings named in `given` has no meaning for this format."""
        for name in given:
            if name not in self.settings:
                what = data if is_location(data) else f"a {type(data).__name__}"
                raise SettingError(f"{name} has no meaning for {what}. Leave it out.")


class FileFormat(Format):
    """A format whose data lies in files, which are recognised by their endings."""

    name: ClassVar[str]
    endings: ClassVar[str]  #: A regular expression for its files' endings, without the dot.
    #: The endings of files that cannot hold rows of this format, and often lie beside its files.
    side_endings: ClassVar[tuple[str, ...]] = ()
    has_members = True

    def recognises(self, data: Any) -> bool:
        return is_location(data) and bool(re.search(rf"(?i)\.({self.endings})$", os.fspath(data)))

    def is_side(self, path: str) -> bool:
        """Return whether a file has one of this format's `side_endings`."""
        return path.lower().endswith(self.side_endings)

    def side_files_of(self, location: str) -> dict[str, FileVersion]:
        """Return the files beside a data file that change its values, by their full paths."""
        return {}

    def one_file(self, manifest: Manifest, kind: str, options: ReadOptions) -> StoredFile:
        """Return the manifest's only file, or raise. `kind` names the format in messages."""
        first, *others = manifest.stored_files(kind, options.trusts_marks)
        if others:
            raise DataError(
                f"{manifest} names {len(others) + 1} files, and the format {self.name} takes one. "
                "Name it, or join them into one file or a Zarr store."
            )
        return first


def is_location(value: Any) -> bool:
    """Return whether a value is a path or a URL, rather than data in memory."""
    return isinstance(value, str | os.PathLike)


def is_instance(value: Any, module: str, *names: str) -> bool:
    """Return whether a value is an instance of one of a module's named classes.

    The module is never imported: if it is not loaded yet, no such instance can exist.
    """
    loaded = sys.modules.get(module)
    return loaded is not None and isinstance(value, tuple(getattr(loaded, n) for n in names))
