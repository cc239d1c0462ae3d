"""Converting a text table once, into a copy that workers can read quickly and in any order.

Each piece of text becomes a .npy file with its features, and a Parquet file with the other columns
that the job needs. Workers convert the pieces in parallel. The copy is used again for as long as it
is whole and the table and the settings are unchanged.

The conversion also looks for lines that parse as rows but are not data: units and totals.
"""

import contextlib
import functools
import hashlib
import itertools
import json
import math
import re
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.lib.format import header_data_from_array_1_0, write_array_header_1_0

from kmeans_dask import __version__
from kmeans_dask.backends.reference.arrays import Array
from kmeans_dask.errors import AmbiguousInputError, DataError, EmptyInputError
from kmeans_dask.events import Listener
from kmeans_dask.io.atomic import make_folder, remove_folder
from kmeans_dask.io.columns import ColumnLookup, as_codes
from kmeans_dask.io.copies import Copy, copies_in
from kmeans_dask.io.filesystems import absolute, filesystem
from kmeans_dask.io.formats.numpy_files import npy_reader
from kmeans_dask.io.grids import GridSource
from kmeans_dask.io.listing import list_all
from kmeans_dask.io.manifest import Manifest
from kmeans_dask.io.migrations import FORMAT_VERSION
from kmeans_dask.io.options import ReadOptions
from kmeans_dask.io.resources import attempts
from kmeans_dask.io.source import Source
from kmeans_dask.io.tables import new_table_file
from kmeans_dask.io.tables.cells import (
    TIME_TYPES,
    BadCellError,
    Dialect,
    as_matrix,
    as_numbers,
    as_text,
    clean,
    likely_values,
    plain,
    spelling_in,
    type_of_text,
)
from kmeans_dask.io.tables.features import (
    ENOUGH_VALUES,
    FeatureColumns,
    check_later_columns,
    choose_features,
    likely_id,
    undersampled_columns,
)
from kmeans_dask.io.tables.parquet import ParquetFiles
from kmeans_dask.io.tables.text import Piece, RowParser, TextFile, split_lines
from kmeans_dask.progress import track

#: The file that says what a copy was made from, and what it holds. It is written last.
_RECORD = "copy.json"
#: The most values that one piece adds to a column's sample. Very wide tables have samples this big.
_SAMPLED_VALUES = 256

#: Labels of totals that may also be ordinary names, so the row's values must confirm them.
_TOTAL = r"(?i)\b(sub)?totals?\b|^\s*(all|overall|sum|summe|gesamt):?\s*$"
_SURELY_TOTAL = r"(?i)^\s*(grand |sub[- ]?)totals?:?\s*$"
#: The relative tolerance for a total, since it and its terms are rounded when they are printed.
_ROUNDING = 1e-3
#: The fewest terms of a sum without a label. Sums of two occur by chance, as in 0, 1, 10 and 11.
_FEWEST_TERMS = 3
#: The terms, over all columns, that prove a total without a label. The rows 1, 2, 3 and 6 do not.
_CONVINCING_TERMS = 5
#: The most rows of totals for each other row: two groups of two rows have three totals. In a
#: balanced table, the rows of a brand called "Total" are as many as the others, with equal sums.
_TOTALS_PER_ROW = 3 / 4


class Conversion(NamedTuple):
    """What the binary copy of a text table holds. It is stored in the copy's copy.json."""

    features: FeatureColumns
    likely_id: str | None  #: A column that could serve as `id_column`.
    pieces: list[str]  #: The names of the pieces' files, in row order and without endings.


