"""Ids as a Zarr array of text, and the way back to their types.

Tables as one Zarr group. Workers write its chunks.
"""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numcodecs
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from zarr.buffer import default_buffer_prototype
from zarr.core.sync import sync

from kmeans_dask.backends.reference.arrays import Array
from kmeans_dask.errors import DataError
from kmeans_dask.io.atomic import make_folder, remove_folder, scratch_name
from kmeans_dask.io.columns import Column, ColumnLookup
from kmeans_dask.io.copies import Copy
from kmeans_dask.io.dataset import most_chunk_rows
from kmeans_dask.io.manifest import Manifest
from kmeans_dask.io.options import ReadOptions
from kmeans_dask.io.resources import slices, task_slices, wherever_possible
from kmeans_dask.io.source import StoredSource
from kmeans_dask.io.tables.cells import plain
from kmeans_dask.io.tables.conversion import convert, open_pieces
from kmeans_dask.io.tables.features import Layout, layout_of, likely_id
from kmeans_dask.io.tables.parquet import ParquetFiles, ParquetRows
from kmeans_dask.io.zarr.groups import IDS, POINTS, ROLES
from kmeans_dask.io.zarr.writing import create_array, new_group

_WHOLE = {"TINYINT": "int8", "SMALLINT": "int16", "INTEGER": "int32", "BIGINT": "int64"}
#: By the names that an array of ids keeps in its attribute `type`.
SQL_TYPES = {name: pa.type_for_alias(alias) for name, alias in _WHOLE.items()}
SQL_TYPES |= {f"U{name}": pa.type_for_alias(f"u{alias}") for name, alias in _WHOLE.items()}
SQL_TYPES |= {"DATE": pa.date32(), "TIMESTAMP": pa.timestamp("us"), "DOUBLE": pa.float64()}
SQL_TYPES |= {"TIMESTAMP_NS": pa.timestamp("ns"), "TIMESTAMP_MS": pa.timestamp("ms")}


def sql_type_of(kind: Any) -> str:
    return next((name for name, known in SQL_TYPES.items() if known == kind), "VARCHAR")


def as_stored_text(ids: Any) -> Any:
    """A missing one is empty."""
    if pa.types.is_nested(ids.type) or "binary" in str(plain(ids).type):
        from kmeans_dask.io.tables.database import connect

        with connect() as database:  # It knows how to print them all, UUIDs too.
            ids = pa.table(database.from_arrow(pa.table({"id": ids})).select("id::VARCHAR"))[0]
    return plain(ids).cast(pa.string()).fill_null("")


def write_texts(array: Any, number: int, texts: Any) -> None:
    """One chunk of an array from `create_array`. Zarr itself would make an object of each text.

    The codec vlen-utf8 gives the count, and then each text after its length in bytes.
    """
    [size] = array.chunks
    texts = pa.concat_arrays([*texts.chunks, pa.repeat("", size - len(texts))]).cast(pa.binary())
    lengths = pa.py_buffer(pc.binary_length(texts).to_numpy().astype("<u4"))
    prefixes = pa.Array.from_buffers(pa.binary(4), size, [None, lengths]).cast(pa.binary())
    entries = pc.binary_join_element_wise(prefixes, texts, b"")
    n_bytes = np.frombuffer(entries.buffers()[1], np.int32)[size]
    data = b"".join([size.to_bytes(4, "little"), entries.buffers()[2][:n_bytes]])
    data = numcodecs.CRC32C(location="end").encode(numcodecs.Blosc("lz4").encode(data))
    key = array.store_path / array.metadata.encode_chunk_key((number,))
    sync(key.set(default_buffer_prototype().buffer.from_bytes(bytes(data))))


CONVERTED_TABLE = "a converted table"
#: Chunks that a task writes at least, to hide what it costs to begin.
_TASK_CHUNKS = 4
#: Ids in a chunk, which is encoded and decoded whole: 16 MB if each has a kilobyte.
_ID_ROWS = 2**14


class Ingested(NamedTuple):
    n_rows: int
    columns: list[str]
    id_column: str | None  #: The one that was named or, failing that, one that could serve.


class _Table(NamedTuple):
    """Files of one kind that follow one another."""

    layout: Layout
    likely_id: str | None
    numbers: dict[str, Any]  #: Sources, by the name of their array.
    ids: Column | None

    @property
    def rows(self) -> StoredSource:
        return self.numbers[POINTS]


def write_store(
    manifests: list[Manifest], path: str, options: ReadOptions, limit: int | None
) -> Ingested:
    """Text is converted beside the group first, where workers can reach it."""
    scratch = f"{path.rpartition('/')[0]}/{scratch_name()}"
    try:
        with new_group(path, CONVERTED_TABLE) as group, contextlib.ExitStack() as checks:
            for manifest in manifests:
                checks.enter_context(manifest.unchanged())
            tables = list(_tables(manifests, scratch, options, limit or math.inf))
            n_rows = min(sum(table.rows.n_rows for table in tables), limit or 2**63)
            arrays = _create_arrays(group, tables, n_rows, options)
            least = _TASK_CHUNKS * arrays[POINTS].chunks[0]
            cuts = tables[0].rows.task_cuts() if len(tables) == 1 else None
            for side in {array.chunks[0] for array in arrays.values()}:
                alike = {name: a for name, a in arrays.items() if a.chunks[0] == side}
                tasks = task_slices(n_rows, least, cuts, side)
                list(wherever_possible(options.spread, _Writer(tables, alike).write, tasks))
    finally:
        remove_folder(scratch)
    return Ingested(n_rows, tables[0].layout.names, options.id_column or tables[0].likely_id)


