"""Converting a table once, into a copy that workers can read quickly and in any order.

Each piece of a text table becomes a .npy file with its features, and a Parquet file with the other
columns that the job needs. Workers convert the pieces in parallel. The conversion also looks for
lines that parse as rows but are not data: units and totals.

Arrow IPC and JSON Lines tables become Parquet files. Neither a stream nor a line of JSON can be
found by its row's number, as a row group can.
"""

import contextlib
import difflib
import functools
import io
import itertools
import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json
import pyarrow.parquet as pq
from numpy.lib.format import header_data_from_array_1_0, write_array_header_1_0

from kmeans_dask import events, progress
from kmeans_dask.backends.reference.arrays import Array
from kmeans_dask.errors import AmbiguousInputError, DataError, EmptyInputError
from kmeans_dask.io import grids, resources, source
from kmeans_dask.io.atomic import make_folder, new_file
from kmeans_dask.io.columns import ColumnLookup, as_codes
from kmeans_dask.io.copies import Copy, find_or_convert
from kmeans_dask.io.formats.numpy_files import npy_reader
from kmeans_dask.io.manifest import Manifest, Snapshot, StoredFile, TableColumn
from kmeans_dask.io.options import ReadOptions
from kmeans_dask.io.tables import cells, features, parquet
from kmeans_dask.io.tables.cells import BadCellError, Dialect, clean, type_of_text
from kmeans_dask.io.tables.features import ENOUGH_VALUES, FeatureColumns
from kmeans_dask.io.tables.text import COMPRESSIONS, PIECE_BYTES, Piece, RowParser, TextFile

#: The most values that one piece adds to a column's sample. Very wide tables have samples this big.
_SAMPLED_VALUES = 256
_NO_FEATURES = FeatureColumns([], None)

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


def open_copy(
    name: str, copy: Copy, conversion: Sequence[Any], options: ReadOptions
) -> tuple[source.Source, ColumnLookup | None]:
    """Open the binary copy of a text table. Return its features, and its other columns or None.

    `name` names the original table in messages. `conversion` has the fields of a `Conversion`.
    """
    chosen, _, pieces = conversion
    stems = [f"{copy.location}/{piece}" for piece in pieces]
    layer = npy_reader(Manifest.of_paths(name, "npy", [f"{stem}.npy" for stem in stems]), options)
    title = f"{name} (counting its rows from 0)"
    rows = grids.GridSource(title, [layer], 1, FeatureColumns(*chosen).feature_names)
    rows.copy = copy
    if not _kept_columns(options):
        return rows, None
    kept = Manifest.of_paths(name, "parquet", [f"{stem}.parquet" for stem in stems])
    columns = parquet.ParquetFiles(kept, options.trusts_marks, copy=copy)
    columns.former_type, columns.dialect = "", options.dialect
    return rows, columns


def _kept_columns(options: ReadOptions) -> list[str]:
    """Return the columns that a copy keeps beside the features, such as ids and weights."""
    names = (options.id_column, *options.named.values(), *options.carry, *options.categories)
    return list(dict.fromkeys(clean(name) for name in names if name is not None))