def find_or_convert(
    manifest: Manifest, options: ReadOptions, convert: Callable[[str], Any]
) -> tuple[Copy, Any]:
    """Return an up-to-date binary copy of a table, and the description of what it holds.

    If there is no such copy, `convert` writes one into the folder that it is given, and returns a
    description that JSON can store. A new copy that is kept replaces outdated copies of the same
    table that have the same settings.
    """
    prefix = f"input-{_settings_digest(manifest, options)}-"
    folder = None if options.convert_in is None else absolute(options.convert_in)
    earlier = [f"{folder}/{name}" for name in copies_in(folder) if name.startswith(prefix)]
    copy = None
    try:
        with manifest.unchanged(content=not options.trusts_marks) as digest:
            origin = f"{digest} {__version__}"
            records = {location: _read_record(location) for location in earlier}
            for location, record in records.items():
                if record and [record["origin"], record["files"]] == [origin, _digest(location)]:
                    options.listener.notice("The table has not changed since it was converted.")
                    return Copy(location), record["conversion"]
            if folder is not None and options.keep_copy:
                # A copy without a record may be one that another process is still writing.
                for location in filter(records.get, earlier):
                    remove_folder(location)
                copy = Copy(f"{folder}/{prefix}{uuid.uuid4().hex[:8]}")
            else:
                copy = Copy.temporary()
            conversion = convert(copy.location)
        record = {"format": FORMAT_VERSION, "origin": origin, "conversion": conversion}
        record["files"] = _digest(copy.location)
        with new_table_file(f"{copy.location}/{_RECORD}", sync=False) as path:
            Path(path).write_bytes(json.dumps(record).encode())
    except BaseException:
        if copy is not None:
            remove_folder(copy.location)
        raise
    return copy, conversion


def _settings_digest(manifest: Manifest, options: ReadOptions) -> str:
    """Return a digest of the table's path and of every setting that affects its copy."""
    settings = [manifest.name, options.columns, options.id_column, options.named, options.carry]
    settings += [options.dialect, options.categories, options.null_values]
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:12]


def _digest(location: str) -> str:
    """Return a digest of the names and versions of a copy's data files, to detect damage."""
    root, versions = list_all(location)
    versions.pop(_RECORD, None)
    return Manifest(location, "", root, side_files=versions).digest()


def _read_record(location: str) -> dict[str, Any] | None:
    """Return the content of a copy's copy.json, or None if the copy is unfinished or damaged."""
    fs, path = filesystem(f"{location}/{_RECORD}")
    try:
        return json.loads(fs.cat_file(path))
    except (FileNotFoundError, ValueError):
        return None


def open_copy(
    name: str, copy: Copy, conversion: Sequence[Any], options: ReadOptions
) -> tuple[Source, ColumnLookup | None]:
    """Open the binary copy of a text table. Return its features, and its other columns or None.

    `name` names the original table in messages. `conversion` has the fields of a `Conversion`.
    """
    features, _, pieces = conversion
    stems = [f"{copy.location}/{piece}" for piece in pieces]
    layer = npy_reader(Manifest.of_paths(name, "npy", [f"{stem}.npy" for stem in stems]), options)
    title = f"{name} (counting its rows from 0)"
    rows = GridSource(title, [layer], 1, FeatureColumns(*features).feature_names)
    rows.copy = copy
    if not kept_columns(options):
        return rows, None
    kept = Manifest.of_paths(name, "parquet", [f"{stem}.parquet" for stem in stems])
    columns = ParquetFiles(kept, options.trusts_marks, copy=copy)
    columns.former_type, columns.dialect = "", options.dialect
    return rows, columns


def kept_columns(options: ReadOptions) -> list[str]:
    """Return the columns that a copy keeps beside the features, such as ids and weights."""
    names = (options.id_column, *options.named.values(), *options.carry, *options.categories)
    return list(dict.fromkeys(clean(name) for name in names if name is not None))


def text_files(manifest: Manifest, options: ReadOptions) -> Iterator[TextFile]:
    """Yield the files of a text table that are not blank. Some may hold only a header."""
    dialect = Dialect(**options.dialect, null_values=options.null_values)
    for stored in manifest.stored_files("a text table", options.trusts_marks):
        with contextlib.suppress(EmptyInputError):
            yield TextFile(stored, dialect, options.listener)


