"""`Format`: the description of a kind of input, and the functions that open it.

To add a format, declare a `Format` in a module of this package, and list it in
`formats/__init__.py`. `numpy_files.py` is a short example.
"""

import math
import os
import re
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from kmeans_dask.errors import DataError, SettingError
from kmeans_dask.io.columns import Column, ColumnLookup
from kmeans_dask.io.filesystems import FileVersion
from kmeans_dask.io.manifest import Manifest
from kmeans_dask.io.options import ReadOptions
from kmeans_dask.io.source import Source

#: The settings of a format that holds one array, and of one that holds several arrays by name.
ARRAY_SETTINGS = frozenset({"feature_dim", "nodata", "select"})
GROUP_SETTINGS = ARRAY_SETTINGS | {"array", "id_column"}


class Opened(NamedTuple):
    """What a format returns for an input: its rows, and its other columns if it has any."""

    rows: Source
    columns: ColumnLookup | None = None


def refuse_column(data: Any, role: str, shape: tuple[int, ...], options: ReadOptions) -> Source:
    """Raise the error for an input that cannot serve as weights or reference labels.

    It is the default of `Format.open_column`. `role` is "weights" or "reference", for the message.
    `shape` and `options` are not used.
    """
    raise DataError(f"{data} cannot hold the {role}. Give a Zarr array or a .npy file.")


@dataclass(frozen=True, eq=False, repr=False)
class Format:
    """A kind of input, such as Parquet files or a pandas frame. `format_of` returns one.

    Attributes
    ----------
    name : str or None
        The value of the setting `format` that selects it. None for objects in memory.
    settings : frozenset of str
        The format-specific arguments of `open_points` that it accepts.
    is_stored : bool
        Whether the data lies in files or an object store.
    is_table : bool
        Whether the data has typed columns, from which the features are chosen.
    has_columns : bool
        Whether `weights` and `reference` may name columns or arrays inside the input.
    has_shards : bool
        Whether an input may be many files whose rows follow one another.
    """

    name: str | None
    #: Says whether a path, or else an object, is of this format, without reading it.
    recognises: Callable[[Any], bool]
    #: Describes an input's rows and columns. It gets the `Manifest` of a path, or else the object.
    open: Callable[[Any, ReadOptions], Opened]
    settings: frozenset[str]
    is_table: bool = False
    has_columns: bool = True
    has_shards: bool = False
    #: Opens data as the "weights" or "reference" of another input, whose rows have the given shape.
    open_column: Callable[[Any, str, tuple[int, ...], ReadOptions], Source] = refuse_column
    #: Opens an input's columns without its rows, if the format can do that.
    open_columns: Callable[[Any, ReadOptions], ColumnLookup] | None = None
    #: Returns a frame with numeric codes in the named category columns, and the original columns.
    #: Only frames in memory need it: table files are coded as they are read.
    coded: Callable[[Any, tuple[str, ...]], tuple[Any, dict[str, Column]]] = lambda X, _: (X, {})
    #: Yields a `TableSample` of each of a table's files that may have other columns. A table that
    #: must be converted for that is converted only as far as the given number of rows.
    samples: Callable[[Any, ReadOptions, float], Iterable[Any]] = lambda data, options, limit: ()
    #: The endings of files that cannot hold rows of this format, and often lie beside its files.
    #: Beside binary data, JSON is metadata, such as the state of Hugging Face's datasets.
    side_endings: tuple[str, ...] = (".json",)
    #: Returns the files beside a data file that change its values, by their full paths.
    side_files_of: Callable[[str], dict[str, FileVersion]] = lambda location: {}
    #: Returns a manifest that records which rows meet its condition, if the format can tell that
    #: from the condition's columns alone. The second argument is `ReadOptions.trusts_marks`.
    count_chosen: Callable[[Manifest, bool], Manifest] = lambda manifest, _: manifest

    @property
    def is_stored(self) -> bool:
        """Whether the data lies in files or an object store."""
        return self.name is not None

    def columns(self, data: Any, options: ReadOptions) -> ColumnLookup | None:
        """Return the input's named columns, such as its ids, for an export.

        The rows are not opened if the format can avoid that. If it cannot, the result is None
        unless `options` sets `id_column` or `carry`. It is also None if the input has no such
        columns.
        """
        if self.open_columns:
            return self.open_columns(data, options)
        return self.open(data, options).columns if options.id_column or options.carry else None

    def column_names(self, data: Any, options: ReadOptions) -> list[str]:
        """Return the names of all of a table's columns."""
        return [name for sample in self.samples(data, options, math.inf) for name in sample.names]

    def check_settings(self, data: Any, options: ReadOptions) -> None:
        """Raise if a given setting, of those that only some formats take, is not one of ours."""
        optional = ("array", "feature_dim", "id_column", "nodata", "version", "select", "files_are")
        given = [name for name in optional if getattr(options, name) is not None]
        for name in (*given, *options.dialect, *(["null_values"] if options.null_values else [])):
            if name not in self.settings:
                what = data if is_location(data) else f"a {type(data).__name__}"
                raise SettingError(f"{name} has no meaning for {what}. Leave it out.")


def has_ending(endings: str) -> Callable[[Any], bool]:
    """Return a test of a path's ending. `endings` is a regular expression, without the dot."""
    pattern = re.compile(rf"(?i)\.({endings})$")
    return lambda path: bool(pattern.search(os.fspath(path)))


def is_location(value: Any) -> bool:
    """Return whether a value is a path, a URL or a list of those, rather than data in memory."""
    if isinstance(value, list | tuple):
        return bool(value) and all(isinstance(item, str | os.PathLike) for item in value)
    return isinstance(value, str | os.PathLike)


def is_instance(value: Any, module: str, *names: str) -> bool:
    """Return whether a value is an instance of one of a module's named classes.

    The module is never imported: if it is not loaded yet, no such instance can exist.
    """
    loaded = sys.modules.get(module)
    return loaded is not None and isinstance(value, tuple(getattr(loaded, n) for n in names))
