"""Parquet files as one table. Opening reads their footers, and a cursor streams their pages.

The features of Parquet files, which each worker decodes for itself.
"""

import bisect
import itertools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from dask.system import CPU_COUNT

from kmeans_dask.backends.reference.arrays import Array, ceil_div
from kmeans_dask.errors import AmbiguousInputError, DataError, EmptyInputError
from kmeans_dask.io.cf import without_nodata
from kmeans_dask.io.columns import Column, ColumnLookup, as_codes
from kmeans_dask.io.filesystems import filesystem
from kmeans_dask.io.manifest import Manifest, ManifestEntry, StoredFile
from kmeans_dask.io.options import ReadOptions
from kmeans_dask.io.resources import process_limit
from kmeans_dask.io.source import BlockSizes, Region, StoredSource, regular_blocks
from kmeans_dask.io.tables import cells as vectors
from kmeans_dask.io.tables.cells import (
    BadCellError,
    Dialect,
    as_numbers,
    clean,
    is_number,
    is_text,
    plain_type,
)
from kmeans_dask.io.tables.features import Head, Layout

#: Bytes of a column that are read at once: from a disk, and from another machine.
_BUFFER, _REMOTE_BUFFER = 2**16, 2**20
#: A column's reader holds a dictionary and a page, of a megabyte each and once more as stored.
#: DuckDB writes pages of up to 100 MB.
_USUAL_PAGES, _LARGE_PAGES = 3 * 2**20, 200 * 2**20
#: Rows in a batch of ids or of carried text, which may be long.
_COLUMN_ROWS = 2**14
#: Footers that are fetched at once. Each waits for another machine.
_REMOTE_FOOTERS = 16
#: Columns whose first cells are read at once, and the rows in which a vector's length is sought.
_SAMPLED_TOGETHER, _SAMPLED_VECTORS = 32, 2048
#: Decoded bytes in a batch of one column, whose cells may be long text.
_BATCH_BYTES = 2**24
#: Spark's INT96 times would be read as nanoseconds, which wrap outside the years 1677 to 2262.
_READ_OPTIONS = {"coerce_int96_timestamp_unit": "us", "pre_buffer": False}


class _Columns(NamedTuple):
    """The columns that a file gives. Files with the same schema share one of these."""

    schema: Any  #: In Arrow, with the table's names and types, and partition columns last.
    stored_names: dict[str, str]  #: By name, what each column is called in the file.
    defaults: dict[str, Any]  #: By name, the value of a column that the file lacks.


class _File(NamedTuple):
    file: StoredFile
    entry: ManifestEntry
    columns: _Columns
    group_rows: list[int]  #: The rows of each row group, without the deleted ones.


class Batch(NamedTuple):
    start: int  #: In the whole table.
    columns: list[Any]

    @property
    def stop(self) -> int:
        return self.start + len(self.columns[0])