def convert(
    manifest: Manifest, folder: str, options: ReadOptions, limit: float = math.inf
) -> Conversion:
    """Convert a text table to .npy and Parquet files in `folder`, and return their description.

    It stops after the piece with which the number of rows reaches `limit`.
    """
    files, without_rows = text_files(manifest, options), []
    for first in files:
        if first.first_rows:
            break
        without_rows.append(first)
    else:
        for file in without_rows:
            file.check_lone_header(options.columns or ())
        raise EmptyInputError(f"{manifest} has no rows.{Dialect(**options.dialect).encoding_hint}")
    if names := undersampled_columns(first, options):
        _extend_samples(first, names, manifest, options, limit)
    features, kept = choose_features([first], options), kept_columns(options)
    partitions = {manifest.location_of(entry.path): entry.partition for entry in manifest.files}
    names = manifest.condition.columns if manifest.condition else []
    tested = [_tested_column(first, spelling_in(first.names, name)) for name in names]

    def tasks() -> Iterator[_PieceTask]:
        for number, file in enumerate(itertools.chain(without_rows, [first], files)):
            if file.first_rows:
                check_later_columns(first, file, features, options)
                own = [(name, file.position_of(name), kind) for name, kind in tested]
                chosen = {"condition": manifest.condition, "partition": partitions[file.path]}
                for task in _tasks_of(file, features, kept, f"{folder}/{number}", options):
                    yield replace(task, tested=own, **chosen)
            else:
                file.check_lone_header(features.names)

    make_folder(folder, parents=True)
    n_rows, pieces = 0, []
    # The total is not known: the files may be compressed, and their rows are not counted yet.
    with track("Converting text") as converting:
        for task, result in _run_in_order(tasks(), options):
            converting.advance(result.n_rows)
            if result.n_rows:
                pieces.append(task.target.rpartition("/")[2])
            if (n_rows := n_rows + result.n_rows) >= limit:
                break
    if not pieces and manifest.condition:
        raise manifest.condition.no_match(manifest.name)
    return Conversion(features, likely_id(first, features), pieces)


def _tested_column(file: TextFile, name: str) -> tuple[str, Any]:
    """Return a column's name, and the Arrow type in which `where` sees it, from its first cells."""
    dialect = file.parser.dialect
    text = likely_values(file.sample(file.position_of(name)), dialect.null_values)
    if not len(text) or pc.match_substring_regex(text, r"^0\d+$").true_count:
        return name, pa.string()  # Codes with leading zeros stay text.
    with contextlib.suppress(BadCellError):
        is_exact = np.abs(as_numbers(text, dialect)).max() < 2**53
        return name, pa.float64() if is_exact else type_of_text(text, [pa.int64(), pa.float64()])
    return name, type_of_text(text, [pa.bool_(), *TIME_TYPES])


def _extend_samples(
    first: TextFile, names: list[str], manifest: Manifest, options: ReadOptions, limit: float
) -> None:
    """Read on through a text table until the columns `names` have enough values to be judged.

    The values replace those columns' samples in `first`, the table's first file with rows. Reading
    also stops at the table's end, or after about `limit` rows.
    """

    def tasks() -> Iterator[_PieceTask]:
        # The conversion opens the files again, and gives the notices about them then.
        for file in text_files(manifest, replace(options, listener=Listener())):
            if file.first_rows:
                present = [name for name in names if name in file.positions]
                yield from _tasks_of(file, FeatureColumns([], None), present, "", options)

    samples: dict[str, list[str | None]] = {name: [] for name in names}
    n_rows = 0
    for _, result in _run_in_order(tasks(), options):
        for name, cells in result.samples.items():
            if name in samples:
                samples[name] += cells
                if any(cells) and len(first.replace_sample(name, samples[name])) >= ENOUGH_VALUES:
                    del samples[name]
        if not samples or (n_rows := n_rows + result.n_rows) >= limit:
            break


