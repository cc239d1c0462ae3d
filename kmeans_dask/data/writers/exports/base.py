"""The interface of an export."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from kmeans_dask.data.members import Column
from kmeans_dask.data.source import Source, StoredSource
from kmeans_dask.data.spreading import Spread, wherever_possible
from kmeans_dask.errors import DataError, SettingError
from kmeans_dask.events import Listener
from kmeans_dask.locations import Location, filesystem, is_url
from kmeans_dask.locations.writing import make_folder, remove_folder, scratch_name


class Export(NamedTuple):
    path: str
    spread: Spread
    ids: Column | None = None
    carried: tuple[Column, ...] = ()
    partition_by_cluster: bool = False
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
        """On a file system, the export appears whole or not at all."""
        from kmeans_dask.data.stores.nodes import open_node

        if not self.is_table and (export.carried or export.partition_by_cluster):
            raise SettingError("carry and partition_by_cluster need a .parquet or .csv export.")
        (fs, inside), group = filesystem(export.path), open_node(labels)
        if fs.exists(inside):
            raise SettingError(f"{export.path} exists. Choose another path, or remove it yourself.")
        scratch = f"{export.path.rpartition('/')[0]}/{scratch_name()}"
        target = export.path if is_url(export.path) else f"{scratch}/whole"
        make_folder(scratch, parents=True)
        try:
            self.fill(group, export, target, scratch)
            if target != export.path:
                Path(target).rename(export.path)
        except BaseException:
            remove_folder(target)
            raise
        finally:
            remove_folder(scratch)


def whole(array: Any) -> Any:
    """We store every chunk, so an absent one is lost, and must not be exported as skipped rows."""
    from kmeans_dask.data.stores.confirmed import ConfirmedArray

    confirmed = ConfirmedArray(array)
    if absent := confirmed.inventory.first_absent:
        raise DataError(f"{confirmed.name} lacks the chunk {absent[0]}. Write the labels again.")
    return confirmed