def _write_columns(columns: dict[str, Any], location: str) -> None:
    """Write Arrow arrays as a Parquet file of a copy, in the form that is quickest to write."""
    plain = {"compression": "none", "use_dictionary": False, "write_statistics": False}
    with new_file(location, sync=False) as path:
        pq.write_table(pa.table(columns), path, **plain)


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
    while (first := next(files, None)) and not first.first_rows:
        without_rows.append(first)
    if first is None:
        for file in without_rows:
            file.check_lone_header(options.columns or ())
        raise EmptyInputError(f"{manifest} has no rows.{Dialect(**options.dialect).encoding_hint}")
    _extend_samples(first, manifest, options, limit)
    chosen, condition = features.choose_features([first], options), manifest.condition
    tested = [_tested_column(first, name) for name in condition.columns] if condition else []
    kept, weights = _kept_columns(options), options.named.get("weights")
    categories = set(map(clean, options.categories))
    template = _PieceTask(first.parser, kept, chosen, categories, weights, condition, tested)
    partitions = {manifest.location_of(entry.path): entry.partition for entry in manifest.files}

    def tasks() -> Iterator[_PieceTask]:
        for number, file in enumerate(itertools.chain(without_rows, [first], files)):
            if file.first_rows:
                features.check_later_columns(first, file, chosen, options)
                task = replace(template, partition=partitions[file.path])
                yield from task.for_each_piece(file, f"{folder}/{number}")
            else:
                file.check_lone_header(chosen.names)

    make_folder(folder, parents=True)
    pieces = []
    # The total is not known: the files may be compressed, and their rows are not counted yet.
    with progress.track("Converting text") as converting:
        for task, result in _run_in_order(tasks(), options, limit):
            if result.n_rows:
                converting.advance(result.n_rows)
                pieces.append(task.target.rpartition("/")[2])
    if not pieces and condition:
        raise condition.no_match(manifest.name)
    return Conversion(chosen, features.likely_id(first, chosen), pieces)


def _tested_column(file: TextFile, name: str) -> tuple[str, Any]:
    """Return the file's spelling of a name in `where`, and the Arrow type of its first cells."""
    dialect, name = file.parser.dialect, cells.spelling_in(file.names, name)
    text = cells.likely_values(file.sample(file.position_of(name)), dialect.null_values)
    if not len(text) or pc.match_substring_regex(text, r"^0\d+$").true_count:
        return name, pa.string()  # Codes with leading zeros stay text.
    with contextlib.suppress(BadCellError):
        is_exact = np.abs(cells.as_numbers(text, dialect)).max() < 2**53
        return name, pa.float64() if is_exact else type_of_text(text, [pa.int64(), pa.float64()])
    return name, type_of_text(text, [pa.bool_(), *cells.TIME_TYPES])


def _extend_samples(file: TextFile, manifest: Manifest, options: ReadOptions, limit: float) -> None:
    """Read on through a text table until each possible feature has enough values to be judged.

    The values replace those columns' samples in `file`, the table's first file with rows. Reading
    also stops at the table's end, or after about `limit` rows.
    """
    names = features.undersampled_columns(file, options)

    def tasks() -> Iterator[_PieceTask]:
        # The conversion opens the files again, and gives the notices about them then.
        for own in text_files(manifest, replace(options, listener=events.Listener())):
            if own.first_rows:
                present = [name for name in names if name in own.positions]
                yield from _PieceTask(own.parser, present).for_each_piece(own, "")

    samples: dict[str, list[str | None]] = {name: [] for name in names}
    for _, result in _run_in_order(tasks(), options, limit) if names else ():
        for name in samples.keys() & result.samples.keys():
            samples[name] += (found := result.samples[name])
            if any(found) and len(file.replace_sample(name, samples[name])) >= ENOUGH_VALUES:
                del samples[name]
        if not samples:
            break


@dataclass
class _PieceResult:
    """What the task for one piece of text reports to the client."""

    n_rows: int
    n_lines: int  #: The lines that were parsed. This leaves out `leftover`.
    leftover: bytes  #: The last lines, which can be parsed only together with the next piece.
    sums: "_ColumnSums | None" = None  #: None if no features were converted.
    samples: dict[str, list[str | None]] = field(default_factory=dict)  #: By column name.


