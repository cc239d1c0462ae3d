"""Writing the cleaned data: the input's rows, less duplicates and excluded rows, as Parquet."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from kmeans_dask.io import atomic, source
from kmeans_dask.io.columns import cell_blocks
from kmeans_dask.io.dataset import Dataset
from kmeans_dask.io.exports import Export, ids, new_export, with_all_chunks
from kmeans_dask.io.exports.tables import block_rows, feature_columns, task_slots, write_parquet
from kmeans_dask.io.filesystems import Location
from kmeans_dask.io.resources import process_limit, task_slices
from kmeans_dask.io.zarr.writing import RESULTS
from kmeans_dask.progress import Task

#: The values of the features in one part. That makes files of about 128 MB, as Spark writes them.
_PART_VALUES = 2**25


def write_kept(labels: Location, export: Export, dataset: Dataset, is_table: bool) -> None:
    """Write the rows that the group `labels` does not mark, as one file or as a folder of parts.

    The columns are `export.carried`. For a table, those are all of its columns, but the features
    are read from `dataset` if they were text. For an array, the features follow.
    """
    with new_export(labels, export, is_table=True) as (group, target, task):
        table, rows = _KeptTable(group, export, dataset, is_table, task), dataset.rows
        ranges = task_slices(rows.n_rows, max(1, _PART_VALUES // rows.n_features), rows.task_cuts())
        paths = [target]
        if len(ranges) > 1:
            atomic.make_folder(target)
            digits = len(str(len(ranges)))
            paths = [f"{target}/part-{i:0{digits}}.parquet" for i in range(len(ranges))]
        export.run(table.write_part, zip(ranges, paths, strict=True))


class _KeptTable:
    """The kept rows, read in blocks from the input. It is sent to workers."""

    def __init__(
        self, group: Any, export: Export, dataset: Dataset, is_table: bool, task: Task
    ) -> None:
        assert isinstance(dataset.rows, source.StoredSource)
        names = {"duplicate_of", "excluded"}.intersection(group.attrs.get(RESULTS, "").split())
        self._marks = [with_all_chunks(group[name]) for name in names]
        self._rows, self._task, self._columns = dataset.rows, task, export.carried
        self._types = [ids.exported_type(column, export.map_on_workers) for column in self._columns]
        self._is_table, self._numbers_rows = is_table, not (dataset.ids or is_table)
        self._is_typed = is_table and export.carried[0].former_type is None
        self._categories = set(dataset.categories)  #: Their codes would mean nothing to a reader.

    def write_part(self, part: tuple[slice, str]) -> None:
        """Write the kept rows of a row range to a location."""
        with task_slots(process_limit()), atomic.new_file(part[1]) as path:
            write_parquet(self._blocks(part[0]), path)

    def _blocks(self, rows: slice) -> Iterator[Any]:
        is_kept, read = np.ones(rows.stop - rows.start, bool), self._rows.reader()
        for values in (marks.read((rows,)) for marks in self._marks):
            is_kept &= ~values if values.dtype == bool else values < 0
        for here, copied in cell_blocks(self._columns, rows, block_rows(self._rows)):
            columns = {"id": np.arange(here.start, here.stop)} if self._numbers_rows else {}
            for column, kind, cells in zip(self._columns, self._types, copied, strict=True):
                is_taken = column.name in ("features", *columns) and not self._is_table
                name = f"input_{column.name}" if is_taken else column.name
                columns[name] = ids.cast_for_export(cells, kind)
            if not self._is_typed:
                features = feature_columns(self._rows, read((here,)))
                columns |= {n: cells for n, cells in features.items() if n not in self._categories}
            own, is_kept = np.split(is_kept, [here.stop - here.start])
            self._task.advance(len(own))
            yield pa.table(columns).filter(own)
