"""Exporting labels as a Parquet or CSV table, in one file or in a folder for each cluster."""

import functools
import math
import re
import shutil
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from kmeans_dask import events, progress, settings
from kmeans_dask.backends.reference.arrays import Array
from kmeans_dask.defaults import FORMULA, NUMBER, export_for
from kmeans_dask.errors import DataError
from kmeans_dask.io import atomic, dataset, filesystems, manifest, resources
from kmeans_dask.io.columns import Column, cell_blocks, cells_at
from kmeans_dask.io.exports import Export, new_export, with_all_chunks
from kmeans_dask.io.exports.ids import cast_for_export, check_ids, exported_type
from kmeans_dask.io.source import Source
from kmeans_dask.io.tables.cells import connect, for_duckdb, is_text, plain
from kmeans_dask.io.zarr import groups, writing

#: The most values of one result in a block. Long ids or carried text make a block shorter.
_BLOCK_VALUES = 2**18
#: Rows in one task. They are many, because each task writes its own file for each cluster.
_TASK_ROWS = 2**22
#: Bytes of rows that a partitioned export gathers before it writes a file for each cluster.
_GATHERED_BYTES = 2**26
#: The memory of a process before it exports, and that of one task with its blocks and writer.
_PROCESS_BYTES, _TASK_BYTES = 350 * 2**20, 3 * _GATHERED_BYTES
#: The arrays of labels.zarr that are exported as null for a skipped row.
_OF_LABELLED_ROWS = ("distance", "nearest", "nearest_distance")
#: The other arrays of labels.zarr that become columns, if the group has them.
_OTHERS = ("duplicate_of", "excluded", "sampled")
#: Bytes that are copied at once when CSV parts are joined, so that remote parts take few requests.
_COPIED_BYTES = 2**24


def check(rows: Source, export: Export, listener: events.Listener) -> None:
    """Raise if the ids or carried columns do not match the rows, or if an id is missing."""
    _check_shapes(export, rows.shape)
    if export.ids:
        check_ids(export.ids, export.map_on_workers, listener, are_needed=True)


def write(labels: filesystems.Location, export: Export) -> None:
    """Write the group of labels as Parquet or CSV: one file, or a folder for each cluster."""
    with new_export(labels, export, is_table=True) as (group, target, task):
        table = _LabelTable(group, export, task)
        if export.partition_by_cluster:
            atomic.make_folder(target)
            write_range = functools.partial(table.write_by_cluster, target)
            n_files, counts = zip(*export.run(write_range, table.tasks), strict=True)
            if len(atomic.file_sizes(target)) < sum(n_files):
                raise OSError(f"Some files of {export.path} were lost while writing. Try again.")
        elif table.ending == "csv":
            parts = [f"{target.rpartition('/')[0]}/{rows.start}.part" for rows in table.tasks]
            counts = tuple(export.run(table.write_part, zip(table.tasks, parts, strict=True)))
            export.run(functools.partial(_join, parts), [target])
        else:  # Parquet parts could be joined only by encoding them again, so one task writes all.
            counts = tuple(export.run(table.write_part, [(slice(0, table.shape[0]), target)]))
        if escaped := sum(counts, Counter[str]()):
            where = ", ".join(f"{count:,} in {name!r}" for name, count in escaped.items())
            export.listener.warning(
                f"Values that a spreadsheet would run as formulas were exported with a leading ' "
                f"({where}), so they differ from the input's. To keep them as they are, set "
                "`escape_formulas` to false, or export Parquet."
            )


