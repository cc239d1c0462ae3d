"""Labels as rows of a table: in one file, or in a folder for each cluster.

Labels as Parquet.

Labels as CSV, in which by default no text is a formula.
"""

import functools
import itertools
import math
import re
import shutil
import threading
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from kmeans_dask.backends.reference.arrays import Array
from kmeans_dask.defaults import FORMULA
from kmeans_dask.errors import DataError
from kmeans_dask.events import Listener
from kmeans_dask.io.atomic import file_sizes, make_folder
from kmeans_dask.io.columns import Column, cell_blocks
from kmeans_dask.io.dataset import most_chunk_rows
from kmeans_dask.io.exports import Export, Exporter, whole
from kmeans_dask.io.exports.ids import check_ids, converted, exported_type
from kmeans_dask.io.manifest import StoredFile
from kmeans_dask.io.resources import process_limit, task_slices
from kmeans_dask.io.source import Source
from kmeans_dask.io.tables import new_table_file
from kmeans_dask.io.tables.cells import is_text, plain
from kmeans_dask.io.tables.database import connect, for_duckdb
from kmeans_dask.io.zarr.groups import member
from kmeans_dask.io.zarr.writing import RESULTS

#: The most values of one result in a block. Long ids or carried text make a block shorter.
_BLOCK_VALUES = 2**18
#: Rows of a task. A partitioned export has at least one file for each task and cluster.
_TASK_ROWS = 2**22
#: Bytes of rows that are gathered before each cluster's are written to a file.
_GATHERED_BYTES = 2**26
#: The memory of a process before it exports, and that of one task with its blocks and writer.
_PROCESS_BYTES, _TASK_BYTES = 350 * 2**20, 3 * _GATHERED_BYTES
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
        self._types = {name: exported_type(c, export.spread) for name, c in self._copied.items()}
        self.escape_formulas = export.escape_formulas
        self._features = export.sampled_from
        self._carried_names = {column.name for column in export.carried}

    def tasks(self) -> list[slice]:
        cuts = next((column.task_cuts() for column in self._copied.values()), None)
        return task_slices(self.shape[0], max(1, _TASK_ROWS // math.prod(self.shape[1:])), cuts)

    def blocks(self, rows: slice) -> Iterator[Any]:
        width = math.prod(self.shape[1:])
        widest = max(math.prod(array.array.shape[1:]) for array in self._results.values())
        step = max(1, _BLOCK_VALUES // widest)
        if self._features:
            [[step, *_]] = self._features.block_sizes(most_chunk_rows(self._features.n_features))
        read_features = self._features.reader() if self._features else None
        for here, copied in cell_blocks(list(self._copied.values()), rows, step):
            numbers = np.arange(here.start * width, here.stop * width)
            columns = {self._id_name: numbers} | self._results_of(here)
            columns |= {"row": numbers} if self._numbers_rows else {}
            for (name, kind), cells in zip(self._types.items(), copied, strict=True):
                columns[name] = cells if kind is None else converted(cells, kind)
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


@functools.cache
def _task_slots(limit: int) -> threading.Semaphore:
    return threading.Semaphore(max(1, (limit - _PROCESS_BYTES) // _TASK_BYTES))


def memory_for_a_task() -> threading.Semaphore:
    """Hold this during a task, so that no more tasks run in a process than its memory allows."""
    return _task_slots(process_limit())


class TableExporter(Exporter):
    """Its writing methods return the number of cells that were escaped, by column."""

    is_table = True
    ending: str

    @abstractmethod
    def write_blocks(self, blocks: Iterable[Any], path: str, escape: bool) -> Counter[str]:
        """Write the blocks as one local file."""

    @abstractmethod
    def write_one_file(
        self, rows: Rows, export: Export, target: str, scratch: str
    ) -> Counter[str]: ...

    def check(self, rows: Source, export: Export, listener: Listener) -> None:
        check_shapes(export, rows.shape)
        if export.ids:
            check_ids(export.ids, export.spread, listener, are_needed=True)

    def fill(self, group: Any, export: Export, target: str, scratch: str) -> None:
        rows = Rows(group, export)
        if export.partition_by_cluster:
            make_folder(target)
            write = functools.partial(self._write_by_cluster, rows, target)
            n_files, counts = zip(*export.run(write, rows.tasks()), strict=True)
            if len(file_sizes(target)) < sum(n_files):
                raise OSError(
                    f"Some files of {export.path} were lost as it was written. Try again."
                )
            escaped = sum(counts, Counter[str]())
        else:
            escaped = self.write_one_file(rows, export, target, scratch)
        if escaped:
            where = ", ".join(f"{count:,} in {name!r}" for name, count in escaped.items())
            export.listener.warning(
                f"Values that a spreadsheet would run as formulas were exported with a leading ' "
                f"({where}), so they differ from the input's. To keep them as they are, set "
                "`escape_formulas` to false, or export Parquet."
            )

    def _write_by_cluster(self, rows: Rows, target: str, own: slice) -> tuple[int, Counter[str]]:
        """As Hive does, the folder's name holds the label. Files sort in the input's order."""
        digits = len(str(math.prod(rows.shape)))
        first_row = own.start * math.prod(rows.shape[1:])
        n_files, escaped = 0, Counter[str]()
        with memory_for_a_task():
            for held in _gathered(rows.blocks(own)):
                name = f"part-{first_row:0{digits}}.{self.ending}"
                labels = [block["label"].to_numpy() for block in held]
                for label in functools.reduce(np.union1d, labels, labels[0][:0]):
                    make_folder(folder := f"{target}/label={label}")
                    with new_table_file(f"{folder}/{name}") as path:
                        blocks = _rows_of(label, held, labels)
                        escaped += self.write_blocks(blocks, path, rows.escape_formulas)
                    n_files += 1
                first_row += sum(map(len, held))
        return n_files, escaped


def _gathered(blocks: Iterator[Any]) -> Iterator[list[Any]]:
    """Yield about `_GATHERED_BYTES` of blocks at a time, each sorted by label."""
    held: list[Any] = []
    for block in blocks:
        held.append(block.sort_by("label").combine_chunks())
        if sum(table.nbytes for table in held) >= _GATHERED_BYTES:
            yield held
            held.clear()  # This frees them, although the caller still refers to the list.
    if held:
        yield held


def _rows_of(label: int, blocks: list[Any], labels: list[Array]) -> Iterator[Any]:
    """Yield one cluster's rows from the sorted blocks, joined up to the size of a block."""
    pieces, share = [], 0.0
    for block, own in zip(blocks, labels, strict=True):
        start, stop = own.searchsorted(label), own.searchsorted(label, "right")
        pieces.append(block[start:stop])
        share += (stop - start) / len(block)
        if share >= 1 or (share and block is blocks[-1]):
            yield pa.concat_tables(pieces).drop_columns("label")
            pieces, share = [], 0.0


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
        with new_table_file(target) as path:
            return self.write_blocks(rows.blocks(slice(0, rows.shape[0])), path, escape=False)


PARQUET = _Parquet()


#: A plain signed number is no formula.
_NUMBER = r"^[-+]?\d+(\.\d+)?$"
#: At once, so that a remote part takes few requests.
_COPIED_BYTES = 2**24


class _Csv(TableExporter):
    ending = "csv"

    def write_blocks(
        self, blocks: Iterable[Any], path: str, escape: bool, header: bool = True
    ) -> Counter[str]:
        """DuckDB writes every type, and quotes only what needs it."""
        piece, escaped = Path(f"{path}.block"), Counter[str]()
        with connect() as database, Path(path).open("wb") as file:
            for number, block in enumerate(map(for_duckdb, blocks)):
                rows = database.from_arrow(_without_formulas(block, escaped) if escape else block)
                rows.write_csv(str(piece), header=header and number == 0)
                with piece.open("rb") as source:
                    shutil.copyfileobj(source, file)
                piece.unlink()
        return escaped

    def write_one_file(self, rows: Rows, export: Export, target: str, scratch: str) -> Counter[str]:
        write = functools.partial(self._write_part, rows, scratch)
        parts, counts = zip(*export.run(write, rows.tasks()), strict=True)
        export.run(functools.partial(_join, parts), [target])
        return sum(counts, Counter[str]())

    def _write_part(self, rows: Rows, scratch: str, own: slice) -> tuple[str, Counter[str]]:
        with memory_for_a_task(), new_table_file(part := f"{scratch}/{own.start}.part") as path:
            blocks = rows.blocks(own)
            return part, self.write_blocks(blocks, path, rows.escape_formulas, own.start == 0)


def _join(parts: Iterable[str], target: str) -> None:
    with new_table_file(target) as path, Path(path).open("wb") as file:
        for part in parts:
            with StoredFile(part, "a part of an export").open() as source:
                shutil.copyfileobj(source, file, _COPIED_BYTES)


def _without_formulas(block: Any, escaped: Counter[str]) -> Any:
    """Put ' before each formula, and add the number of such cells to `escaped`."""
    for place, name in enumerate(block.column_names):
        if is_text((text := plain(block[place])).type):
            runs = pc.and_not(*(pc.match_substring_regex(text, p) for p in (FORMULA, _NUMBER)))
            if count := runs.true_count:
                escaped[name] += count
                text = pc.if_else(runs, pc.utf8_replace_slice(text, 0, 0, "'"), text)
                block = block.set_column(place, name, text)
    names = [f"'{name}" if re.search(FORMULA, name) else name for name in block.column_names]
    return block.rename_columns(names)


CSV = _Csv()
