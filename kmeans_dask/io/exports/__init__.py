"""The interface of an export.

The kinds of export. Each is one file here, which is imported when it is wanted.
"""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from kmeans_dask.defaults import export_for
from kmeans_dask.errors import DataError, SettingError
from kmeans_dask.events import Listener
from kmeans_dask.io.atomic import file_sizes, new_output, unfinished_members
from kmeans_dask.io.columns import Column
from kmeans_dask.io.filesystems import Location, filesystem
from kmeans_dask.io.resources import MapFunction, wherever_possible
from kmeans_dask.io.source import Source, StoredSource


class Export(NamedTuple):
    path: str
    spread: MapFunction
    listener: Listener
    ids: Column | None = None
    carried: tuple[Column, ...] = ()
    partition_by_cluster: bool = False
    escape_formulas: bool = True
    #: If only the sampled rows are wanted, the source of their features.
    sampled_from: StoredSource | None = None

    def run(self, function: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
        return list(wherever_possible(self.spread, function, items))


class Exporter(ABC):
    #: Whether it has a row for each of the input's, which can be carried and partitioned.
    is_table = False

    @abstractmethod
    def check(self, rows: Source, export: Export, listener: Listener) -> None:
        """Raise if the labels of these rows could not be exported."""

    @abstractmethod
    def fill(self, group: Any, export: Export, target: str, scratch: str) -> None:
        """Write the group of labels to `target`. Workers can reach the folder `scratch`."""

    def write(self, labels: Location, export: Export) -> None:
        """Write the export to a path that does not exist yet, and publish it when it is whole."""
        from kmeans_dask.io.zarr.groups import open_node

        if not self.is_table and (export.carried or export.partition_by_cluster):
            raise SettingError("carry and partition_by_cluster need a .parquet or .csv export.")
        group = open_node(labels)
        check_is_free(export.path)
        with new_output(export.path) as draft:
            self.fill(group, export, draft, draft.rpartition("/")[0])
            check_is_free(export.path)


def check_is_free(path: str) -> None:
    """An export has no mark by which we would know it as ours, so it never replaces anything."""
    fs, inside = filesystem(path)
    if not fs.exists(inside):
        return
    ours = unfinished_members(path)
    if not ours or {name.partition("/")[0] for name in file_sizes(path)} - ours:
        raise SettingError(f"{path} exists. Choose another path, or remove it yourself.")


def whole(array: Any) -> Any:
    """We store every chunk, so an absent one is lost, and must not be exported as skipped rows."""
    from kmeans_dask.io.zarr.arrays import ConfirmedArray

    confirmed = ConfirmedArray(array)
    if absent := confirmed.inventory.first_absent:
        raise DataError(f"{confirmed.name} lacks the chunk {absent[0]}. Write the labels again.")
    return confirmed


def exporter_for(path: str) -> Exporter:
    """Return the exporter for the path's ending. Its module is imported only now."""
    kind = export_for(path) or "parquet"
    module = "tables" if kind in ("parquet", "csv") else kind
    return getattr(importlib.import_module(f"{__name__}.{module}"), kind.upper())
