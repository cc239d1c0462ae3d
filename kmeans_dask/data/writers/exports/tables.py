"""Labels as rows of a table: in one file, or in a folder for each cluster."""

import functools
import itertools
import math
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from kmeans_dask.data.dataset import most_chunk_rows
from kmeans_dask.data.members import Column
from kmeans_dask.data.source import Source
from kmeans_dask.data.spreading import slices, task_slices
from kmeans_dask.data.stores.nodes import member
from kmeans_dask.data.writers.exports.base import Export, Exporter, whole
from kmeans_dask.data.writers.exports.ids import check_ids, restored, restored_type
from kmeans_dask.data.writers.groups import RESULTS
from kmeans_dask.errors import DataError
from kmeans_dask.events import Listener
from kmeans_dask.exact.arrays import Array
from kmeans_dask.locations.writing import make_folder, new_file

#: Values of results in a block. Carried text may be long.
_BLOCK_VALUES, _CARRYING_VALUES = 2**18, 2**15
#: Rows of a task. A partitioned export has at least one file for each task and cluster.
_TASK_ROWS = 2**22
#: Rows that are sorted by cluster at once, in three times as much memory.
_SORTED_BYTES = 2**26
#: Results that a skipped row does not have.
_OF_LABELLED_ROWS = ("distance", "nearest", "nearest_distance")
#: The others that a group may hold.
_OTHERS = ("duplicate_of", "sampled")


class Rows:
    """The export's columns. It travels to workers."""

    def __init__(self, group: Any, export: Export) -> None:
        self.shape = member(group, "distance").shape
        check_shapes(export, self.shape)
        # A coordinate that was copied from the input may have a result's name.
        listed = ["distance", *group.attrs.get(RESULTS, "").split()]
        names = [name for name in (*_OF_LABELLED_ROWS, *_OTHERS) if name in listed]
        self._results = {"label": whole(group["labels"])} | {n: whole(group[n]) for n in names}
        # `duplicate_of` names a row by its number, which no other column then gives.
        self._numbers_rows = export.ids is not None and "duplicate_of" in names
        taken = {"", *self._results, *["row"] * self._numbers_rows}
        ids = export.ids
        self._id_name = "id" if ids is None or ids.name.lower() in taken else ids.name
        self._copied: dict[str, Column] = {self._id_name: ids} if ids else {}
        for column in export.carried:
            name = column.name
            while name.lower() in {*taken, self._id_name.lower(), *map(str.lower, self._copied)}:
                name = f"input_{name}"
            self._copied[name] = column
        self._types = {name: restored_type(c, export.spread) for name, c in self._copied.items()}
        self._values_per_block = _CARRYING_VALUES if export.carried else _BLOCK_VALUES
        self._features = export.sampled_from
        self._carried_names = {column.name for column in export.carried}

    def tasks(self) -> list[slice]:
        cuts = next((column.task_cuts() for column in self._copied.values()), None)
        return task_slices(self.shape[0], max(1, _TASK_ROWS // math.prod(self.shape[1:])), cuts)

    def blocks(self, rows: slice) -> Iterator[Any]:
        readers = {name: column.reader() for name, column in self._copied.items()}
        width = math.prod(self.shape[1:])
        widest = max(math.prod(array.array.shape[1:]) for array in self._results.values())
        step = max(1, self._values_per_block // widest)
        if self._features:
            [[step, *_]] = self._features.block_sizes(most_chunk_rows(self._features.n_features))
        read_features = self._features.reader() if self._features else None
        for here in slices(rows, step):
            numbers = np.arange(here.start * width, here.stop * width)
            columns = {self._id_name: numbers} | self._results_of(here)
            columns |= {"row": numbers} if self._numbers_rows else {}
            for name, read in readers.items():
                kind = self._types[name]
                columns[name] = read(here) if kind is None else restored(read(here), kind)
            block = pa.table(columns)
            yield self._sampled(block, read_features((here,))) if read_features else block

    def _sampled(self, block: Any, features: Array) -> Any:
        """Named features get a column each, unless they are carried. Others are one vector."""
        assert self._features
        is_sampled = block["sampled"].to_numpy()
        values = features[is_sampled]
        values = values.astype(np.result_type(values, np.float32))  # Few readers know float16.
        block = block.filter(is_sampled).drop_columns("sampled")
        columns = {"features": pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])}
        if names := self._features.feature_names:
            columns = {name: pa.array(values[:, j]) for j, name in enumerate(names)}
        for name, cells in columns.items():
            if name not in self._carried_names:
                block = block.append_column(
                    f"input_{name}" if name in block.column_names else name, cells
                )
        return block

    def _results_of(self, rows: slice) -> dict[str, Any]:
        found, is_skipped = {}, None
        for name, stored in self._results.items():
            shape = stored.array.shape
            values = stored.read((rows, *(slice(0, side) for side in shape[1:]))).reshape(-1)
            is_skipped = values < 0 if name == "label" else is_skipped
            mask = is_skipped if name in _OF_LABELLED_ROWS else None
            if shape == self.shape:
                found[name] = pa.array(values, mask=mask)
            else:
                ends = np.arange(0, len(values) + 1, shape[-1], dtype=np.int32)
                found[name] = pa.ListArray.from_arrays(ends, values, mask=pa.array(mask))
        return found


def check_shapes(export: Export, shape: tuple[int, ...]) -> None:
    for column in filter(None, (export.ids, *export.carried)):
        if column.shape != shape:
            raise DataError(
                f"{column.name!r} in {column.origin} has shape {column.shape}, but the rows have "
                f"shape {shape}. Name one with a value for each row."
            )


class TableExporter(Exporter):
    is_table = True
    ending: str

    @abstractmethod
    def write_blocks(self, blocks: Iterable[Any], path: str) -> None:
        """As one file of this machine."""

    @abstractmethod
    def write_one_file(self, rows: Rows, export: Export, target: str, scratch: str) -> None: ...

    def check(self, rows: Source, export: Export, listener: Listener) -> None:
        check_shapes(export, rows.shape)
        if export.ids:
            check_ids(export.ids, export.spread, listener, are_needed=True)

    def fill(self, group: Any, export: Export, target: str, scratch: str) -> None:
        rows = Rows(group, export)
        if export.partition_by_cluster:
            make_folder(target)
            export.run(functools.partial(self._write_by_cluster, rows, target), rows.tasks())
        else:
            self.write_one_file(rows, export, target, scratch)

    def _write_by_cluster(self, rows: Rows, target: str, own: slice) -> None:
        """As Hive does, the folder's name holds the label. Files sort in the input's order."""
        digits = len(str(math.prod(rows.shape)))
        first_row = own.start * math.prod(rows.shape[1:])
        for table in _gathered(rows.blocks(own)):
            labels = table["label"].to_numpy()
            order = np.argsort(labels, kind="stable")
            ordered = table.drop_columns("label").take(order)
            present, starts = np.unique(labels[order], return_index=True)
            ends = itertools.pairwise([*starts, len(table)])
            for label, (start, stop) in zip(present, ends, strict=True):
                make_folder(folder := f"{target}/label={label}")
                with new_file(f"{folder}/part-{first_row:0{digits}}.{self.ending}") as path:
                    self.write_blocks([ordered[start:stop]], path)
            first_row += len(table)


def _gathered(blocks: Iterator[Any]) -> Iterator[Any]:
    held: list[Any] = []
    for block in blocks:
        held.append(block)
        if sum(table.nbytes for table in held) >= _SORTED_BYTES:
            yield pa.concat_tables(held)
            held = []
    if held:
        yield pa.concat_tables(held)