class _LabelTable:
    """The exported table, read in blocks from the labels and the input. It is sent to workers.

    Its columns are the id, the label, the other results and the carried columns, in that order.
    """

    def __init__(self, group: Any, export: Export, task: progress.Task) -> None:
        self._task, self._escapes_formulas = task, export.escape_formulas
        self.shape = groups.member(group, "distance").shape
        self._width = math.prod(self.shape[1:])  #: The table's rows for each line of a grid.
        _check_shapes(export, self.shape)
        # The attribute lists the results. An array's name alone may be an input coordinate's.
        listed = ["distance", *group.attrs.get(writing.RESULTS, "").split()]
        names = [name for name in (*_OF_LABELLED_ROWS, *_OTHERS) if name in listed]
        self._results = {"label": with_all_chunks(group["labels"])}
        self._results |= {name: with_all_chunks(group[name]) for name in names}
        # `duplicate_of` holds row numbers, so a table with ids needs the column `row` too.
        self._numbers_rows = (ids := export.ids) is not None and "duplicate_of" in names
        taken = {"", *self._results, *["row", "duplicate_of_id"] * self._numbers_rows}
        self._id_name = "id" if ids is None or ids.name.lower() in taken else ids.name
        self._copied: dict[str, Column] = {self._id_name: ids} if ids else {}
        for column in export.carried:
            name = column.name
            while name.lower() in {*taken, self._id_name.lower(), *map(str.lower, self._copied)}:
                name = f"input_{name}"
            self._copied[name] = column
        self._types = {n: exported_type(c, export.map_on_workers) for n, c in self._copied.items()}
        is_csv = export_for(export.path) == "csv" and not export.sampled_from
        self.ending = "csv" if is_csv else "parquet"
        self._features = export.sampled_from
        self._carried_names = {column.name for column in export.carried}
        cuts = next((column.task_cuts() for column in self._copied.values()), None)
        self.tasks = resources.task_slices(self.shape[0], max(1, _TASK_ROWS // self._width), cuts)

    def blocks(self, rows: slice) -> Iterator[Any]:
        """Yield the exported table for the range `rows`, as Arrow tables of bounded size.

        If the labels lie on a grid, `rows` is a range of its first dimension, and each cell becomes
        one row of the table.
        """
        widest = max(math.prod(array.shape[1:]) for array in self._results.values())
        step = block_rows(self._features) if self._features else max(1, _BLOCK_VALUES // widest)
        read_features = self._features.reader() if self._features else None
        originals = self._ids_of_originals(rows) if self._numbers_rows else None
        for here, copied in cell_blocks(list(self._copied.values()), rows, step):
            numbers = np.arange(here.start * self._width, here.stop * self._width)
            columns = {self._id_name: numbers} | self._results_of(here)
            if originals:
                columns |= {"row": numbers, "duplicate_of_id": originals(here)}
            for (name, kind), cells in zip(self._types.items(), copied, strict=True):
                columns[name] = cast_for_export(cells, kind)
            block = pa.table(columns)
            self._task.advance(len(block))
            yield self._sampled(block, read_features((here,))) if read_features else block

    def _ids_of_originals(self, rows: slice) -> Callable[[slice], Any]:
        """Return a function that gives `duplicate_of_id` for consecutive ranges within `rows`.

        Originals lie anywhere, so each look-up may read all the ids. It therefore covers as many
        rows as `_GATHERED_BYTES` of ids allow.
        """
        column, width = self._copied[self._id_name], self._width
        first_ids = cells_at(column, np.arange(min(_BLOCK_VALUES // 256, math.prod(self.shape))))
        n_lines = int(_GATHERED_BYTES / (width * (first_ids.nbytes / len(first_ids) + 32)))
        held, ids = slice(0, 0), first_ids

        def ids_at(here: slice) -> Any:
            nonlocal held, ids
            if here.stop > held.stop:
                held = slice(here.start, max(min(here.start + n_lines, rows.stop), here.stop))
                numbers = _read_flat(self._results["duplicate_of"], held)
                found = cells_at(column, np.maximum(numbers, 0))
                ids = found.take(pa.array(np.arange(len(found)), mask=numbers < 0))
            own = ids[(here.start - held.start) * width : (here.stop - held.start) * width]
            return cast_for_export(own, self._types[self._id_name])

        return ids_at

    def write_part(self, part: tuple[slice, str]) -> Counter[str]:
        """Write a row range to a location. Return how many cells were escaped, by column."""
        rows, location = part
        with task_slots(resources.process_limit()):
            return self._write_file(self.blocks(rows), location, header=rows.start == 0)

    def write_by_cluster(self, target: str, rows: slice) -> tuple[int, Counter[str]]:
        """Write a row range into one folder for each cluster, `target`/label=N.

        Return the number of files written, and how many cells were escaped, by column. A file's
        name holds a zero-padded row number, so that the files sort in the input's order.
        """
        digits, first_row = len(str(math.prod(self.shape))), rows.start * self._width
        n_files, escaped = 0, Counter[str]()
        by_label = (block.sort_by("label").combine_chunks() for block in self.blocks(rows))
        with task_slots(resources.process_limit()):
            for held in resources.gathered(by_label, _GATHERED_BYTES):
                name = f"part-{first_row:0{digits}}.{self.ending}"
                labels = [block["label"].to_numpy() for block in held]
                for label in functools.reduce(np.union1d, labels, labels[0][:0]):
                    atomic.make_folder(folder := f"{target}/label={label}")
                    escaped += self._write_file(_rows_of(label, held, labels), f"{folder}/{name}")
                    n_files += 1
                first_row += sum(map(len, held))
        return n_files, escaped

    def _write_file(self, blocks: Iterator[Any], target: str, header: bool = True) -> Counter[str]:
        """Write Arrow tables as one file. Return how many cells were escaped, by column.

        Only CSV escapes cells, with a leading ' where a spreadsheet would run them as formulas.
        `header` says whether a CSV file begins with the column names.
        """
        with atomic.new_file(target) as path:
            if self.ending == "csv":
                return write_csv(blocks, path, self._escapes_formulas, header)
            write_parquet(blocks, path)
            return Counter()

    def _sampled(self, block: Any, features: Array) -> Any:
        """Return the rows of an Arrow table that its column `sampled` marks, with their features.

        `features` has one row for each row of `block`. Each named feature gets a column, unless
        `carry` already copies it from the input. Features without names become one column of
        vectors.
        """
        assert self._features
        is_sampled = block["sampled"].to_numpy()
        block = block.filter(is_sampled).drop_columns("sampled")
        for name, cells in feature_columns(self._features, features[is_sampled]).items():
            if name not in self._carried_names:
                free_name = f"input_{name}" if name in block.column_names else name
                block = block.append_column(free_name, cells)
        return block

    def _results_of(self, rows: slice) -> dict[str, Any]:
        """Return the label and the other results of a row range, as arrays by column name."""
        found: dict[str, Any] = {name: _read_flat(own, rows) for name, own in self._results.items()}
        for name in found.keys() & _OF_LABELLED_ROWS:
            values, shape, mask = found[name], self._results[name].shape, found["label"] < 0
            if shape == self.shape:
                found[name] = pa.array(values, mask=mask)
            else:
                # Older versions of Arrow cannot write a null list that has values.
                ends = np.append(0, np.cumsum(~mask) * shape[-1]).astype(np.int32)
                values = values[np.repeat(~mask, shape[-1])]
                found[name] = pa.ListArray.from_arrays(ends, values, mask=pa.array(mask))
        return found


def _read_flat(stored: Any, rows: slice) -> Array:
    """Return a range of the first dimension of one array of labels.zarr, flattened."""
    return stored.read((rows, *(slice(0, side) for side in stored.shape[1:]))).ravel()


def block_rows(source: Source) -> int:
    """Return the number of rows in which a source's features are best read."""
    return source.block_sizes(dataset.most_chunk_rows(source.n_features))[0][0]


def feature_columns(source: Source, rows: Array) -> dict[str, Any]:
    """Return rows of a source as Arrow arrays by name. Features without names are one column."""
    rows = rows.astype(np.result_type(rows, np.float32), copy=False)  # Few readers know float16.
    if source.feature_names:
        return {name: pa.array(rows[:, j]) for j, name in enumerate(source.feature_names)}
    return {"features": pa.FixedSizeListArray.from_arrays(rows.ravel(), rows.shape[1])}


def _check_shapes(export: Export, shape: tuple[int, ...]) -> None:
    """Raise unless the ids and each carried column have one value for each row."""
    for column in filter(None, (export.ids, *export.carried)):
        if column.shape != shape:
            raise DataError(
                f"{column.name!r} in {column.origin} has shape {column.shape}, but the rows have "
                f"shape {shape}. Name one with a value for each row."
            )


@functools.cache
def task_slots(limit: int) -> threading.Semaphore:
    """Return this process's semaphore, which admits as many tasks as fit in `limit` bytes."""
    return threading.Semaphore(max(1, (limit - _PROCESS_BYTES) // _TASK_BYTES))


def _rows_of(label: int, blocks: list[Any], labels: list[Array]) -> Iterator[Any]:
    """Yield one cluster's rows, without the column `label`, in tables of about a block's size.

    `blocks` are Arrow tables that are sorted by label, and `labels` holds the labels of each.
    """
    pieces, fraction = [], 0.0
    for block, own in zip(blocks, labels, strict=True):
        start, stop = own.searchsorted(label), own.searchsorted(label, "right")
        pieces.append(block[start:stop])
        fraction += (stop - start) / len(block)
        if fraction >= 1 or (fraction and block is blocks[-1]):
            yield pa.concat_tables(pieces).drop_columns("label")
            pieces, fraction = [], 0.0


def write_parquet(blocks: Iterator[Any], path: str) -> None:
    """Write one or more Arrow tables as one local Parquet file."""
    first = next(blocks)
    # Ids and distances hardly repeat, and trying a dictionary for them doubles their time.
    repeating = [name for name in first.column_names[1:] if "distance" not in name]
    writer = pq.ParquetWriter(path, first.schema, use_dictionary=repeating)
    with writer, settings.thread_pool(1) as pool:
        pending = pool.submit(writer.write_table, first)
        for block in blocks:  # Each block is read while the one before is written.
            pending.result()
            pending = pool.submit(writer.write_table, block)
        pending.result()


def write_csv(blocks: Iterable[Any], path: str, escape: bool, header: bool = True) -> Counter[str]:
    """Write Arrow tables as one local CSV file. Return how many cells were escaped, by column.

    If `escape` is True, text that a spreadsheet would run as a formula gets a leading '.

    Unlike Arrow's writer, DuckDB's prints every type and quotes only the cells that need it. It
    cannot append, so each block goes through a file of its own.
    """
    piece, escaped = Path(f"{path}.block"), Counter[str]()
    with connect() as database, Path(path).open("wb") as file:
        for number, block in enumerate(map(for_duckdb, blocks)):
            rows = database.from_arrow(_without_formulas(block, escaped) if escape else block)
            rows.write_csv(str(piece), header=header and number == 0)
            with piece.open("rb") as source:
                shutil.copyfileobj(source, file)
            piece.unlink()
    return escaped


def _join(parts: Iterable[str], target: str) -> None:
    """Concatenate the parts of a CSV export into one file."""
    with atomic.new_file(target) as path, Path(path).open("wb") as file:
        for part in parts:
            with manifest.StoredFile(part, "a part of an export").open() as source:
                shutil.copyfileobj(source, file, _COPIED_BYTES)


def _without_formulas(block: Any, escaped: Counter[str]) -> Any:
    """Return an Arrow table with ' before each cell or column name that a spreadsheet would run.

    The number of changed cells in each column is added to `escaped`, in place.
    """
    for position, name in enumerate(block.column_names):
        if is_text((text := plain(block[position])).type):
            runs = pc.and_not(*(pc.match_substring_regex(text, p) for p in (FORMULA, NUMBER)))
            if count := runs.true_count:
                escaped[name] += count
                text = pc.if_else(runs, pc.utf8_replace_slice(text, 0, 0, "'"), text)
                block = block.set_column(position, name, text)
    names = [f"'{name}" if re.search(FORMULA, name) else name for name in block.column_names]
    return block.rename_columns(names)
