"""Reading Parquet files in place, as one table. Delta and Iceberg tables are read this way too.

Opening a table reads only the files' footers. Each worker then decodes the rows that it needs, a
page at a time, so a large row group never has to fit in memory.

With `where`, the chosen rows of each row group are counted first. Only the counts and a checksum
are kept, so that nothing as long as the input is held. A reader evaluates the condition again in
each row group of which only some rows are chosen.
"""

import bisect
import contextlib
import functools
import itertools
import math
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from dask.system import CPU_COUNT

from kmeans_dask.backends.reference.arrays import Array, ceil_div
from kmeans_dask.errors import AmbiguousInputError, DataError, EmptyInputError
from kmeans_dask.io import cf, copies, filesystems, resources
from kmeans_dask.io.columns import Column, ColumnLookup, as_codes
from kmeans_dask.io.manifest import Manifest, ManifestEntry, StoredFile
from kmeans_dask.io.options import ReadOptions
from kmeans_dask.io.source import BlockSizes, Region, StoredSource
from kmeans_dask.io.tables import cells
from kmeans_dask.io.tables.cells import clean, plain_type
from kmeans_dask.io.tables.features import FeatureColumns, TableSample
from kmeans_dask.progress import tracked
from kmeans_dask.settings import thread_pool

#: Bytes of a column that are read at once, from a local disk and from a remote store.
_BUFFER, _REMOTE_BUFFER = 2**16, 2**20
#: Bytes that the reader of one column holds: a dictionary and a page of a megabyte each, and one of
#: them again in compressed form. DuckDB writes pages of up to 100 MB.
_USUAL_PAGES, _LARGE_PAGES = 3 * 2**20, 200 * 2**20
#: The fraction of the memory limit that the readers of all threads may take for pages.
_FOR_PAGES = 1 / 4
#: Values in a batch of features, as many as in a chunk. A batch of very many columns still gets
#: enough rows to make Python's cost for each column small.
_BATCH_VALUES, _FEWEST_BATCH_ROWS = 2**20, 2048
#: Rows in a batch of ids or of carried text. They are few, because such cells may be long.
_COLUMN_ROWS = 2**14
#: The most decoded bytes in a batch of a single column, in case its cells are very long text.
_BATCH_BYTES = 2**24
#: Rows on which a condition is evaluated at once. Each query costs about a millisecond more.
_CONDITION_ROWS = 2**18
#: Footers that are fetched in parallel from a remote store, to hide its latency.
_REMOTE_FOOTERS = 16
#: Columns that are sampled in one read, and the rows in which the vectors' length is sought.
_SAMPLED_TOGETHER, _SAMPLED_VECTORS = 32, 2048
#: Spark's INT96 times would be read as nanoseconds, which wrap outside the years 1677 to 2262.
_READ_OPTIONS = {"coerce_int96_timestamp_unit": "us", "pre_buffer": False}
_READ_OPTIONS |= {"page_checksum_verification": True}

#: Consecutive batches of rows, each of which has one Arrow array for each column.
_Batches = Iterator[list[Any]]


class ParquetFile(NamedTuple):
    """One Parquet file of a table, with what its footer says.

    Files with equal schemas share the objects in the last three fields.
    """

    file: StoredFile
    entry: ManifestEntry
    group_rows: list[int]  #: The rows of each row group that are chosen and not deleted.
    stored_starts: list[int]  #: The first stored row of each row group, and then their number.
    condition: Any  #: The manifest's `Condition`, or None.
    schema: Any  #: The Arrow schema, with the table's names and types, and partition columns last.
    stored_names: dict[str, str]  #: The name in the file of each column of the table.
    defaults: dict[str, Any]  #: The value of each column of the table, if the file lacks it.

    @property
    def origin(self) -> tuple[str, int]:
        """The user's file that holds these rows, and the number of the first row in that."""
        return self.entry.origin or (self.file.name, 0)

    @contextlib.contextmanager
    def open(self) -> Iterator[Any]:
        """Yield Arrow's reader of the file. An error in the block becomes one that names it."""
        buffer = _REMOTE_BUFFER if self.file.is_remote else _BUFFER
        with self.file.reading(), _opened(self.file) as source:
            yield pq.ParquetFile(source, buffer_size=buffer, **_READ_OPTIONS)