@dataclass
class _PieceResult:
    """What the task for one piece of text reports to the client."""

    n_rows: int
    n_lines: int  #: The lines that were parsed. This leaves out `leftover`.
    leftover: bytes  #: The last lines, which can be parsed only together with the next piece.
    sums: "_PieceSums | None" = None  #: None if no features were converted.
    samples: dict[str, list[str | None]] = field(default_factory=dict)  #: By column name.


@dataclass(frozen=True)
class _PieceTask:
    """The task that converts one piece of a text table to a .npy file and a Parquet file.

    If it is given no feature columns, it writes nothing, and only returns the first values of the
    columns in `kept`.
    """

    parser: RowParser
    features: FeatureColumns
    feature_positions: list[int]
    kept: dict[str, int]  #: The positions of the other columns that the copy keeps, by name.
    weights: str | None  #: The kept column that holds the weights, which must be numbers.
    categories: set[str]  #: The features that are converted to category codes.
    first_line: int  #: The number in its file of the first line, which error messages need.
    piece: Piece = bytes
    target: str = ""  #: The path of the two files to write, without their endings.
    prefix: bytes = b""  #: The leftover lines of the previous piece.
    is_last: bool = False
    condition: Any = None  #: The manifest's `Condition`, if only the rows that meet it are kept.
    tested: Sequence[tuple[str, int, Any]] = ()  #: The name, position and type of its columns.
    partition: Mapping[str, Any] = field(default_factory=dict)

    def run(self) -> _PieceResult:
        """Parse the piece, and write its .npy and Parquet files."""
        data, positions = self._read(), self.feature_positions
        feature_type = pa.string() if self.features.vector_length else pa.float64()
        types = {0: pa.string()}  # The first column may label a row as a total.
        types |= dict.fromkeys(positions, feature_type)
        types |= dict.fromkeys(self.kept.values(), pa.string())
        columns, leftover, _ = self._parse(data, types)
        kept = {name: columns[position] for name, position in self.kept.items()}
        n_lines = _count_lines(data) - _count_lines(leftover)
        result = _PieceResult(len(columns[0]), n_lines, leftover)
        if not positions:
            result.samples = {name: self._sample(cells) for name, cells in kept.items()}
        elif result.n_rows:
            rows = self._feature_rows([columns[position] for position in positions])
            self._write(rows, kept)
            # The sum of a category's codes means nothing.
            is_code = np.isin(self.features.names, list(self.categories))
            if is_code.any() and not is_code.all():
                rows = np.where(is_code, np.nan, rows)
            result.sums = _PieceSums.of(rows, plain(columns[0]))
        return result

    def _parse(self, data: bytes, types: dict[int, Any]) -> tuple[dict[int, Any], bytes, Any]:
        """Do as `RowParser.parse` for the rows that meet the condition. Add their numbers."""
        types = types | {position: pa.string() for _, position, _ in self.tested}
        columns, leftover = self.parser.parse(data, types, self.first_line, self.is_last)
        if not self.condition or not len(columns[0]):
            return columns, leftover, range(len(columns[0]))
        cells = [self._typed(columns[position], name, kind) for name, position, kind in self.tested]
        chosen = np.flatnonzero(self.condition.holds(cells, self.partition))
        return {position: own.take(chosen) for position, own in columns.items()}, leftover, chosen

    def _typed(self, cells: Any, name: str, kind: Any) -> Any:
        """Return a column of text in the Arrow type `kind`, with null for a missing value."""
        dialect, every_row = self.parser.dialect, replace(self, condition=None)
        if kind == pa.float64():
            return pa.array(
                replace(every_row, categories=set())._numbers(cells, name), from_pandas=True
            )
        if kind == pa.string():  # "NA" may be a real category.
            text = pc.utf8_trim_whitespace(cells)
            return pc.if_else(pc.is_in(text, pa.array(["", *dialect.null_values])), None, text)
        try:
            return as_text(cells, dialect.null_values).cast(kind)
        except pa.ArrowInvalid as error:
            raise DataError(
                f"{every_row.locate(0)} or below, column {name!r}: {error}. Its first cells are "
                f"of the type {kind}, which `where` needs in all. Correct it, or set `null_values`."
            ) from error

    def _read(self) -> bytes:
        data = self.prefix + self.piece()
        return data.replace(b"\r\r\n", b"\r\n") if self.parser.doubles_returns else data

    def _write(self, rows: Array, kept: dict[str, Any]) -> None:
        with new_table_file(f"{self.target}.npy", sync=False) as path, Path(path).open("wb") as npy:
            # If the disk is full, `np.save` raises an error that does not say so.
            write_array_header_1_0(npy, header_data_from_array_1_0(rows))
            npy.write(rows.data)
        if self.weights:
            kept[self.weights] = self._numbers(kept[self.weights], self.weights)
        if kept:
            with new_table_file(f"{self.target}.parquet", sync=False) as path:
                options = {"use_dictionary": False, "write_statistics": False}
                pq.write_table(pa.table(kept), path, compression="none", **options)

    def _sample(self, cells: Any) -> list[str | None]:
        """Return a column's first values that are not missing, then one None if any cell is."""
        values = likely_values(cells, self.parser.dialect.null_values)
        return values[:_SAMPLED_VALUES].to_pylist() + [None] * (len(values) < len(cells))

    def _feature_rows(self, columns: list[Any]) -> Array:
        """Return the feature columns as one float64 matrix in C order."""
        names, length = self.features
        if not length:
            return np.ascontiguousarray(np.array(list(map(self._numbers, columns, names))).T)
        null_values = self.parser.dialect.null_values
        try:
            return as_matrix(columns[0], length, np.float64, null_values)
        except BadCellError as error:
            raise DataError(
                f"{self.locate(error.row)}, column {names[0]!r}: {error}. Each cell needs all of "
                "its numbers, and as many as the others. Correct it, or choose other `columns`."
                + error.remedy(null_values)[0]
            ) from error

    def _numbers(self, cells: Any, name: str) -> Array:
        """Return one column as numbers, or as codes if it holds categories."""
        dialect = self.parser.dialect
        if name in self.categories:
            return as_codes(cells, dialect.null_values)
        try:
            return as_numbers(cells, dialect)
        except BadCellError as error:
            where = f"{self.locate(error.row)}, column {name!r}"
            raise _not_a_number_error(where, error, dialect.null_values) from error

    def locate(self, row: int) -> str:
        """Return the file and line of one of the piece's rows, for a message.

        This parses the piece again, because blank lines are not rows and a row may span lines.
        """
        row = self._parse(self._read(), {0: pa.string()})[2][row] if self.condition else row
        rows = self.parser.rows(split_lines(self._read()), self.first_line)
        return f"{self.parser.path}, line {next(itertools.islice(rows, row, None))[0]}"