@dataclass(frozen=True)
class _PieceTask:
    """The task that converts one piece of a text table to a .npy file and a Parquet file.

    If it is given no feature columns, it writes nothing, and only returns the first values of the
    columns in `kept`.
    """

    parser: RowParser
    kept: list[str]  #: The columns that the copy keeps beside the features, such as ids.
    features: FeatureColumns = _NO_FEATURES
    categories: Collection[str] = ()  #: The features that are converted to category codes.
    weights: str | None = None  #: The kept column that holds the weights, which must be numbers.
    condition: Any = None  #: The manifest's `Condition`, if only the rows that meet it are kept.
    tested: Sequence[tuple[str, Any]] = ()  #: The name and Arrow type of each of its columns.
    partition: Mapping[str, Any] = field(default_factory=dict)
    positions: Mapping[str, int] = field(default_factory=dict)  #: Of the columns above, by name.
    first_line: int = 1  #: The number in its file of the first line, which error messages need.
    piece: Piece = bytes
    target: str = ""  #: The path of the two files to write, without their endings.
    prefix: bytes = b""  #: The leftover lines of the previous piece.
    is_last: bool = False

    def for_each_piece(self, file: TextFile, stem: str) -> Iterator[Self]:
        """Yield this task for each piece of a file. The paths that they write begin with `stem`.

        One more task parses any lines that the last piece left over, such as an open quote.
        """
        names = (*dict(self.tested), *self.kept, *self.features.names)
        positions, line = {name: file.position_of(name) for name in names}, file.lines_above + 1
        task = replace(self, parser=file.parser, positions=positions, first_line=line)
        for number, piece in enumerate(file.pieces()):
            yield replace(task, piece=piece, target=f"{stem}-{number}")
        yield replace(task, target=f"{stem}-end", is_last=True)

    def run(self) -> _PieceResult:
        """Parse the piece, and write its .npy and Parquet files."""
        data, (names, length) = self._read(), self.features
        types = dict.fromkeys(names, pa.string() if length else pa.float64())
        columns, leftover, _ = self._parse(data, types | dict.fromkeys(self.kept, pa.string()))
        named = {name: columns[position] for name, position in self.positions.items()}
        n_lines = _count_lines(data) - _count_lines(leftover)
        result = _PieceResult(len(columns[0]), n_lines, leftover)
        if not names:
            result.samples = {name: self._sample(named[name]) for name in self.kept}
        elif result.n_rows:
            values = (self._numbers(named[name], name, length) for name in names)
            rows = next(values) if length else np.ascontiguousarray(np.array(list(values)).T)
            self._write(rows, {name: named[name] for name in self.kept})
            # The sum of a category's codes means nothing.
            is_code = np.isin(names, list(self.categories))
            if is_code.any() and not is_code.all():
                rows = np.where(is_code, np.nan, rows)
            result.sums = _ColumnSums(rows, cells.plain(columns[0]), self.locate)
        return result

    def _parse(self, data: bytes, types: dict[str, Any]) -> tuple[dict[int, Any], bytes, Any]:
        """Parse the rows that meet the condition. `types` has each wanted column's Arrow type.

        Return the columns by position, the leftover lines, and the rows' numbers in the piece. The
        first column is always among them, because it may label a row as a total.
        """
        types = types | {name: pa.string() for name, _ in self.tested}
        wanted = {0: pa.string()} | {self.positions[name]: kind for name, kind in types.items()}
        columns, leftover = self.parser.parse(data, wanted, self.first_line, self.is_last)
        if not self.condition or not len(columns[0]):
            return columns, leftover, range(len(columns[0]))
        typed = [self._typed(columns[self.positions[n]], n, kind) for n, kind in self.tested]
        chosen = np.flatnonzero(self.condition.holds(typed, self.partition))
        return {position: own.take(chosen) for position, own in columns.items()}, leftover, chosen

    def _typed(self, text: Any, name: str, kind: Any) -> Any:
        """Return a column of text in the Arrow type `kind`, with null for a missing value."""
        dialect, every_row = self.parser.dialect, replace(self, condition=None, categories=())
        if kind == pa.float64():
            return pa.array(every_row._numbers(text, name), from_pandas=True)
        if kind == pa.string():  # "NA" may be a real category.
            text = pc.utf8_trim_whitespace(text)
            return pc.if_else(pc.is_in(text, pa.array(["", *dialect.null_values])), None, text)
        try:
            return cells.as_text(text, dialect.null_values).cast(kind)
        except pa.ArrowInvalid as error:
            raise DataError(
                f"{every_row.locate(0)} or below, column {name!r}: {error}. Its first cells are "
                f"of the type {kind}, which `where` needs in all. Correct it, or set `null_values`."
            ) from error

    def _read(self) -> bytes:
        data = self.prefix + self.piece()
        return data.replace(b"\r\r\n", b"\r\n") if self.parser.doubles_returns else data

    def _write(self, rows: Array, kept: dict[str, Any]) -> None:
        with new_file(f"{self.target}.npy", sync=False) as path, Path(path).open("wb") as npy:
            # If the disk is full, `np.save` raises an error that does not say so.
            write_array_header_1_0(npy, header_data_from_array_1_0(rows))
            npy.write(rows.data)
        if weights := self.weights and clean(self.weights):
            kept[weights] = self._numbers(kept[weights], weights)
        if kept:
            _write_columns(kept, f"{self.target}.parquet")

    def _sample(self, text: Any) -> list[str | None]:
        """Return a column's first values that are not missing, then one None if any cell is."""
        values = cells.likely_values(text, self.parser.dialect.null_values)
        return values[:_SAMPLED_VALUES].to_pylist() + [None] * (len(values) < len(text))

    def _numbers(self, column: Any, name: str, length: int | None = None) -> Array:
        """Return a column as numbers or category codes, or as a matrix of vectors of `length`."""
        dialect = self.parser.dialect
        try:
            if length:
                return cells.as_matrix(column, length, np.float64, dialect.null_values)
            if name in self.categories:
                return as_codes(column, dialect.null_values)
            return cells.as_numbers(column, dialect)
        except BadCellError as error:
            where = f"{self.locate(error.row)}, column {name!r}"
            raise _cell_error(where, error, dialect, bool(length)) from error

    def locate(self, row: int) -> str:
        """Return the file and line of one of the piece's rows, for a message.

        This parses the piece again, because blank lines are not rows and a row may span lines.
        """
        row = self._parse(self._read(), {})[2][row] if self.condition else row
        rows = self.parser.rows(self._read(), self.first_line)
        return f"{self.parser.path}, line {next(itertools.islice(rows, row, None))[0]}"


