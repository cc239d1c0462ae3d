"""Labels as Parquet."""

import functools
import itertools
from collections import Counter
from collections.abc import Iterable
from typing import Any

import pyarrow.parquet as pq

from kmeans_dask.data.writers.exports.base import Export
from kmeans_dask.data.writers.exports.tables import Rows, TableExporter
from kmeans_dask.locations.writing import new_file


class _Parquet(TableExporter):
    ending = "parquet"

    def write_blocks(self, blocks: Iterable[Any], path: str, escape: bool) -> Counter[str]:
        first = next(blocks := iter(blocks))
        # Ids and distances hardly repeat, and trying a dictionary doubles their time.
        repeating = [name for name in first.column_names[1:] if "distance" not in name]
        with pq.ParquetWriter(path, first.schema, use_dictionary=repeating) as writer:
            for block in itertools.chain([first], blocks):
                writer.write_table(block)
        return Counter()  # No spreadsheet runs text from Parquet.

    def write_one_file(self, rows: Rows, export: Export, target: str, scratch: str) -> Counter[str]:
        """In one task: parts could be joined only by encoding them again."""
        return export.run(functools.partial(self._write_all, rows), [target])[0]

    def _write_all(self, rows: Rows, target: str) -> Counter[str]:
        with new_file(target) as path:
            return self.write_blocks(rows.blocks(slice(0, rows.shape[0])), path, escape=False)


EXPORTER = _Parquet()
