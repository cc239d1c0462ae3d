"""Parquet files as one table. Opening reads their footers, and a cursor streams their pages."""

import bisect
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq

from kmeans_dask.data.members import Column, Members
from kmeans_dask.data.stored_files import StoredFile
from kmeans_dask.data.tables.cells import plain_type
from kmeans_dask.data.tables.dialects import clean
from kmeans_dask.data.tables.heads import Head
from kmeans_dask.errors import DataError, EmptyInputError
from kmeans_dask.locations import is_url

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
_NULL_KEY = "__HIVE_DEFAULT_PARTITION__"


class _File(NamedTuple):
    file: StoredFile
    schema: Any  #: One object for all the files that agree.
    group_rows: list[int]
    keys: dict[str, Any]  #: From its folders' names.


class Batch(NamedTuple):
    start: int  #: In the whole table.
    columns: list[Any]

    @property
    def stop(self) -> int:
        return self.start + len(self.columns[0])


class ParquetFiles(Members):
    def __init__(self, name: str, paths: Sequence[str], trust_marks: bool = True) -> None:
        super().__init__(name)
        self.files: list[_File] = []
        self._column_bytes: dict[str, int] = {}
        schemas: list[tuple[Any, Any]] = []
        largest = None
        for file, footer in _footers(paths, trust_marks):
            if footer.num_rows == 0:
                continue
            schema = next((ours for kept, ours in schemas if kept.equals(footer.schema)), None)
            if schema is None:
                with file.reading():
                    schemas.append((footer.schema, schema := footer.schema.to_arrow_schema()))
            groups = list(map(footer.row_group, range(footer.num_row_groups)))
            self.files.append(
                _File(file, schema, [g.num_rows for g in groups], _keys_in(file.name))
            )
            for group in groups:
                if largest is None or group.total_byte_size > largest[0].total_byte_size:
                    largest = group, footer.created_by
        if largest is None:
            raise EmptyInputError(f"{name} has no rows.")
        self._size_up(*largest)
        _type_keys(self.files)
        self._starts = [0, *itertools.accumulate(sum(f.group_rows) for f in self.files)]
        #: Where each row group begins.
        self.cuts = [0, *itertools.accumulate(n for f in self.files for n in f.group_rows)]
        self.n_rows = self.cuts[-1]
        self.is_remote = self.files[0].file.is_remote

    def _size_up(self, group: Any, writer: str | None) -> None:
        most = _LARGE_PAGES if "DuckDB" in (writer or "") else _USUAL_PAGES
        for chunk in map(group.column, range(group.num_columns)):
            name = clean(chunk.path_in_schema.partition(".")[0])
            size = min(chunk.total_compressed_size + chunk.total_uncompressed_size, most) + _BUFFER
            self._column_bytes[name] = self._column_bytes.get(name, 0) + size

    def reader_bytes(self, name: str) -> int:
        """What a cursor holds for one column."""
        return self._column_bytes.get(name, _USUAL_PAGES)

    def heads(self) -> list["ParquetHead"]:
        """Of the first file, and of each other that is the first with its columns."""
        first: dict[Any, _File] = {}
        for file in self.files:
            first.setdefault((id(file.schema), *file.keys), file)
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


def _footers(paths: Sequence[str], trust_marks: bool) -> Iterator[tuple[StoredFile, Any]]:
    def footer_of(path: str) -> tuple[StoredFile, Any]:
        file = StoredFile(path, "Parquet", trust_marks)
        with file.reading(), _opened(file) as source:
            return file, pq.read_metadata(source)

    with ThreadPoolExecutor(_REMOTE_FOOTERS) as pool:
        yield from (pool.map if is_url(paths[0]) else map)(footer_of, paths)


def _opened(file: StoredFile) -> Any:
    return file.open() if file.is_remote else pa.OSFile(file.name)


def _keys_in(path: str) -> dict[str, Any]:
    pairs = (folder.partition("=") for folder in path.split("/")[:-1] if "=" in folder)
    return {clean(unquote(k)): None if v == _NULL_KEY else unquote(v) for k, _, v in pairs}


def _type_keys(files: list[_File]) -> None:
    """A key is text, unless it is a whole number in every folder."""
    for key in {key for file in files for key in file.keys}:
        owners = [file.keys for file in files if key in file.keys]
        is_whole = all(re.fullmatch(r"0|-?[1-9]\d{0,17}", keys[key] or "0") for keys in owners)
        for keys in owners:
            keys[key] = pa.scalar(keys[key], pa.string()).cast("int64" if is_whole else "string")


def _batches_of(file: _File, names: list[str], size: int, first_group: int) -> Iterator[list[Any]]:
    stored = {clean(name): name for name in file.schema.names}
    buffer = _REMOTE_BUFFER if file.file.is_remote else _BUFFER
    with file.file.reading(), _opened(file.file) as source:
        options = {"buffer_size": buffer, "pre_buffer": False, "page_checksum_verification": True}
        parquet = pq.ParquetFile(source, **options)
        wanted = [stored[n] for n in names if n in stored]
        for group in range(first_group, len(file.group_rows)):
            n_rows = 0
            for batch in parquet.iter_batches(size, [group], wanted, use_threads=False):
                file.file.confirm()
                found = dict(zip(map(clean, batch.schema.names), batch.columns, strict=True))
                n_rows += len(batch)
                yield [
                    found[n] if n in found else pa.repeat(file.keys[n], len(batch)) for n in names
                ]
            if n_rows != file.group_rows[group]:
                raise ValueError(f"row group {group} has {n_rows} rows, and declares more or fewer")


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
        names, schema = list(map(clean, file.schema.names)), file.schema
        keys = {key: value.type for key, value in file.keys.items() if key not in names}
        self.stored_types = [*schema.types, *keys.values()]
        super().__init__(file.file.name, [*names, *keys], list(map(plain_type, self.stored_types)))
        self._file = file
        self._samples: dict[int, Any] = {}
        # An index that only counts is described there, and has no column.
        levels = (schema.pandas_metadata or {}).get("index_columns", [])
        self.asides = {clean(n): "a data frame's index" for n in levels if isinstance(n, str)}
        self.asides |= dict.fromkeys(keys, "a key in the folders' names")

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
        return lambda rows: pa.concat_arrays(
            [batch.columns[0].cast(self._type) for batch in cursor.read(rows)]
        )

    def task_cuts(self) -> list[int]:
        return self._table.cuts