def _count_lines(data: bytes) -> int:
    """Count the line ends in `data`. NumPy counts a frequent byte faster than `bytes.count`."""
    lone_returns = data.count(b"\r") - data.count(b"\r\n") if b"\r" in data else 0
    return int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n"))) + lone_returns


def _cell_error(where: str, error: BadCellError, dialect: Dialect, is_vector: bool) -> DataError:
    """Return the error for a cell that is not a number or vector, with the settings that read it.

    `where` gives the cell's file, line and column.
    """
    value, (if_missing, settings) = error.text, error.remedy(dialect.null_values)
    if is_vector:
        return DataError(
            f"{where}: {error}. Each cell needs all of its numbers, and as many as the others. "
            f"Correct it, or choose other `columns`.{if_missing}"
        )
    if re.fullmatch(r"(?i)\s*[-+]?\d[\d.,' \xa0\u202f]*(e[-+]?\d+)?\s*", value):
        remedy = 'If that is how numbers are written, set `decimal: ","` or `thousands`.'
        if dialect.decimal == "," and "." in value:
            remedy = 'Correct the file if it has two decimal marks, or else set `thousands: "."`.'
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


def _run_in_order(
    tasks: Iterator[_PieceTask], options: ReadOptions, limit: float
) -> Iterator[tuple[_PieceTask, _PieceResult]]:
    """Run conversion tasks on the workers, and yield each one with its result, in order.

    A worker assumes that its piece begins with a new row. If the previous piece ended inside a
    quoted cell or with empty rows, the client runs the task again with those lines in front. The
    client also repeats a task that failed, because only it knows the line number that the error
    needs.

    Stop after the piece with which the number of rows reaches `limit`. Raise if a file has rows
    that hold the totals of other rows.
    """
    leftover, lines_before, sums = b"", 0, None
    for task, attempt in resources.attempts(options.map_on_workers, _PieceTask.run, tasks):
        task = replace(task, first_line=task.first_line + lines_before)
        if leftover or not attempt:
            task, attempt = replace(task, prefix=leftover, target=f"{task.target}-again"), None
        result = attempt[0] if attempt else task.run()
        leftover, lines_before = result.leftover, lines_before + result.n_lines
        sums = result.sums.joined_to(sums, task.locate) if result.sums else sums
        if task.is_last:
            if sums and sums.n_rows > 1:
                sums.check(task.parser.dialect.units_rows, options.listener)
            lines_before, sums = 0, None
        yield task, result
        if (limit := limit - result.n_rows) <= 0:
            return