def _count_lines(data: bytes) -> int:
    """Count the line ends in `data`. NumPy counts a frequent byte faster than `bytes.count`."""
    lone_returns = data.count(b"\r") - data.count(b"\r\n") if b"\r" in data else 0
    return int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n"))) + lone_returns


def _not_a_number_error(where: str, error: BadCellError, null_values: tuple[str, ...]) -> DataError:
    """Return the error for a cell that is not a number, with the settings that would read it.

    `where` gives the cell's file, line and column. `null_values` is the current value of that
    setting.
    """
    value, (if_missing, settings) = error.text, error.remedy(null_values)
    if re.fullmatch(r"(?i)\s*[-+]?\d[\d.,' \xa0\u202f]*(e[-+]?\d+)?\s*", value):
        remedy = 'If that is how numbers are written, set `decimal: ","` or `thousands`.'
        remedy += " If it is several, set `separator`." * (" " in value)
    else:
        remedy = (
            "Correct or empty the cell, or leave the column out with `columns`. For a line of "
            "units under the header set `units_rows: 1`, and for lines above it `skip_rows`."
        ) + if_missing
    if re.fullmatch(r"-?(\d+,(\d{1,2}|\d{4,})|0,\d+)", value):
        settings = {"decimal": ","}
    elif re.fullmatch(r"-?\d{1,3}(\.\d{3})+,\d+", value):
        settings = {"decimal": ",", "thousands": "."}
        remedy = 'If that is how numbers are written, set `decimal: ","` and `thousands: "."`.'
    return AmbiguousInputError(f"{where}: {error}. {remedy}", settings)