def _by_format(manifests: list[Manifest]) -> Iterator[Manifest]:
    """Join neighbours of one format, as a shell gives each file of a glob as an argument."""
    for _, same in itertools.groupby(manifests, lambda m: m if m.snapshot else m.format):
        yield Manifest.joined(list(same))


def _tables(
    manifests: list[Manifest], scratch: str, options: ReadOptions, limit: float
) -> Iterator[_Table]:
    rows: Any
    members: ColumnLookup | None
    for number, manifest in enumerate(_by_format(manifests)):
        if manifest.format != "csv":
            members = files = ParquetFiles(manifest)
            layout = layout_of(heads := files.heads(), options)
            rows, guess = ParquetRows(files, layout, options), likely_id(heads[0], layout)
        else:
            make_folder(folder := f"{scratch}/{number}", parents=True)
            layout, guess, _ = conversion = convert(manifest, folder, options, limit)
            rows, members = open_pieces(manifest.name, Copy(folder), conversion, options)
        members = members or ColumnLookup(manifest.name)
        members.null_values = options.null_values
        named = {role: members.numbers(n, role, rows.shape) for role, n in options.named.items()}
        ids = None if options.id_column is None else members.column(options.id_column)
        yield _Table(layout, guess, {POINTS: rows} | named, ids)
        options = replace(options, columns=tuple(layout.names))
        if (limit := limit - rows.n_rows) <= 0:
            return


def _create_arrays(
    group: Any, tables: list[_Table], n_rows: int, options: ReadOptions
) -> dict[str, Any]:
    layout, width = tables[0].layout, tables[0].layout.n_features
    if any(table.layout != layout for table in tables):
        raise DataError(f"The files of {tables[0].rows.name} hold vectors of different lengths.")
    side = min(most_chunk_rows(width), n_rows)  # So that each is read whole.
    dtype = np.result_type(np.float32, *(table.rows.dtype for table in tables))
    dims = ("row", "feature")
    arrays = {
        POINTS: create_array(
            group, POINTS, (n_rows, width), dtype, (side, width), dimension_names=dims
        )
    }
    for role in options.named:
        arrays[role] = create_array(
            group, role, (n_rows,), float, (side,), dimension_names=dims[:1]
        )
    roles = dict(options.named)
    if ids := tables[0].ids:
        kind = "" if ids.former_type == "" else sql_type_of(ids.reader()(slice(0, 1)).type)
        array_options = {"dimension_names": dims[:1], "attributes": {"type": kind}}
        arrays[IDS] = create_array(
            group, IDS, (n_rows,), str, (min(side, _ID_ROWS),), **array_options
        )
        roles[IDS] = ids.name
    if names := layout.feature_names:
        labels = create_array(group, "feature", (width,), str, (width,), dimension_names=dims[1:])
        labels[...] = np.array(names, object)
    group.update_attributes({ROLES: {name: role for role, name in roles.items()}})
    return arrays


@dataclass(frozen=True)
class _Writer:
    tables: list[_Table]
    arrays: dict[str, Any]

    def write(self, rows: slice) -> None:
        """Whole chunks."""
        first = next(iter(self.arrays.values()))
        if root := getattr(first.store, "root", None):
            root.stat()  # If this worker cannot see the folder, Zarr would make another.
        side = first.chunks[0]
        # Very wide Parquet is quick only in its own, longer blocks.
        step = max(1, self.tables[0].rows.block_sizes(side)[0][0] // side) * side
        for name, array in self.arrays.items():
            readers = [self._reader(table, name) for table in self.tables]
            for chunk in slices(rows, step if name == POINTS else side):
                pieces = [readers[number](own) for number, own in self._shares(chunk)]
                if name == IDS:
                    write_texts(array, chunk.start // side, pa.chunked_array(pieces))
                else:
                    values = np.concatenate(pieces) if pieces[1:] else pieces[0]
                    array[chunk] = values.reshape(-1, *array.shape[1:])

    def _reader(self, table: _Table, name: str) -> Callable[[slice], Any]:
        if table.ids and name == IDS:
            read_ids = table.ids.reader()
            return lambda rows: as_stored_text(read_ids(rows))
        read: Callable[[tuple[slice]], Array] = table.numbers[name].reader()
        return lambda rows: read((rows,))

    def _shares(self, rows: slice) -> Iterator[tuple[int, slice]]:
        """The tables that hold those rows, and their own numbers for them."""
        first = 0
        for number, table in enumerate(self.tables):
            start = max(rows.start - first, 0)
            stop = min(rows.stop - first, table.rows.n_rows)
            if start < stop:
                yield number, slice(start, stop)
            first += table.rows.n_rows
