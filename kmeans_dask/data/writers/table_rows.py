"""Copying the rows of table files into the arrays of a Zarr group."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from kmeans_dask.data.stores.nodes import IDS, POINTS, ROLES
from kmeans_dask.data.tables.columns import place_of
from kmeans_dask.data.tables.database import BAND_COLUMNS, Database, refusal
from kmeans_dask.data.tables.files import TEXT, Table, unless_missing
from kmeans_dask.data.tables.stray_rows import StrayRows, says_total
from kmeans_dask.data.tables.vectors import as_vector, is_vector_type
from kmeans_dask.data.writers.groups import create_array
from kmeans_dask.errors import DataError
from kmeans_dask.events import Listener
from kmeans_dask.exact.arrays import Array

#: By the name of its array.
Block = dict[str, Array]
#: DuckDB hands rows over in batches of this many.
_BATCH_ROWS = 2048
#: A stored chunk is as large as the chunks that are worked on, so that each is read whole.
_CHUNK_VALUES, _MOST_BATCHES = 2**20, 128


@dataclass(frozen=True)
class Layout:
    """What is taken from each file."""

    names: list[str]  #: The columns that hold the features.
    has_vectors: bool  #: Whether there is one, with a whole row in each cell.
    dtype: type[np.floating[Any]]
    roles: dict[str, str]  #: The other columns, by the name of their array.
    id_type: str


def _chunk_rows(n_features: int) -> int:
    """Whole batches, or a power of two that divides one."""
    rows = max(1, _CHUNK_VALUES // n_features)
    if rows < _BATCH_ROWS:
        return 1 << (rows.bit_length() - 1)
    return min(rows // _BATCH_ROWS, _MOST_BATCHES) * _BATCH_ROWS


def _role_query(table: Table, role: str, i: int) -> str:
    if role == IDS:
        return f"coalesce(c{i}::VARCHAR, '')"
    if role == "weights":
        return table.number(i)
    label = f"c{i}::VARCHAR"
    if table.types[i] in ("FLOAT", "DOUBLE"):  # Another file may hold the labels as integers.
        label = rf"regexp_replace({label}, '\.0$', '')"
    # Any labels will do for comparing partitions, so text is hashed to a number.
    return unless_missing(i, f"(hash({label}) >> 12)::DOUBLE")


class RowWriter:
    def __init__(self, database: Database, group: Any, layout: Layout, listener: Listener) -> None:
        self.database = database
        self.group = group
        self.layout = layout
        self.listener = listener
        self.n_rows = 0
        self._arrays: dict[str, Any] = {}
        self._width = None if layout.has_vectors else len(layout.names)
        group.update_attributes({ROLES: {name: role for role, name in layout.roles.items()}})

    def copy(self, table: Table, limit: int | None) -> None:
        """Append a file's rows, until there are `limit` in all."""
        first_row, strays = self.n_rows, StrayRows()
        most = "" if limit is None else f"LIMIT {limit - first_row}"

        def copy_band(band: range) -> None:
            nonlocal strays
            seen = StrayRows()
            blocks = self._blocks(table, band, most, seen)
            self.n_rows = self._write_all(blocks, first_row, band.start)
            strays = seen if band.start == 0 else strays

        self.database.in_bands(len(self.layout.names), copy_band)
        strays.report(self.database, table, self.listener)

    def _feature_query(self, table: Table, name: str) -> str:
        i, has_vectors = place_of(table, name), self.layout.has_vectors
        if table.types[i] not in TEXT and is_vector_type(table.types[i]) != has_vectors:
            raise DataError(
                f"{table.path}: column {name!r} has the type {table.types[i]}, but earlier files "
                f"have {'vectors' if has_vectors else 'numbers'} there. Correct the file."
            )
        return f"c{i}" if has_vectors else table.number(i)

    def _blocks(self, table: Table, band: range, most: str, strays: StrayRows) -> Iterator[Block]:
        """The first band brings the other columns along."""
        layout = self.layout
        roles = layout.roles if band.start == 0 else {}
        selected = [f"{self._feature_query(table, layout.names[i])} AS x{i}" for i in band]
        for role, name in roles.items():
            selected.append(f"{_role_query(table, role, place_of(table, name))} AS {role}")
        selected.append(f"{says_total(table)} AS total")
        result = self.database.execute(f"SELECT {', '.join(selected)} FROM {table.source()} {most}")
        batches = 1 if layout.has_vectors else max(1, _chunk_rows(len(layout.names)) // _BATCH_ROWS)
        n_read = 0
        while len(frame := result.fetch_df_chunk(batches)):
            if layout.has_vectors:
                rows = self._stacked(table, frame["x0"].to_numpy(object), n_read)
            else:
                rows = frame.iloc[:, : len(band)].to_numpy(layout.dtype)
            strays.see(rows, frame["total"].to_numpy())
            n_read += len(rows)
            yield {POINTS: rows} | {role: frame[role].to_numpy() for role in roles}

    def _stacked(self, table: Table, cells: Array, first_row: int) -> Array:
        rows = None if self._width is None else self._gaps(table, len(cells), self._width)
        for i, cell in enumerate(cells):
            try:
                if (vector := as_vector(cell)) is None:
                    continue
                if rows is None:
                    rows, self._width = self._gaps(table, len(cells), len(vector)), len(vector)
                if len(vector) != self._width:
                    raise ValueError(f"the vector has length {len(vector)}, not {self._width}")
                rows[i] = vector
            except ValueError as error:
                raise DataError(
                    f"{table.place(self.database, first_row + i)}, column "
                    f"{self.layout.names[0]!r}: {error}. Each cell needs all of its numbers, and "
                    "as many as the others. Correct it, or choose other `columns`."
                ) from error
        if rows is None or not self._width:
            raise DataError(
                f"{table.path}: column {self.layout.names[0]!r} holds no vectors in its first "
                f"{len(cells):,} rows. Remove those, or choose other `columns`."
            )
        return rows

    def _gaps(self, table: Table, n_rows: int, width: int) -> Array:
        # One block is written while the next is made. A sparse vector may be far wider than stored.
        if 2 * n_rows * width * np.dtype(self.layout.dtype).itemsize > self.database.memory:
            raise refusal(f"Converting {table.path}", "store the vectors as a Zarr array")
        return np.full((n_rows, width), np.nan, self.layout.dtype)

    def _write_all(self, blocks: Iterator[Block], row: int, column: int) -> int:
        """Write each block while the next is read. Returns the row after the last."""
        with ThreadPoolExecutor(1) as pool:
            writing = pool.submit(lambda: None)
            for block in blocks:
                writing.result()
                if not self._arrays:
                    self._create(block)
                writing = pool.submit(self._write, block, row, column)
                row += len(block[POINTS])
            writing.result()
        return row

    def _create(self, block: Block) -> None:
        layout, width = self.layout, self._width
        assert width is not None
        side = _chunk_rows(width)
        # Cut along the columns too, so that a band fills whole chunks.
        chunks = (side, width if layout.has_vectors else min(width, BAND_COLUMNS))
        self._arrays[POINTS] = create_array(
            self.group, POINTS, (0, width), layout.dtype, chunks, dimension_names=("row", "feature")
        )
        for role in layout.roles:
            self._arrays[role] = create_array(
                self.group,
                role,
                (0,),
                str if role == IDS else block[role].dtype,
                (side,),
                dimension_names=("row",),
                attributes={"type": layout.id_type} if role == IDS else {},
            )
        if not layout.has_vectors:
            names = create_array(
                self.group, "feature", (width,), str, (width,), dimension_names=["feature"]
            )
            names[...] = np.array(layout.names, object)

    def _write(self, block: Block, row: int, column: int) -> None:
        for name, values in block.items():
            array, stop = self._arrays[name], row + len(values)
            if stop > array.shape[0]:
                array.resize((stop, *array.shape[1:]))
            if name == POINTS:
                array[row:stop, column : column + values.shape[1]] = values
            else:
                array[row:stop] = values