class ParquetFiles(ColumnLookup):
    """The Parquet files of one table, except those without rows. It can be sent to workers.

    If `trust_marks` is False, reads check only each file's size, and not its ETag or modification
    time. `copy` is the converted table to which the files belong, if any.
    """

    former_type: str | None = None  #: The `Column.former_type` of all the columns.

    def __init__(
        self, manifest: Manifest, trust_marks: bool = True, copy: copies.Copy | None = None
    ) -> None:
        super().__init__(manifest.name)
        self.copy = copy  # This reference keeps a temporary copy from being removed.
        self.dialect: dict[str, Any] = {}  #: For the copy of a text table, its settings.
        self.files: list[ParquetFile] = []
        known: list[tuple[Any, tuple[Any, Any, Any]]] = []
        largest = None
        stored = manifest.stored_files("Parquet", trust_marks)
        footers = tracked(_footers(stored, manifest), "Reading footers", len(stored), "files")
        for entry, file, parquet in zip(manifest.files, stored, footers, strict=True):
            footer = parquet.metadata
            if entry.n_rows not in (None, footer.num_rows):
                raise DataError(
                    f"{file.name} has {footer.num_rows:,} rows, but its table's log says "
                    f"{entry.n_rows:,}. Restore the file."
                )
            entry = entry._replace(n_rows=footer.num_rows)
            groups = list(map(footer.row_group, range(footer.num_row_groups)))
            starts = [0, *itertools.accumulate(group.num_rows for group in groups)]
            if not any(live := _live_rows(entry, starts)):
                continue
            columns = next((ours for theirs, ours in known if theirs.equals(footer.schema)), None)
            if columns is None:
                with file.reading():
                    columns = _columns_of(parquet.schema_arrow, manifest)
                known.append((footer.schema, columns))
            self.files.append(ParquetFile(file, entry, live, starts, manifest.condition, *columns))
            group = max(groups, key=lambda group: group.total_byte_size)
            if largest is None or group.total_byte_size > largest[0].total_byte_size:
                largest = group, footer.created_by, self.files[-1]
        if largest is None:
            raise EmptyInputError(f"{manifest.name} has no rows.")
        self.page_bytes = _page_bytes(*largest)
        self._first_groups = [0, *itertools.accumulate(len(f.group_rows) for f in self.files)]
        #: The first row of each row group, and then the number of rows.
        self.cuts = [0, *itertools.accumulate(n for f in self.files for n in f.group_rows)]
        self.n_rows = self.cuts[-1]

    def samples(self, null_values: tuple[str, ...] = ()) -> list["ParquetSample"]:
        """Return the columns and first cells of the first file, and of each file with a new schema.

        Other partition keys count as a new schema. `null_values` lists further text that means
        missing.
        """
        first: dict[Any, ParquetFile] = {}
        for file in self.files:
            first.setdefault((id(file.schema), *file.entry.partition), file)
        return [ParquetSample(file, null_values) for file in first.values()]

    def column(self, name: str) -> Column:
        return _ParquetColumn(self, name, self.samples())

    def carried(self, name: str) -> Column:
        having = [sample for sample in self.samples() if clean(name) in sample.names]
        return _ParquetColumn(self, name, having or self.samples())

    def group_of(self, row: int) -> tuple[int, int, int]:
        """Return the number of a row's file, of its row group there, and that group's first row."""
        group = bisect.bisect_right(self.cuts, row) - 1
        number = bisect.bisect_right(self._first_groups, group) - 1
        return number, group - self._first_groups[number], self.cuts[group]

    def locate(self, row: int) -> str:
        """Return the file that holds a row of the table and the row's number there, as text."""
        number, group, start = self.group_of(row)
        name, first = (file := self.files[number]).origin
        with file.open() as parquet:
            kept = np.flatnonzero(_kept_rows(file, parquet, group, file.entry.deleted_rows()))
        return f"{name}, row {first + file.stored_starts[group] + kept[row - start]}"

    def batches(self, names: list[str], size: int, number: int, group: int) -> _Batches:
        """Yield the named columns, from a row group of the file `number` to the table's end."""
        for i, file in enumerate(self.files[number:]):
            yield from _batches_of(file, names, size, 0 if i else group)