class ParquetFiles(ColumnLookup):
    def __init__(self, manifest: Manifest, trust_marks: bool = True) -> None:
        super().__init__(manifest.name)
        self.files: list[_File] = []
        self._column_bytes: dict[str, int] = {}
        known: list[tuple[Any, _Columns]] = []
        largest = None
        stored = manifest.stored_files("Parquet", trust_marks)
        footers = _footers(stored, manifest)
        for entry, file, parquet in zip(manifest.files, stored, footers, strict=True):
            footer = parquet.metadata
            if entry.n_rows not in (None, footer.num_rows):
                raise DataError(
                    f"{file.name} has {footer.num_rows:,} rows, but its table's log says "
                    f"{entry.n_rows:,}. Restore the file."
                )
            entry = entry._replace(n_rows=footer.num_rows)
            groups = list(map(footer.row_group, range(footer.num_row_groups)))
            if not any(group_rows := _live_rows(entry, [group.num_rows for group in groups])):
                continue
            columns = next((ours for theirs, ours in known if theirs.equals(footer.schema)), None)
            if columns is None:
                with file.reading():
                    columns = _columns_of(parquet.schema_arrow, manifest)
                known.append((footer.schema, columns))
            self.files.append(_File(file, entry, columns, group_rows))
            for group in groups:
                if largest is None or group.total_byte_size > largest[0].total_byte_size:
                    largest = group, footer.created_by, columns
        if largest is None:
            raise EmptyInputError(f"{manifest.name} has no rows.")
        self._size_up(*largest)
        self._starts = [0, *itertools.accumulate(sum(f.group_rows) for f in self.files)]
        #: Where each row group begins.
        self.cuts = [0, *itertools.accumulate(n for f in self.files for n in f.group_rows)]
        self.n_rows = self.cuts[-1]
        self.is_remote = self.files[0].file.is_remote

    def _size_up(self, group: Any, writer: str | None, columns: _Columns) -> None:
        most = _LARGE_PAGES if "DuckDB" in (writer or "") else _USUAL_PAGES
        names = {stored: name for name, stored in columns.stored_names.items()}
        for chunk in map(group.column, range(group.num_columns)):
            path = chunk.path_in_schema
            name = names.get(path) or names.get(path.partition(".")[0], "")
            size = min(chunk.total_compressed_size + chunk.total_uncompressed_size, most) + _BUFFER
            self._column_bytes[name] = self._column_bytes.get(name, 0) + size

    def reader_bytes(self, name: str) -> int:
        """What a cursor holds for one column."""
        return self._column_bytes.get(name, _USUAL_PAGES)

    def heads(self) -> list["ParquetHead"]:
        """Of the first file, and of each other that is the first with its columns."""
        first: dict[Any, _File] = {}
        for file in self.files:
            first.setdefault((id(file.columns), *file.entry.partition), file)
        return list(map(ParquetHead, first.values()))

    def column(self, name: str) -> Column:
        return _ParquetColumn(self, name)

    def locate(self, row: int) -> str:
        number = bisect.bisect_right(self._starts, row) - 1
        return f"{self.files[number].file.name}, row {row - self._starts[number]}"

    def group_start(self, row: int) -> int:
        return self.cuts[bisect.bisect_right(self.cuts, row) - 1]

    def batches(self, names: list[str], batch_rows: int, row: int) -> Iterator[Batch]:
        """From the start of that row's group to the end of the table."""
        start = self.group_start(row)
        number = bisect.bisect_right(self._starts, row) - 1
        for file, first in zip(self.files[number:], self._starts[number:], strict=False):
            before = list(itertools.accumulate(file.group_rows, initial=first))
            for columns in _batches_of(file, names, batch_rows, before.index(start)):
                yield (batch := Batch(start, columns))
                start = batch.stop


def _footers(files: list[StoredFile], manifest: Manifest) -> Iterator[Any]:
    """Each file as pyarrow describes it. The files are closed again."""

    def footer_of(file: StoredFile) -> Any:
        try:
            with file.reading(), _opened(file) as source:
                return pq.ParquetFile(source, **_READ_OPTIONS)
        except DataError as error:
            fs, path = filesystem(file.name)
            if manifest.snapshot is None or fs.exists(path):
                raise
            raise DataError(
                f"Cannot read version {manifest.snapshot.version} of {manifest}: its data file "
                f"{file.name} does not exist. A vacuum or other clean-up removes the files of old "
                "versions. Set a later `version`, or restore the file."
            ) from error

    with ThreadPoolExecutor(_REMOTE_FOOTERS) as pool:
        yield from (pool.map if files[0].is_remote else map)(footer_of, files)


def _opened(file: StoredFile) -> Any:
    return file.open() if file.is_remote else pa.OSFile(file.name)


def _live_rows(entry: ManifestEntry, group_rows: list[int]) -> list[int]:
    if (deleted := entry.deleted_rows()) is None:
        return group_rows
    ends = itertools.pairwise(itertools.accumulate(group_rows, initial=0))
    return [stop - start - int(deleted[start:stop].sum()) for start, stop in ends]