def _tasks_of(
    file: TextFile, features: FeatureColumns, kept: list[str], stem: str, options: ReadOptions
) -> Iterator[_PieceTask]:
    """Yield a conversion task for each piece of a text file, and a last one for unparsed lines.

    The last task parses any lines that the final piece left over, such as a row with an open quote.
    `kept` names the columns to keep beside the features, such as ids. The paths of the written
    files begin with `stem`.
    """
    weights = options.named.get("weights")
    task = _PieceTask(
        file.parser,
        features,
        kept={name: file.position_of(name) for name in kept},
        feature_positions=list(map(file.position_of, features.names)),
        weights=weights and clean(weights),
        categories=set(map(clean, options.categories)),
        first_line=file.lines_above + 1,
    )
    for number, piece in enumerate(file.pieces()):
        yield replace(task, piece=piece, target=f"{stem}-{number}")
    yield replace(task, target=f"{stem}-end", is_last=True)


def _run_in_order(
    tasks: Iterator[_PieceTask], options: ReadOptions
) -> Iterator[tuple[_PieceTask, _PieceResult]]:
    """Run conversion tasks on the workers, and yield each one with its result, in order.

    A worker assumes that its piece begins with a new row. If the previous piece ended inside a
    quoted cell or with empty rows, the client runs the task again with those lines in front. The
    client also repeats a task that failed, because only it knows the line number that the error
    needs.

    Raise if a file has rows that hold the totals of other rows.
    """
    leftover, lines_before, totals = b"", 0, _TotalsCheck()
    for task, attempt in attempts(options.map_on_workers, _PieceTask.run, tasks):
        task = replace(task, first_line=task.first_line + lines_before)
        if leftover or not attempt:
            task = replace(task, prefix=leftover, target=f"{task.target}-again")
            attempt = (task.run(),)
        [result] = attempt
        leftover, lines_before = result.leftover, lines_before + result.n_lines
        if result.sums:
            totals.add(result.sums, result.n_rows, task.locate)
        if task.is_last:
            totals.finish(task.parser.dialect.units_rows, options.listener)
            lines_before, totals = 0, _TotalsCheck()
        yield task, result


class _PieceSums(NamedTuple):
    """The column sums and counts of one piece of a text table, used to detect rows of totals.

    A row is "labelled" if its first cell has a word such as "Total".
    """

    #: For each feature: its sum, its count of nonzero values in rows that are not labelled, and its
    #: sum over the labelled rows.
    by_column: Array
    first_row: Array
    last_row: Array
    n_labelled: int
    first_labelled: int | None
    first_certain: int | None  #: The first row with a label that can only mean a total.

    @classmethod
    def of(cls, rows: Array, first_column: Any) -> Self:
        labelled = _matching_rows(first_column, _TOTAL)
        certain = _matching_rows(first_column, _SURELY_TOTAL) if labelled else []
        with np.errstate(all="ignore"):
            terms = np.where(np.isnan(rows), 0, rows)
            totals = terms[labelled]
            n_terms = np.count_nonzero(terms, axis=0) - np.count_nonzero(totals, axis=0)
            by_column = np.array([np.einsum("ij->j", terms), n_terms, totals.sum(axis=0)])
        firsts = min(labelled, default=None), min(certain, default=None)
        return cls(by_column, rows[0].copy(), rows[-1].copy(), len(labelled), *firsts)