class _ColumnSums:
    """The sums and counts of consecutive rows of a text file, which show rows of totals or units.

    A row is "labelled" if its first cell has a word such as "Total".
    """

    def __init__(self, rows: Array, first_column: Any, locate: Callable[[int], str]) -> None:
        """Add up the rows of one piece. Raise if a row has a label that can only mean a total.

        `locate` turns the index of a row in the piece into its file and line, for messages.
        """
        labelled = _matching_rows(first_column, _TOTAL)
        if labelled and (certain := _matching_rows(first_column, _SURELY_TOTAL)):
            _report_total(locate(certain[0]), is_certain=True, listener=events.Listener())
        self.n_rows, self._n_labelled = len(rows), len(labelled)
        self._first_labelled = min(labelled, default=0)
        self._first_row, self._last_row = rows[0].copy(), rows[-1].copy()
        with np.errstate(all="ignore"):
            terms = np.where(np.isnan(rows), 0, rows)
            totals = terms[labelled]
            n_terms = np.count_nonzero(terms, axis=0) - np.count_nonzero(totals, axis=0)
            #: For each feature: its sum, its count of nonzero values in rows that are not labelled,
            #: and its sum over the labelled rows.
            self._by_column = np.array([np.einsum("ij->j", terms), n_terms, totals.sum(axis=0)])

    def joined_to(self, earlier: Self | None, locate: Callable[[int], str]) -> Self:
        """Add the sums of the file's `earlier` pieces to those of this one, and return them.

        The client calls this, because only its `locate` knows the piece's line numbers. That parses
        the piece again, so it is put off until a message needs it.
        """
        self._locate_first = functools.partial(locate, 0)
        self._locate_last = functools.partial(locate, self.n_rows - 1)
        self._locate_labelled = functools.partial(locate, self._first_labelled)
        if earlier:
            self._first_row, self._locate_first = earlier._first_row, earlier._locate_first
            if earlier._n_labelled:
                self._locate_labelled = earlier._locate_labelled
            self.n_rows += earlier.n_rows
            self._n_labelled += earlier._n_labelled
            with np.errstate(all="ignore"):
                self._by_column = earlier._by_column + self._by_column
        return self

    def check(self, units_rows: int, listener: events.Listener) -> None:
        """Judge the sums of a whole file. Raise if it has rows of totals.

        Warn if it only may have them, or if its first row has no numbers and so may give the
        columns' units. `units_rows` is the current value of that setting, for the warning.
        """
        if np.isnan(self._first_row).all():
            remedy = f"If it gives the columns' units, set `units_rows: {units_rows + 1}`."
            listener.warning(f"{self._locate_first()} holds no numbers. {remedy}")
        sums, n_terms, labelled = self._by_column
        # Subtotals and their grand total add up to twice the other rows.
        is_sum = _is_sum(labelled, sums) | _is_sum(labelled / 2, sums - labelled / 2)
        # A total may also hold averages and rates. Then the columns that do add up need more terms.
        fewest = 2 if is_sum[labelled != 0].all() else _CONVINCING_TERMS
        are_few = 0 < self._n_labelled <= _TOTALS_PER_ROW * (self.n_rows - self._n_labelled)
        if are_few and (n_terms[is_sum] >= fewest).any():
            is_certain = 2 * is_sum.sum() >= np.count_nonzero(labelled)
            _report_total(self._locate_labelled(), is_certain, listener)
        is_sum = _is_sum(self._last_row, sums) & (n_terms > _FEWEST_TERMS)
        if 2 * is_sum.sum() > np.count_nonzero(np.nan_to_num(self._last_row)):
            is_certain = (n_terms[is_sum] - 1).sum() >= _CONVINCING_TERMS
            _report_total(self._locate_last(), is_certain, listener)