def _columns_of(stored: Any, manifest: Manifest) -> _Columns:
    """Match a file's columns with those of its table, or else add its partition columns."""
    if manifest.snapshot is None:
        names = {clean(name): name for name in stored.names}
        fields = [field.with_name(clean(field.name)) for field in stored]
        keys = manifest.partition_types.items()
        fields += [pa.field(clean(key), kind) for key, kind in keys if clean(key) not in names]
        return _Columns(pa.schema(fields, stored.metadata), names, {})
    wanted = manifest.snapshot.columns
    ids = {f.name: (f.metadata or {}).get(b"PARQUET:field_id") for f in stored}
    by_id = {int(number): name for name, number in ids.items() if number}
    by_name = {name.lower(): name for name in stored.names}  # Spark ignores case.
    if not by_id and not any(column.stored_names for column in wanted):
        raise ValueError("it has no field ids, and its table has no name mapping")
    names = {}
    for column in wanted:
        if by_id and column.field_id is not None:
            found = by_id.get(column.field_id)
        else:
            found = next(filter(None, (by_name.get(n.lower()) for n in column.stored_names)), None)
        names |= {clean(column.name): found} if found else {}
    schema = pa.schema((clean(column.name), column.type) for column in wanted)
    return _Columns(schema, names, {clean(column.name): column.default for column in wanted})