def _matching_rows(cells: Any, pattern: str) -> list[int]:
    if cells.type != pa.string():
        return []
    return pc.indices_nonzero(pc.match_substring_regex(cells, pattern)).to_pylist()


class _TotalsCheck:
    """The check of one text file for rows that hold totals or units instead of data."""

    def __init__(self) -> None:
        self._n_rows = self._n_labelled = 0
        self._by_column: Array = np.zeros(())
        # Finding a row's line parses its piece again, so these functions put that off until a
        # message needs it.
        self._locate_labelled: Callable[[], str] | None = None

    def add(self, sums: _PieceSums, n_rows: int, locate: Callable[[int], str]) -> None:
        """Add the column sums of the file's next piece. Raise if a row is plainly a total.

        `locate` turns the index of a row in that piece into its file and line, for messages.
        """
        if sums.first_certain is not None:
            raise _totals_error(locate(sums.first_certain))
        if not self._n_rows:
            self._first_row, self._locate_first = sums.first_row, functools.partial(locate, 0)
        self._last_row, self._locate_last = sums.last_row, functools.partial(locate, n_rows - 1)
        if sums.first_labelled is not None and not self._locate_labelled:
            self._locate_labelled = functools.partial(locate, sums.first_labelled)
        with np.errstate(all="ignore"):
            self._by_column = self._by_column + sums.by_column
        self._n_rows += n_rows
        self._n_labelled += sums.n_labelled

    def finish(self, units_rows: int, listener: Listener) -> None:
        """Judge the whole file, after its last piece. Raise if it has rows of totals.

        Warn if it only may have them, or if its first row has no numbers and so may give the
        columns' units. `units_rows` is the current value of that setting, for the warning.
        """
        if self._n_rows <= 1:
            return
        if np.isnan(self._first_row).all():
            listener.warning(
                f"{self._locate_first()} holds no numbers. If it gives the columns' units, "
                f"set `units_rows: {units_rows + 1}`."
            )
        sums, n_terms, labelled = self._by_column
        # Subtotals and their grand total add up to twice the other rows.
        is_sum = _is_sum(labelled, sums) | _is_sum(labelled / 2, sums - labelled / 2)
        # A total may also hold averages and rates. Then the columns that do add up need more terms.
        fewest = 2 if is_sum[labelled != 0].all() else _CONVINCING_TERMS
        are_few = self._n_labelled <= _TOTALS_PER_ROW * (self._n_rows - self._n_labelled)
        if self._locate_labelled and are_few and (n_terms[is_sum] >= fewest).any():
            is_certain = 2 * is_sum.sum() >= np.count_nonzero(labelled)
            _report_total(self._locate_labelled(), is_certain, listener)
        is_sum = _is_sum(self._last_row, sums) & (n_terms > _FEWEST_TERMS)
        if 2 * is_sum.sum() > np.count_nonzero(np.nan_to_num(self._last_row)):
            is_certain = (n_terms[is_sum] - 1).sum() >= _CONVINCING_TERMS
            _report_total(self._locate_last(), is_certain, listener)


def _is_sum(values: Array, sums: Array) -> Array:
    """Return, for each column, whether one row's value is about the total of the other rows.

    `values` is that row, and `sums` adds up all the rows, including that one. A zero never counts.
    """
    with np.errstate(all="ignore"):
        return (values != 0) & np.isclose(values, sums - values, rtol=_ROUNDING, atol=0)


def _report_total(line: str, is_certain: bool, listener: Listener) -> None:
    if is_certain:
        raise _totals_error(line)
    listener.warning(f"{line} looks like a total. Remove it if it is one.")


def _totals_error(line: str) -> DataError:
    return DataError(
        f"{line} holds the totals of other rows, and would be clustered as one of them. Remove "
        "it. If it is a real row, give it another name and move it from the end of the file."
    )
