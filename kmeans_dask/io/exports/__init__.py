"""Exports: writing labels.zarr in a form that other programs read.

Each kind of export is a module of this package, which has two functions:

- `check(rows, export, listener)` raises, before the fit, if the rows' labels could not be exported.
- `write(labels, export)` writes the export within `new_export`.
"""

import contextlib
import importlib
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from kmeans_dask import defaults, events, progress
from kmeans_dask.errors import DataError, SettingError
from kmeans_dask.io import atomic, columns, filesystems, resources, source


class Export(NamedTuple):
    """The settings of one export."""

    path: str
    map_on_workers: resources.MapFunction  #: The `map` that runs tasks on the workers.
    listener: events.Listener
    ids: columns.Column | None = None  #: Without ids, a table numbers its rows from 0.
    carried: tuple[columns.Column, ...] = ()  #: The input's columns that are copied into a table.
    partition_by_cluster: bool = False
    escape_formulas: bool = True
    #: For the export of a sample: the input's rows, from which the sample's features are read.
    sampled_from: source.StoredSource | None = None

    def run(self, function: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
        """Return the function's result for each item. Workers compute them where they can."""
        return list(resources.map_with_fallback(self.map_on_workers, function, items))


def exporter_for(path: str) -> Any:
    """Import and return the module that writes an export to `path`. The default is Parquet."""
    kind = defaults.export_for(path) or "parquet"
    module = "tables" if kind in ("parquet", "csv") else kind
    return importlib.import_module(f"{__name__}.{module}")


@contextlib.contextmanager
def new_export(
    labels: filesystems.Location, export: Export, is_table: bool = False
) -> Iterator[tuple[Any, str, progress.Task]]:
    """Yield the opened labels.zarr, a temporary location for its export, and a count of its rows.

    When the block ends without an error, what was written there is published at `export.path`,
    which must not exist. The location's parent is a scratch folder that workers can reach. Unless
    `is_table` is True, carried columns and `partition_by_cluster` are refused.
    """
    from kmeans_dask.io.zarr.groups import open_node

    if not is_table and (export.carried or export.partition_by_cluster):
        raise SettingError("carry and partition_by_cluster need a .parquet or .csv export.")
    group = open_node(labels)
    check_is_free(export.path)
    n_rows = math.prod(getattr(group.get("labels"), "shape", ()))
    with atomic.new_output(export.path) as draft, progress.track("Exporting", n_rows) as task:
        yield group, draft, task
        check_is_free(export.path)


def check_is_free(path: str) -> None:
    """Raise if `path` exists, unless it is what an interrupted export left on an object store.

    A finished export has no mark that identifies it as ours, so an export never replaces anything.
    """
    fs, inside = filesystems.filesystem(path)
    if fs.exists(inside):
        ours = atomic.unfinished_members(path)
        if not ours or {name.partition("/")[0] for name in atomic.file_sizes(path)} - ours:
            raise SettingError(f"{path} exists. Choose another path, or remove it yourself.")


def with_all_chunks(array: Any) -> Any:
    """Return a reader of one array of labels.zarr. Raise if the array lacks a chunk.

    We store every chunk, so an absent one is lost data. Zarr would read it as skipped rows.
    """
    from kmeans_dask.io.zarr.arrays import ConfirmedArray

    confirmed = ConfirmedArray(array)
    if absent := confirmed.manifest.first_absent:
        raise DataError(f"{confirmed.name} lacks the chunk {absent[0]}. Write the labels again.")
    return confirmed