def _matching_rows(column: Any, pattern: str) -> list[int]:
    if column.type != pa.string():
        return []
    return pc.indices_nonzero(pc.match_substring_regex(column, pattern)).to_pylist()


def _is_sum(values: Array, sums: Array) -> Array:
    """Return, for each column, whether one row's value is about the total of the other rows.

    `values` is that row, and `sums` adds up all the rows, including that one. A zero never counts.
    """
    with np.errstate(all="ignore"):
        return (values != 0) & np.isclose(values, sums - values, rtol=_ROUNDING, atol=0)


def _report_total(line: str, is_certain: bool, listener: events.Listener) -> None:
    """Raise for a line that certainly holds totals, or else warn that it may."""
    if is_certain:
        raise DataError(
            f"{line} holds the totals of other rows, and would be clustered as one of them. Remove "
            "it. If it is a real row, give it another name and move it from the end of the file."
        )
    listener.warning(f"{line} looks like a total. Remove it if it is one.")


#: The bytes of JSON that one of Arrow's threads parses at least. It is Arrow's own default.
_JSON_BLOCK = 2**20


def _record_pieces(file: StoredFile) -> Iterator[Any]:
    """Yield the rows of an Arrow or JSON Lines file, as Arrow tables of a few MB."""
    with file.reading(), file.open() as stream:
        if file.kind == "jsonl":
            yield from _json_pieces(stream, file.name)
            return
        is_file, _ = stream.read(6) == b"ARROW1", stream.seek(0)
        reader = pa.ipc.open_file(stream) if is_file else pa.ipc.open_stream(stream)
        batches = map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader
        yield from map(pa.Table.from_batches, resources.gathered(batches, 2 * PIECE_BYTES))


def _parsed_json(lines: Any, reading: Any) -> Any:
    """Parse JSON Lines. Arrow would turn some text into times, and large integers into floats."""
    table = pa.json.read_json(lines, reading)
    texts = [(field.name, pa.string()) for field in table.schema if field.type == pa.timestamp("s")]
    floats = (field.name for field in table.schema if field.type == pa.float64())
    large = [(name, pa.uint64()) for name in floats if (pc.max(table[name]).as_py() or 0) >= 2**63]
    for fields in filter(None, (texts + large, texts)):
        with contextlib.suppress(pa.ArrowInvalid):  # The large numbers are floats after all.
            parsing = pa.json.ParseOptions(explicit_schema=pa.schema(fields))
            return pa.json.read_json(lines, reading, parsing).select(table.column_names)
    return table


def _json_pieces(stream: Any, name: str) -> Iterator[Any]:
    """Yield the lines of a JSON Lines file as tables of a few MB, each with its own types."""
    if compression := COMPRESSIONS.get(name.lower().rpartition(".")[2]):
        stream = io.BufferedReader(pa.CompressedInputStream(stream, compression))
    first = 1
    while lines := stream.readlines(PIECE_BYTES):
        reading = pa.json.ReadOptions(block_size=max(_JSON_BLOCK, 2 * max(map(len, lines))))
        try:
            if (text := b"".join(lines)).strip():
                yield _parsed_json(pa.py_buffer(text), reading)
        except pa.ArrowInvalid as error:
            reason = str(error).partition(" in row ")[0]  # Arrow counts within a thread's block.
            raise DataError(
                f"{name}, lines {first} to {first + len(lines) - 1}: {reason.rstrip('.')}. Each "
                "line needs one JSON object, and each key one type of value. Correct the file."
            ) from error
        first += len(lines)