def _page_bytes(group: Any, writer: str | None, file: ParquetFile) -> Counter[str]:
    """Estimate the bytes that a reader holds for the pages of each column, by its name.

    `group` is the metadata of the table's largest row group, which lies in `file`. `writer` names
    the program that wrote the file, since DuckDB writes much larger pages.
    """
    most, found = _LARGE_PAGES if "DuckDB" in (writer or "") else _USUAL_PAGES, Counter[str]()
    names = {stored: name for name, stored in file.stored_names.items()}
    for chunk in map(group.column, range(group.num_columns)):
        path = chunk.path_in_schema
        size = min(chunk.total_compressed_size + chunk.total_uncompressed_size, most) + _BUFFER
        found[names.get(path) or names.get(path.partition(".")[0], "")] += size
    return found


def _footers(files: list[StoredFile], manifest: Manifest) -> Iterator[Any]:
    """Yield a closed `pq.ParquetFile` for each file, which gives its metadata and schema."""

    def footer_of(file: StoredFile) -> Any:
        try:
            with file.reading(), _opened(file) as source:
                return pq.ParquetFile(source, **_READ_OPTIONS)
        except DataError as error:
            fs, path = filesystems.filesystem(file.name)
            if manifest.snapshot is None or fs.exists(path):
                raise
            raise DataError(
                f"Cannot read version {manifest.snapshot.version} of {manifest}: its data file "
                f"{file.name} does not exist. A vacuum or other clean-up removes the files of old "
                "versions. Set a later `version`, or restore the file."
            ) from error

    with thread_pool(_REMOTE_FOOTERS) as pool:
        yield from (pool.map if files and files[0].is_remote else map)(footer_of, files)


def _opened(file: StoredFile) -> Any:
    return file.open() if file.is_remote else pa.OSFile(file.name)


def _live_rows(entry: ManifestEntry, starts: list[int]) -> list[int]:
    """Return the number of rows in each row group that are chosen, and are not deleted.

    `starts` has the first stored row of each row group, and then the number of rows.
    """
    if entry.chosen:
        return [count for count, _ in entry.chosen]
    deleted = entry.deleted_rows()
    ends = itertools.pairwise(starts)
    return [b - a - (0 if deleted is None else int(deleted[a:b].sum())) for a, b in ends]


def _columns_of(stored: Any, manifest: Manifest) -> tuple[Any, dict[str, str], dict[str, Any]]:
    """Match a file's Arrow schema to its table's columns. Return the last fields of `ParquetFile`.

    Delta and Iceberg columns are matched by field id or by name. Plain Parquet keeps the file's own
    columns, and gains those that the names of its folders give.
    """
    if manifest.snapshot is None:
        names = {clean(name): name for name in stored.names}
        fields = [field.with_name(clean(field.name)) for field in stored]
        keys = manifest.partition_types.items()
        fields += [pa.field(clean(key), kind) for key, kind in keys if clean(key) not in names]
        return pa.schema(fields, stored.metadata), names, {}
    wanted = manifest.snapshot.columns
    ids = {f.name: (f.metadata or {}).get(b"PARQUET:field_id") for f in stored}
    by_id = {int(number): name for name, number in ids.items() if number}
    # Spark ignores case, so a name in another case is taken if none matches exactly.
    by_name = {name.lower(): name for name in stored.names} | {n: n for n in stored.names}
    if not by_id and not any(column.stored_names for column in wanted):
        raise ValueError("it has no field ids, and its table has no name mapping")
    names = {}
    for column in wanted:
        if by_id and column.field_id is not None:
            found = by_id.get(column.field_id)
        else:
            spellings = (*column.stored_names, *map(str.lower, column.stored_names))
            found = next(filter(None, map(by_name.get, spellings)), None)
        names |= {clean(column.name): found} if found else {}
    schema = pa.schema((clean(column.name), column.type) for column in wanted)
    return schema, names, {clean(column.name): column.default for column in wanted}


