"""Tables as one Zarr group. Workers write its chunks."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from kmeans_dask.data.copies import Copy
from kmeans_dask.data.dataset import most_chunk_rows
from kmeans_dask.data.manifest import Manifest
from kmeans_dask.data.members import Column, Members
from kmeans_dask.data.request import Request
from kmeans_dask.data.source import StoredSource
from kmeans_dask.data.spreading import slices, task_slices, wherever_possible
from kmeans_dask.data.stores.nodes import IDS, POINTS, ROLES
from kmeans_dask.data.tables.columns import Layout, layout_of, likely_id
from kmeans_dask.data.tables.conversions import convert, open_pieces
from kmeans_dask.data.tables.parquet_files import ParquetFiles
from kmeans_dask.data.tables.parquet_rows import ParquetRows
from kmeans_dask.data.writers.groups import create_array, new_group
from kmeans_dask.data.writers.texts import as_stored_text, sql_type_of, write_texts
from kmeans_dask.errors import DataError
from kmeans_dask.exact.arrays import Array
from kmeans_dask.locations.writing import make_folder, remove_folder, scratch_name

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
    manifests: list[Manifest], path: str, request: Request, limit: int | None
) -> Ingested:
    """Text is converted beside the group first, where workers can reach it."""
    scratch = f"{path.rpartition('/')[0]}/{scratch_name()}"
    try:
        with new_group(path, CONVERTED_TABLE) as group, contextlib.ExitStack() as checks:
            for manifest in manifests:
                checks.enter_context(manifest.unchanged())
            tables = list(_tables(manifests, scratch, request, limit or math.inf))
            n_rows = min(sum(table.rows.n_rows for table in tables), limit or 2**63)
            arrays = _create_arrays(group, tables, n_rows, request)
            least = _TASK_CHUNKS * arrays[POINTS].chunks[0]
            cuts = tables[0].rows.task_cuts() if len(tables) == 1 else None
            for side in {array.chunks[0] for array in arrays.values()}:
                alike = {name: a for name, a in arrays.items() if a.chunks[0] == side}
                tasks = task_slices(n_rows, least, cuts, side)
                list(wherever_possible(request.spread, _Writer(tables, alike).write, tasks))
    finally:
        remove_folder(scratch)
    return Ingested(n_rows, tables[0].layout.names, request.id_column or tables[0].likely_id)


def _by_format(manifests: list[Manifest]) -> Iterator[Manifest]:
    """Join neighbours of one format, as a shell gives each file of a glob as an argument."""
    for _, same in itertools.groupby(manifests, lambda m: m if m.snapshot else m.format):
        yield Manifest.joined(list(same))


def _tables(
    manifests: list[Manifest], scratch: str, request: Request, limit: float
) -> Iterator[_Table]:
    rows: Any
    members: Members | None
    for number, manifest in enumerate(_by_format(manifests)):
        if manifest.format != "csv":
            members = files = ParquetFiles(manifest)
            layout = layout_of(heads := files.heads(), request)
            rows, guess = ParquetRows(files, layout, request), likely_id(heads[0], layout)
        else:
            make_folder(folder := f"{scratch}/{number}", parents=True)
            layout, guess, _ = conversion = convert(manifest, folder, request, limit)
            rows, members = open_pieces(manifest.name, Copy(folder), conversion, request)
        members = members or Members(manifest.name)
        members.null_values = request.null_values
        named = {role: members.numbers(n, role, rows.shape) for role, n in request.named.items()}
        ids = None if request.id_column is None else members.column(request.id_column)
        yield _Table(layout, guess, {POINTS: rows} | named, ids)
        request = replace(request, columns=tuple(layout.names))
        if (limit := limit - rows.n_rows) <= 0:
            return


def _create_arrays(
    group: Any, tables: list[_Table], n_rows: int, request: Request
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
    for role in request.named:
        arrays[role] = create_array(
            group, role, (n_rows,), float, (side,), dimension_names=dims[:1]
        )
    roles = dict(request.named)
    if ids := tables[0].ids:
        kind = "" if ids.former_type == "" else sql_type_of(ids.reader()(slice(0, 1)).type)
        options = {"dimension_names": dims[:1], "attributes": {"type": kind}}
        arrays[IDS] = create_array(group, IDS, (n_rows,), str, (min(side, _ID_ROWS),), **options)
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