def _convert_record_file(
    folder: str, wanted: set[str], limit: float, task: tuple[int, StoredFile]
) -> tuple[list[Any], int]:
    """Write a file as Parquet files in `folder`. Return their list, and their number of rows.

    `task` has the file's number in the manifest, and the file. `wanted` has the names of the
    columns to keep, in lower case, or is empty for all. It stops once it has `limit` rows.
    """
    (number, file), pieces, n_rows = task, list[Any](), 0
    for table in filter(len, _record_pieces(file)):
        names = [f.name for f in table.schema if "struct<>" not in str(f.type)]  # Parquet has none.
        if wanted:  # For a misspelt name, the nearest is kept, to be suggested later.
            spellings = [clean(name).lower() for name in names]
            absent = wanted.difference(spellings)
            kept = wanted.union(*(difflib.get_close_matches(n, spellings, 1) for n in absent))
            names = [name for name in names if clean(name).lower() in kept] or names[:1]
        piece = f"{number}-{len(pieces)}.parquet"
        _write_columns({name: cells.plain(table[name]) for name in names}, f"{folder}/{piece}")
        pieces.append([piece, number, n_rows])
        if (n_rows := n_rows + len(table)) >= limit:
            break
    return pieces, n_rows


def _convert_records(
    manifest: Manifest, options: ReadOptions, limit: float, folder: str
) -> list[Any]:
    """Convert a table into `folder`, and return the name of each piece with its place.

    The place is the number of its file in the manifest, and that of its first row in that file.
    """
    names = [*(options.columns or ()), *_kept_columns(options)]
    names += manifest.condition.columns if manifest.condition else []
    wanted = {clean(name).lower() for name in names} if options.columns else set()
    files = manifest.stored_files(manifest.format, options.trusts_marks)
    make_folder(folder, parents=True)
    convert, pieces = functools.partial(_convert_record_file, folder, wanted, limit), []
    done = resources.map_with_fallback(options.map_on_workers, convert, enumerate(files))
    for written, n_rows in progress.tracked(done, "Converting", len(files), "files"):
        pieces += written
        if (limit := limit - n_rows) <= 0:
            break
    if not pieces:
        raise EmptyInputError(f"{manifest} has no rows.")
    return pieces


def as_parquet(manifest: Manifest, options: ReadOptions, limit: float) -> tuple[Copy, Manifest]:
    """Return an up-to-date copy of the table, and the manifest of the copy's Parquet files.

    The copy has at least `limit` of the chosen rows, or all of them.
    """
    limit = math.inf if (condition := manifest.condition) else limit
    convert = functools.partial(_convert_records, manifest, options, limit)
    copy, pieces = find_or_convert(manifest, options, convert)
    paths = [f"{copy.location}/{name}" for name, _, _ in pieces]
    own, sources = Manifest.of_paths(manifest.name, "parquet", paths), manifest.locations
    entries, schema, times = [], pa.schema([]), dict[str, Any]()
    for entry, file, (_, number, row) in zip(own.files, own.stored_files(""), pieces, strict=True):
        partition, origin = manifest.files[number].partition, (sources[number], row)
        entries.append(entry._replace(partition=partition, origin=origin))
        try:
            with file.open() as stream:
                both = [schema, pq.read_schema(stream)]
                if condition and manifest.format == "jsonl":
                    times |= _text_types(stream, both[1], set(condition.columns) - times.keys())
            schema = pa.unify_schemas(both, promote_options="permissive")
        except (pa.ArrowTypeError, pa.ArrowInvalid) as error:
            raise DataError(
                f"{origin[0]}, from row {row} on: {error}. Give the column one type in every row, "
                "or leave it out with `columns`."
            ) from error
    keys = manifest.partition_types.items()
    fields = [*schema, *(pa.field(key, kind) for key, kind in keys if key not in schema.names)]
    # As in a Delta table, a piece may lack a column, or have it in a narrower type.
    columns = tuple(TableColumn(f.name, f.type, None, (f.name,)) for f in fields)
    own = replace(own, files=tuple(entries), snapshot=Snapshot(0, columns))
    return copy, replace(own, condition=condition and replace(condition, times=times))


def _text_types(stream: Any, schema: Any, names: set[str]) -> Iterator[tuple[str, Any]]:
    """Yield each name whose column in a piece is text, with the type of time it holds, or text."""
    texts = [field.name for field in schema if cells.is_text(field.type)]
    for name in names:
        if (own := cells.spelling_in(schema.names, name)) in texts:
            text = cells.plain(pq.read_table(stream, columns=[own])[0])
            yield name, type_of_text(text, cells.TIME_TYPES)