def _batches_of(file: _File, names: list[str], size: int, first_group: int) -> Iterator[list[Any]]:
    """The named columns of a file, from one row group on and without deleted rows."""
    schema, stored_names, defaults = file.columns
    constants = defaults | {clean(key): value for key, value in file.entry.partition.items()}
    types = dict(zip(schema.names, schema.types, strict=True))
    wanted = [stored_names[name] for name in names if name in stored_names]
    deleted = file.entry.deleted_rows()

    def column(batch: Any, name: str) -> Any:
        if name not in stored_names:
            return pa.repeat(pa.scalar(constants[name], types[name]), len(batch))
        return _as_type(batch[stored_names[name]], types[name], name)

    buffer = _REMOTE_BUFFER if file.file.is_remote else _BUFFER
    with file.file.reading(), _opened(file.file) as source:
        options = {"buffer_size": buffer, "page_checksum_verification": True}
        parquet = pq.ParquetFile(source, **options, **_READ_OPTIONS)
        groups = list(map(parquet.metadata.row_group, range(len(file.group_rows))))
        row = sum(group.num_rows for group in groups[:first_group])
        for number, group in enumerate(groups[first_group:], first_group):
            end, rows = row + group.num_rows, size
            if len(names) == 1:
                rows = min(size, 1 + _BATCH_BYTES * group.num_rows // (group.total_byte_size + 1))
            for batch in parquet.iter_batches(rows, [number], wanted, use_threads=False):
                file.file.confirm()
                columns, start, row = [column(batch, name) for name in names], row, row + len(batch)
                if deleted is not None:
                    columns = [cells.filter(~deleted[start:row]) for cells in columns]
                if len(columns[0]):
                    yield columns
            if row != end:
                raise ValueError(f"row group {number} has more or fewer rows than it declares")


def _as_type(cells: Any, kind: Any, name: str) -> Any:
    """A table's column may have become wider since a file was written."""
    if cells.type == kind:
        return cells
    if _field_names(cells.type) != _field_names(kind):  # A cast would fill the fields with nulls.
        raise ValueError(f"the fields inside column {name!r} are not those of the table's schema")
    return cells.cast(kind)


def _field_names(kind: Any) -> list[str]:
    """The names of the fields of all structs within a type."""
    fields = [kind.field(i) for i in range(kind.num_fields)]
    own = [field.name for field in fields] if pa.types.is_struct(kind) else []
    return own + [name for field in fields for name in _field_names(field.type)]


class Cursor:
    """Some columns of a table. It goes on from where it stopped, if that is the shorter way."""

    def __init__(self, table: ParquetFiles, names: list[str], batch_rows: int) -> None:
        self._pool = pa.default_memory_pool()
        self._table = table
        self._names = names
        self._batch_rows = batch_rows
        self._coming: Iterator[Batch] = iter(())
        self._held: Batch | None = None

    def __del__(self) -> None:
        """Arrow would keep the pages' memory, which the caches then count on."""
        self._coming, self._held = iter(()), None
        self._pool.release_unused()

    def read(self, rows: slice) -> Iterator[Batch]:
        at = rows.start
        while at < rows.stop:
            held = self._held
            if held is None or at < held.start or self._table.group_start(at) > held.stop:
                self._coming = self._table.batches(self._names, self._batch_rows, at)
                held = next(self._coming)
            while held.stop <= at:
                held = next(self._coming)
            self._held, count = held, min(rows.stop, held.stop) - at
            yield Batch(at, [column.slice(at - held.start, count) for column in held.columns])
            at += count


class ParquetHead(Head):
    def __init__(self, file: _File) -> None:
        schema, stored_names, defaults = file.columns
        keys = set(map(clean, file.entry.partition))
        # A folder's name may hold a key that another file's folders lack.
        given = stored_names.keys() | defaults.keys() | keys
        fields = [field for field in schema if field.name in given]
        self.stored_types = [field.type for field in fields]
        names = [field.name for field in fields]
        super().__init__(file.file.name, names, list(map(plain_type, self.stored_types)))
        self._file = file
        self._samples: dict[int, Any] = {}
        # An index that only counts is described there, and has no column.
        levels = (schema.pandas_metadata or {}).get("index_columns", [])
        self.asides = {clean(n): "a data frame's index" for n in levels if isinstance(n, str)}
        if not defaults:  # In plain Parquet, a file's own column wins over its folder's name.
            keys -= stored_names.keys()
        self.asides |= dict.fromkeys(keys, "a partition key")

    def sample(self, i: int) -> Any:
        """Its flat neighbours come with it, since each read parses the footer."""
        if i not in self._samples:
            is_flat = [not pa.types.is_nested(kind) for kind in self.types]
            near = range(i, min(i + _SAMPLED_TOGETHER, len(self.names)))
            places = [j for j in near if is_flat[j] and self.types[j] == self.types[i]] or [i]
            places = [j for j in places if len(self.places[self.names[j]]) == 1 or j == i]
            self.place_of(self.names[i])
            size = self.sample_rows if is_flat[i] else _SAMPLED_VECTORS
            batch = next(_batches_of(self._file, [self.names[j] for j in places], size, 0))
            self._samples |= zip(places, batch, strict=True)
        return self._samples[i]


class _ParquetColumn(Column):
    def __init__(self, table: ParquetFiles, name: str) -> None:
        self.name, self.origin, self.shape = clean(name), table.origin, (table.n_rows,)
        self._table = table
        self._type = pa.null()
        for head in table.heads():
            kind = head.stored_types[head.place_of(name)]
            kind = plain_type(kind) if pa.types.is_dictionary(kind) else kind
            try:
                both = [pa.schema([(name, own)]) for own in (self._type, kind)]
                self._type = pa.unify_schemas(both, promote_options="permissive").types[0]
            except pa.ArrowException as error:
                raise DataError(
                    f"{head.path}: column {name!r} has the type {kind}, but earlier files have "
                    f"{self._type} there. Correct the file."
                ) from error

    def reader(self) -> Callable[[slice], Any]:
        cursor = Cursor(self._table, [self.name], _COLUMN_ROWS)
        return lambda rows: pa.concat_arrays(list(map(self._in_common_type, cursor.read(rows))))

    def _in_common_type(self, batch: Batch) -> Any:
        [cells] = batch.columns
        try:
            return cells.cast(self._type)
        except pa.ArrowInvalid as error:
            raise DataError(
                f"{self._table.locate(batch.start)}: column {self.name!r} has the type "
                f"{cells.type}, but another file of {self.origin} has {self._type}, which cannot "
                f"hold its values ({error}). Write the column with one type in every file."
            ) from error

    def task_cuts(self) -> list[int]:
        return self._table.cuts


#: Values in a batch, which stay in the L2 cache. Many columns still get rows enough to hide Python.
_BATCH_VALUES, _FEWEST_BATCH_ROWS = 2**18, 2048
#: Of the memory limit, for the pages that all the threads' cursors hold.
_FOR_PAGES = 1 / 4


class ParquetRows(StoredSource):
    """If the pages of all its columns do not fit at once, each block is read in bands of them."""

    reads_in_order = True

    def __init__(self, table: ParquetFiles, layout: Layout, options: ReadOptions) -> None:
        self.name = f"{table.origin} (counting its rows from 0)"
        self.shape = (table.n_rows,)
        self.n_features = layout.n_features
        self.feature_names = layout.feature_names
        self.is_remote = table.is_remote
        self.masked = options.nodata is not None
        self._categories = set(map(clean, options.categories))
        types = (kind for head in table.heads() for kind in _types(head, layout, self._categories))
        kinds = set(map(vectors.value_type, types))
        self.dtype = np.result_type(*kinds, *[np.float32] * self.masked)
        self._table = table
        self._layout = layout
        self._nodata = options.nodata
        self._dialect = Dialect(null_values=options.null_values)
        pages = sum(map(table.reader_bytes, layout.names))
        n_bands = ceil_div(pages, int(_FOR_PAGES * process_limit() / CPU_COUNT))
        self._band = ceil_div(len(layout.names), n_bands)
        self.reader_bytes = pages * self._band // len(layout.names)

    @property
    def _is_banded(self) -> bool:
        return self._band < len(self._layout.names)

    def block_sizes(self, rows: int) -> BlockSizes:
        if self._is_banded:  # Each block decodes its row group from the start.
            rows = max(rows, self.reader_bytes // (3 * self.bytes_read_per_row))
        return regular_blocks(self.shape, (1,), rows)

    def task_cuts(self) -> list[int]:
        return self._table.cuts

    def read(self, region: Region) -> Array:
        return self.reader()(region)

    def reader(self) -> Callable[[Region], Array]:
        names, size = self._layout.names, ceil_div(_BATCH_VALUES, self.n_features)
        size = size if self._layout.vector_length else max(size, _FEWEST_BATCH_ROWS)
        lasting = Cursor(self._table, names, size)

        def read(region: Region) -> Array:
            [rows] = region
            found = np.empty((rows.stop - rows.start, self.n_features), self.dtype)
            for first in range(0, len(names), self._band):
                band = names[first : first + self._band]
                cursor = Cursor(self._table, band, size) if self._is_banded else lasting
                for batch in cursor.read(rows):
                    values = self._decoded(batch, band)
                    start = batch.start - rows.start
                    found[start : start + len(values), first : first + values.shape[1]] = values
            return found

        return read

    def _decoded(self, batch: Batch, names: list[str]) -> Array:
        found, length = [], self._layout.vector_length
        nulls = self._dialect.null_values
        try:
            for cells, name in zip(batch.columns, names, strict=True):
                if length:
                    values = vectors.as_matrix(cells, length, self.dtype, nulls)
                elif name in self._categories:
                    values = as_codes(cells, nulls)
                else:
                    values = as_numbers(cells, self._dialect)
                found.append(without_nodata(values, self._nodata))
        except BadCellError as error:
            remedy, settings = error.remedy(nulls)
            raise AmbiguousInputError(
                f"{self._table.locate(batch.start + error.row)} (counting from 0), column "
                f"{names[len(found)]!r}: {error}. Correct it, or choose other `columns`.{remedy}",
                settings,
            ) from error
        return found[0] if length else np.array(found, self.dtype).T

    def locate(self, row: int, column: int | None = None) -> str:
        place = super().locate(row, column)
        return f"{place} ({self._table.locate(row)})" if self._table.files[1:] else place

    def probe(self) -> None:
        for file in (self._table.files[0], self._table.files[-1]):
            file.file.confirm()


def _types(head: ParquetHead, layout: Layout, categories: set[str]) -> list[Any]:
    """Of the features in one file, which must be of the first file's kind."""
    stored = {name: head.types[head.place_of(name)] for name in layout.names}
    types = [pa.float64() if name in categories else stored[name] for name in layout.names]
    for name, kind in zip(layout.names, types, strict=True):
        is_scalar = is_number(kind) or pa.types.is_boolean(kind)
        fits = vectors.is_vector_type(kind) if layout.vector_length else is_scalar
        if not (fits or is_text(kind) or pa.types.is_null(kind)):
            raise DataError(
                f"{head.path}: column {name!r} has the type {kind}, where "
                f"{'vectors' if layout.vector_length else 'numbers'} are needed. Correct the file, "
                "or choose other `columns`."
            )
    return types