def _stored_batches(
    file: ParquetFile, parquet: Any, number: int, names: list[str], size: int
) -> _Batches:
    """Yield the named columns of a row group, as lists of Arrow arrays of at most `size` rows."""
    constants = file.defaults | {clean(key): value for key, value in file.entry.partition.items()}
    types = dict(zip(file.schema.names, file.schema.types, strict=True))
    wanted = [file.stored_names[name] for name in names if name in file.stored_names]

    def column(batch: Any, name: str) -> Any:
        if name not in file.stored_names:
            return pa.repeat(pa.scalar(constants.get(name), types.get(name)), len(batch))
        if (stored := batch[file.stored_names[name]]).type == types[name]:
            return stored
        # The table's type may have been widened. A cast would fill unknown fields with nulls.
        if _field_names(stored.type) != _field_names(types[name]):
            raise ValueError(f"the fields inside column {name!r} differ from the table's schema")
        return stored.cast(types[name])

    group, n_rows = parquet.metadata.row_group(number), 0
    if len(names) == 1:
        size = min(size, 1 + _BATCH_BYTES * group.num_rows // (group.total_byte_size + 1))
    for batch in parquet.iter_batches(size, [number], wanted, use_threads=False):
        file.file.confirm()
        n_rows += len(batch)
        yield [column(batch, name) for name in names]
    if n_rows != group.num_rows:
        raise ValueError(f"row group {number} has more or fewer rows than it declares")


def _kept_rows(file: ParquetFile, parquet: Any, number: int, deleted: Array | None) -> Array:
    """Return a mask of the rows of a row group that are not `deleted`, and meet the condition."""
    start, stop = file.stored_starts[number : number + 2]
    kept = np.ones(stop - start, bool) if deleted is None else ~deleted[start:stop]
    if file.condition and stop > start:
        names = [cells.spelling_in(file.schema.names, name) for name in file.condition.columns]
        batches = _stored_batches(file, parquet, number, names, _CONDITION_ROWS)
        kept &= np.concatenate([file.condition.holds(b, file.entry.partition) for b in batches])
    return kept


def _batches_of(file: ParquetFile, names: list[str], size: int, first_group: int) -> _Batches:
    """Yield the named columns of a Parquet file, as lists of Arrow arrays of at most `size` rows.

    Reading starts at the row group with the index `first_group`. Only the kept rows are yielded.
    """
    deleted = file.entry.deleted_rows()
    with file.open() as parquet:
        for number, count in enumerate(file.group_rows[first_group:], first_group):
            if not count:
                continue
            batches = _stored_batches(file, parquet, number, names, size)
            if count == file.stored_starts[number + 1] - file.stored_starts[number]:
                yield from batches
                continue
            if np.count_nonzero(kept := _kept_rows(file, parquet, number, deleted)) != count:
                raise ValueError("`where` now chooses other rows than when it was opened")
            for columns in batches:
                own, kept = np.split(kept, [len(columns[0])])
                if len(places := pa.array(np.flatnonzero(own))):
                    yield [column.take(places) for column in columns]


def _field_names(kind: Any) -> list[str]:
    """Return the names of the fields of all structs within an Arrow type."""
    fields = [kind.field(i) for i in range(kind.num_fields)]
    own = [field.name for field in fields] if pa.types.is_struct(kind) else []
    return own + [name for field in fields for name in _field_names(field.type)]


class _Cursor:
    """A reader of some columns that continues from its last read, if that is quicker than seeking.

    Parquet can be entered only at the start of a row group. Without a cursor, reading a long row
    group in blocks would decode its first rows again for every block.
    """

    def __init__(self, table: ParquetFiles, names: list[str], batch_rows: int) -> None:
        self._pool = pa.default_memory_pool()
        self._table, self._names, self._batch_rows = table, names, batch_rows
        self._batches: _Batches = iter(())
        self._batch: list[Any] = []
        self._start = self._stop = -1  #: The rows of `_batch`, counted over the whole table.

    def __del__(self) -> None:
        """Return the pages' memory to the system. Arrow would keep it, unknown to the caches."""
        self._batches, self._batch = iter(()), []
        self._pool.release_unused()

    def read(self, rows: slice) -> Iterator[tuple[int, list[Any]]]:
        """Yield batches that cover exactly a row range, each as its first row and its columns."""
        at = rows.start
        while at < rows.stop:
            number, group, group_start = self._table.group_of(at)
            if at < self._start or group_start > self._stop:
                self._batches = self._table.batches(self._names, self._batch_rows, number, group)
                self._start = self._stop = group_start
            while self._stop <= at:
                self._batch = next(self._batches)
                self._start, self._stop = self._stop, self._stop + len(self._batch[0])
            count = min(rows.stop, self._stop) - at
            yield at, [column.slice(at - self._start, count) for column in self._batch]
            at += count


class ParquetSample(TableSample):
    """The columns and first cells of one Parquet file, from which features are chosen."""

    def __init__(self, file: ParquetFile, null_values: tuple[str, ...] = ()) -> None:
        keys = set(map(clean, file.entry.partition))
        # The schema has the partition keys of all files, and this file's folders may lack some.
        given = file.stored_names.keys() | file.defaults.keys() | keys
        self.fields = [field for field in file.schema if field.name in given]
        types = [plain_type(field.type) for field in self.fields]
        super().__init__(file.origin[0], [field.name for field in self.fields], types, null_values)
        self._file = file
        # pandas describes a RangeIndex by a dict instead of a name, and stores no column for it.
        levels = (file.schema.pandas_metadata or {}).get("index_columns", [])
        self.excluded = {clean(n): "a data frame's index" for n in levels if isinstance(n, str)}
        if not file.defaults:  # In plain Parquet, a file's own column wins over its folder's name.
            keys -= file.stored_names.keys()
        self.excluded |= dict.fromkeys(keys, "a partition key")

    def sample(self, i: int) -> Any:
        """Return the first cells of column `i`.

        Each read parses the footer, so the next columns of the same type are read along with it.
        """
        if i not in self._samples:
            self.position_of(self.names[i])  # This refuses a name that occurs twice.
            is_flat = not pa.types.is_nested(self.types[i])
            near = range(i, len(self.names))[: _SAMPLED_TOGETHER if is_flat else 1]
            alike = (j for j in near if self.types[j] == self.types[i])
            positions = [j for j in alike if len(self.positions[self.names[j]]) == 1]
            size = self.sample_rows if is_flat else _SAMPLED_VECTORS
            held = []
            for batch in _batches_of(self._file, [self.names[j] for j in positions], size, 0):
                held.append(batch)  # With `where`, one batch may have few rows.
                if not self._file.condition or sum(len(own[0]) for own in held) >= size:
                    break
            columns = (pa.concat_arrays(own)[:size] for own in zip(*held, strict=True))
            self._samples |= zip(positions, columns, strict=True)
        return self._samples[i]


class _ParquetColumn(Column):
    """One column of Parquet files, such as the ids, in a type that fits the values of all files."""

    def __init__(self, table: ParquetFiles, name: str, samples: list[ParquetSample]) -> None:
        """Open the column. The files of `samples` must have it, and others may lack it."""
        self.name, self.origin, self.shape = clean(name), table.origin, (table.n_rows,)
        self.dialect = table.dialect | {"null_values": table.null_values}
        self.former_type, self._table, self._type = table.former_type, table, pa.null()
        for sample in samples:
            kind = sample.fields[sample.position_of(name)].type
            kind = plain_type(kind) if pa.types.is_dictionary(kind) else kind
            try:
                both = [pa.schema([(name, own)]) for own in (self._type, kind)]
                self._type = pa.unify_schemas(both, promote_options="permissive").types[0]
            except pa.ArrowException as error:
                raise DataError(
                    f"{sample.path}: column {name!r} has the type {kind}, but earlier files have "
                    f"{self._type} there. Correct the file."
                ) from error

    def reader(self) -> Callable[[slice], Any]:
        read = _Cursor(self._table, [self.name], _COLUMN_ROWS).read
        return lambda rows: pa.concat_arrays([self._cast(own, at) for at, [own] in read(rows)])

    def _cast(self, batch: Any, first_row: int) -> Any:
        try:
            return batch.cast(self._type)
        except pa.ArrowInvalid as error:
            raise DataError(
                f"{self._table.locate(first_row)}: column {self.name!r} has the type "
                f"{batch.type}, but another file of {self.origin} has {self._type}, which cannot "
                f"hold its values ({error}). Write the column with one type in every file."
            ) from error

    def task_cuts(self) -> list[int]:
        return self._table.cuts


class ParquetRows(StoredSource):
    """The features of Parquet files, as a source of rows that each worker decodes for itself.

    If the pages of all the columns do not fit in memory together, each block is read in bands: some
    columns at a time.
    """

    reads_in_order = True

    def __init__(self, table: ParquetFiles, features: FeatureColumns, options: ReadOptions) -> None:
        self.name = f"{table.origin} (counting its rows from 0)"
        self.shape, self.n_features = (table.n_rows,), features.vector_length or len(features.names)
        self.feature_names, self.masked = features.feature_names, options.nodata is not None
        self.is_remote, self.copy = table.files[0].file.is_remote, table.copy
        self._table, self._features, self._nodata = table, features, options.nodata
        self._categories = set(map(clean, options.categories))
        self._dialect = cells.Dialect(null_values=options.null_values)
        kinds = {self._type_in(own, name) for own in table.samples() for name in features.names}
        self.dtype = np.result_type(*map(cells.float_type, kinds), *[np.float32] * self.masked)
        pages = sum(table.page_bytes.get(name, _USUAL_PAGES) for name in features.names)
        n_bands = ceil_div(pages, int(_FOR_PAGES * resources.process_limit() / CPU_COUNT))
        self._band = ceil_div(len(features.names), n_bands)
        self._is_banded = self._band < len(features.names)
        self.reader_bytes = pages * self._band // len(features.names)

    def _type_in(self, sample: ParquetSample, name: str) -> Any:
        """Return the Arrow type of a feature column in one file. Raise if it cannot be one."""
        kind, length = sample.types[sample.position_of(name)], self._features.vector_length
        kind = pa.float64() if name in self._categories else kind  # It is read as numeric codes.
        is_scalar = cells.is_number(kind) or pa.types.is_boolean(kind)
        fits = cells.is_vector_type(kind) if length else is_scalar
        if not (fits or cells.is_text(kind) or pa.types.is_null(kind)):
            needed = "vectors" if length else "numbers"
            raise DataError(
                f"{sample.path}: column {name!r} has the type {kind}, where {needed} are needed. "
                "Correct the file, or choose other `columns`."
            )
        return kind

    def block_sizes(self, rows: int) -> BlockSizes:
        if self._is_banded:  # Each block decodes its row group from the start, so make it long.
            rows = max(rows, self.reader_bytes // (3 * self.bytes_read_per_row))
        return super().block_sizes(rows)

    def task_cuts(self) -> list[int]:
        return self._table.cuts

    def reader(self) -> Callable[[Region], Array]:
        names, size = self._features.names, ceil_div(_BATCH_VALUES, self.n_features)
        size = size if self._features.vector_length else max(size, _FEWEST_BATCH_ROWS)
        lasting = _Cursor(self._table, names, size)

        def read(region: Region) -> Array:
            [rows] = region
            found = np.empty((rows.stop - rows.start, self.n_features), self.dtype)
            for first in range(0, len(names), self._band):
                band = names[first : first + self._band]
                cursor = _Cursor(self._table, band, size) if self._is_banded else lasting
                for at, columns in cursor.read(rows):
                    values, start = self._decoded(columns, band, at), at - rows.start
                    found[start : start + len(values), first : first + values.shape[1]] = values
            return found

        return read

    def _decoded(self, columns: list[Any], names: list[str], first_row: int) -> Array:
        """Return a batch of the named columns as a matrix, with NaN for each missing value."""
        found, length, nulls = [], self._features.vector_length, self._dialect.null_values
        try:
            for column, name in zip(columns, names, strict=True):
                if length:
                    values = cells.as_matrix(column, length, self.dtype, nulls)
                elif name in self._categories:
                    values = as_codes(column, nulls)
                else:
                    values = cells.as_numbers(column, self._dialect)
                found.append(cf.without_nodata(values, self._nodata))
        except cells.BadCellError as error:
            remedy, settings = error.remedy(nulls)
            raise AmbiguousInputError(
                f"{self._table.locate(first_row + error.row)} (counting from 0), column "
                f"{name!r}: {error}. Correct it, or choose other `columns`.{remedy}",
                settings,
            ) from error
        return found[0] if length else np.array(found, self.dtype).T

    def locate(self, row: int, column: int | None = None) -> str:
        place = super().locate(row, column)
        first, *others = self._table.files
        is_plain = not others and self.n_rows == first.stored_starts[-1]
        return place if is_plain else f"{place} ({self._table.locate(row)})"

    def probe(self) -> None:
        for file in (self._table.files[0], self._table.files[-1]):
            file.file.confirm()


#: The most threads that count chosen rows. Each holds a page of every column in the condition.
_MOST_THREADS = 8


def count_chosen(manifest: Manifest, trust_marks: bool, known: dict[Any, Any]) -> Manifest:
    """Return the manifest with each file's `chosen` rows, and without the files that have none.

    `known` has the `chosen` of files that were counted, and gains more. So listing the result again
    reads only the files that are new or have changed.
    """
    if manifest.condition is None or manifest.is_counted:
        return manifest

    def key_of(entry: ManifestEntry) -> Any:
        return entry.path, entry.version.size, entry.version.mark, entry.deletions

    new = replace(manifest, files=tuple(e for e in manifest.files if key_of(e) not in known))
    # The new files may have no rows.
    with contextlib.suppress(EmptyInputError), thread_pool(min(CPU_COUNT, _MOST_THREADS)) as pool:
        files = ParquetFiles(new, trust_marks).files
        counts = tracked(pool.map(_chosen_in, files), "Choosing rows", len(files), "files")
        known |= zip((key_of(file.entry) for file in files), counts, strict=True)
    entries = (entry._replace(chosen=known.get(key_of(entry), ())) for entry in manifest.files)
    if not (kept := tuple(entry for entry in entries if any(n for n, _ in entry.chosen or ()))):
        raise manifest.condition.no_match(manifest.name)
    relist = manifest.relist and functools.partial(_relist, manifest.relist, trust_marks, known)
    return replace(manifest, files=kept, relist=relist)


def _relist(relist: Callable[[], Manifest], trust_marks: bool, known: dict[Any, Any]) -> Manifest:
    return count_chosen(relist(), trust_marks, known)


def _chosen_in(file: ParquetFile) -> tuple[tuple[int, int], ...]:
    """Return the number of chosen rows in each row group of a file, and a checksum of which."""
    condition, sample, deleted = file.condition, ParquetSample(file), file.entry.deleted_rows()
    names = [cells.spelling_in(sample.names, name) for name in condition.columns]
    types = {name: sample.types[sample.position_of(name)] for name in names}
    with file.open() as parquet:
        bounds = [_bounds(parquet.metadata, file.stored_names.get(n), types[n]) for n in names]
        found = []
        for number, may_match in enumerate(condition.may_hold(bounds, file.entry.partition)):
            mask = _kept_rows(file, parquet, number, deleted) if may_match else np.zeros(0, bool)
            count = int(np.count_nonzero(mask))
            found.append((count, count and zlib.crc32(np.packbits(mask).data)))
    return tuple(found)


def _bounds(footer: Any, name: str | None, kind: Any) -> tuple[Any, Any]:
    """Return a column's lowest and highest value in each row group, with null where unknown."""
    unknown = (pa.nulls(footer.num_row_groups, kind),) * 2
    paths = [footer.schema.column(i).path for i in range(footer.num_columns)]
    is_float = kind in (pa.float32(), pa.float64())
    is_ordered = pa.types.is_integer(kind) or cells.is_text(kind) or pa.types.is_temporal(kind)
    if name not in paths or not (is_float or is_ordered):
        return unknown
    groups = map(footer.row_group, range(footer.num_row_groups))
    statistics = [group.column(paths.index(name)).statistics for group in groups]
    try:
        ends = [(s.min, s.max) if s and s.has_min_max else (None, None) for s in statistics]
        low, high = (pa.array(values, kind, from_pandas=True) for values in zip(*ends, strict=True))
    except (pa.ArrowException, ValueError, OverflowError):  # Python cannot hold every time.
        return unknown
    # Parquet's statistics leave NaN out, and in DuckDB that is the highest number.
    return low, pa.array([math.nan] * len(low), kind) if is_float else high
