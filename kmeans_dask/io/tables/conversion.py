"""Rows that read as data and are none: units under the header, and totals.

Converting one piece of a text table: its features to a .npy file, and the rest to Parquet.

Converting text tables on the workers, into a folder of pieces that is read in their place.

The converted copy of a text table, which serves again while it is whole and up to date.
"""

import contextlib
import functools
import hashlib
import io
import itertools
import json
import math
import re
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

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
from kmeans_dask.io.columns import Column, ColumnLookup, as_codes
from kmeans_dask.io.copies import Copy, copies_in
from kmeans_dask.io.filesystems import absolute, filesystem
from kmeans_dask.io.formats.numpy_files import npy_layer
from kmeans_dask.io.grids import GridSource
from kmeans_dask.io.listing import list_all
from kmeans_dask.io.manifest import Manifest
from kmeans_dask.io.options import ReadOptions
from kmeans_dask.io.resources import attempts
from kmeans_dask.io.source import Source
from kmeans_dask.io.tables import new_table_file
from kmeans_dask.io.tables.cells import (
    ENCODING_REMEDY,
    BadCellError,
    Dialect,
    as_matrix,
    as_numbers,
    clean,
    likely_values,
    plain,
)
from kmeans_dask.io.tables.features import (
    ENOUGH_CELLS,
    Layout,
    check_further_columns,
    layout_of,
    likely_id,
    scarce_columns,
)
from kmeans_dask.io.tables.parquet import ParquetFiles
from kmeans_dask.io.tables.text import Held, Piece, Syntax, TextFile
from kmeans_dask.io.versions import FORMAT_VERSION

#: Labels that may also be a name, so the row's values must confirm them.
_TOTAL = r"(?i)\b(sub)?totals?\b|^\s*(all|overall|sum|summe|gesamt):?\s*$"
_SURELY_TOTAL = r"(?i)^\s*(grand |sub[- ]?)totals?:?\s*$"
#: A printed total is rounded, and so are its terms.
_ROUNDING = 1e-3
#: Small examples hold sums of two values by chance, as 0, 1, 10 and 11 do.
_FEWEST_TERMS = 3
#: Terms, over all columns, that prove a total without a label. 1, 2, 3 and 6 do not.
_CONVINCING_TERMS = 5
#: The most rows of totals for each other row: two groups of two rows have three totals. In a
#: balanced table, the rows of a brand called "Total" are as many as the others, with equal sums.
_TOTALS_PER_ROW = 3 / 4


class Sighting(NamedTuple):
    """What one piece of a file shows."""

    #: For each column: its sum, its nonzero values in unlabelled rows, and its labelled rows' sum.
    sums: Array
    first: Array
    last: Array
    labelled: list[int]  #: The first row that is labelled as a total, if there is one.
    n_labelled: int
    certain: list[int]  #: The first row whose label can mean nothing else, if there is one.

    @classmethod
    def of(cls, rows: Array, first_column: Any) -> "Sighting":
        labelled = _matching(first_column, _TOTAL)
        certain = _matching(first_column, _SURELY_TOTAL) if labelled else []
        with np.errstate(all="ignore"):
            terms = np.where(np.isnan(rows), 0, rows)
            totals = terms[labelled]
            n_terms = np.count_nonzero(terms, axis=0) - np.count_nonzero(totals, axis=0)
            sums = np.einsum("ij->j", terms), n_terms, totals.sum(axis=0)
        return cls(
            np.array(sums),
            rows[0].copy(),
            rows[-1].copy(),
            labelled[:1],
            len(labelled),
            certain[:1],
        )


def _matching(cells: Any, pattern: str) -> list[int]:
    if cells.type != pa.string():
        return []
    return pc.indices_nonzero(pc.match_substring_regex(cells, pattern)).to_pylist()


class _Row(NamedTuple):
    values: Array
    place: Callable[[], str]


class StrayRows:
    """Watches one file's pieces go by."""

    def __init__(self) -> None:
        self._n_rows = self._n_labelled = 0
        self._sums: Array = np.zeros(())
        self._first: _Row | None = None
        self._last: _Row | None = None
        self._labelled: Callable[[], str] | None = None

    def see(self, sighting: Sighting, n_rows: int, place: Callable[[int], str]) -> None:
        if sighting.certain:
            raise _holds_totals(place(*sighting.certain))
        self._first = self._first or _Row(sighting.first, functools.partial(place, 0))
        self._last = _Row(sighting.last, functools.partial(place, n_rows - 1))
        if sighting.labelled and not self._labelled:
            self._labelled = functools.partial(place, *sighting.labelled)
        with np.errstate(all="ignore"):
            self._sums = self._sums + sighting.sums
        self._n_rows += n_rows
        self._n_labelled += sighting.n_labelled

    def report(self, units_rows: int, listener: Listener) -> None:
        if not (self._first and self._last) or self._n_rows == 1:
            return
        if np.isnan(self._first.values).all():
            listener.warning(
                f"{self._first.place()} holds no numbers. If it gives the columns' units, "
                f"set `units_rows: {units_rows + 1}`."
            )
        sums, n_terms, of_labelled = self._sums
        # Subtotals and their grand total add up to twice the other rows.
        is_sum = _is_sum(of_labelled, sums) | _is_sum(of_labelled / 2, sums - of_labelled / 2)
        # A total may also hold averages and rates. Then the columns that do add up need more terms.
        fewest = 2 if is_sum[of_labelled != 0].all() else _CONVINCING_TERMS
        are_few = self._n_labelled <= _TOTALS_PER_ROW * (self._n_rows - self._n_labelled)
        if self._labelled and are_few and (n_terms[is_sum] >= fewest).any():
            if 2 * is_sum.sum() >= np.count_nonzero(of_labelled):
                raise _holds_totals(self._labelled())
            listener.warning(f"{self._labelled()} looks like a total. Remove it if it is one.")
        last = self._last.values
        is_sum = _is_sum(last, sums) & (n_terms > _FEWEST_TERMS)
        if 2 * is_sum.sum() > np.count_nonzero(np.nan_to_num(last)):
            if (n_terms[is_sum] - 1).sum() >= _CONVINCING_TERMS:
                raise _holds_totals(self._last.place())
            listener.warning(f"{self._last.place()} looks like a total. Remove it if it is one.")


def _is_sum(values: Array, sums: Array) -> Array:
    """For each column, whether the value equals the rest of a sum that includes it."""
    with np.errstate(all="ignore"):
        return (values != 0) & np.isclose(values, sums - values, rtol=_ROUNDING, atol=0)


def _holds_totals(place: str) -> DataError:
    return DataError(
        f"{place} holds the totals of other rows, and would be clustered as one of them. Remove "
        "it. If it is a real row, give it another name and move it from the end of the file."
    )


#: Values of a column that a piece adds to its sample: as many as the widest tables' heads have.
_SAMPLED_VALUES = 256


class Wanted(NamedTuple):
    """What is taken from one file."""

    syntax: Syntax
    layout: Layout
    features: list[int]  #: With none, the other columns are only sampled.
    others: dict[str, int]  #: The places of the columns that are kept, by name.
    roles: dict[str, str]  #: The names of those that hold the "weights" and the "reference".
    categories: set[str]  #: Features that become codes. They are kept too.


class Converted(NamedTuple):
    n_rows: int
    n_lines: int
    tail: bytes
    sighting: Sighting | None  #: Unless it has no rows.
    samples: dict[str, list[str | None]] | None = None


@dataclass(frozen=True)
class PieceTask:
    """Its first row may have begun in the piece before, which shows only when that one is done."""

    wanted: Wanted
    piece: Piece
    target: str  #: The path of its two files, without their endings.
    head: bytes = b""  #: The tail of the piece before.
    first_line: int = 1
    is_last: bool = False

    def run(self) -> Converted:
        syntax, layout, features, others, roles, _ = self.wanted
        data = self._text()
        types = {0: pa.string()}  # It may say that the row is a total.
        types |= dict.fromkeys(features, pa.string() if layout.vector_length else pa.float64())
        types |= dict.fromkeys(others.values(), pa.string())
        try:
            columns, tail = syntax.cut(data, types, self.first_line, self.is_last)
        except UnicodeError as error:
            raise DataError(
                f"{syntax.path} is not in the expected encoding. {ENCODING_REMEDY}"
            ) from error
        n_lines = _count_lines(data) - _count_lines(tail)
        if not len(columns[0]):
            return Converted(0, n_lines, tail, None)
        kept = {name: columns[place] for name, place in others.items()}
        null_values = syntax.dialect.null_values
        if not features:
            samples = {name: _sample(cells, null_values) for name, cells in kept.items()}
            return Converted(len(columns[0]), n_lines, tail, None, samples)
        rows = self._rows([columns[place] for place in features])
        with (
            new_table_file(f"{self.target}.npy", sync=False) as path,
            Path(path).open("wb") as file,
        ):
            # If the disk is full, `np.save` raises an error that does not say so.
            write_array_header_1_0(file, header_data_from_array_1_0(rows))
            file.write(rows.data)
        if name := roles.get("weights"):
            kept[name] = self._numbers(kept[name], name)
        if kept:
            with new_table_file(f"{self.target}.parquet", sync=False) as path:
                options = {"use_dictionary": False, "write_statistics": False}
                pq.write_table(pa.table(kept), path, compression="none", **options)
        is_code = np.isin(layout.names, list(self.wanted.categories))
        amounts = np.where(is_code, np.nan, rows) if is_code.any() and not is_code.all() else rows
        return Converted(len(rows), n_lines, tail, Sighting.of(amounts, plain(columns[0])))

    def _text(self) -> bytes:
        data = self.head + self.piece.read()
        return data.replace(b"\r\r\n", b"\r\n") if self.wanted.syntax.doubles_returns else data

    def _rows(self, columns: list[Any]) -> Array:
        names, length = self.wanted.layout
        if not length:
            return np.ascontiguousarray(np.array(list(map(self._numbers, columns, names))).T)
        null_values = self.wanted.syntax.dialect.null_values
        try:
            return as_matrix(columns[0], length, np.float64, null_values)
        except BadCellError as error:
            raise DataError(
                f"{self.place(error.row)}, column {names[0]!r}: {error}. Each cell needs all of "
                "its numbers, and as many as the others. Correct it, or choose other `columns`."
                + error.remedy(null_values)[0]
            ) from error

    def _numbers(self, cells: Any, name: str) -> Array:
        dialect = self.wanted.syntax.dialect
        if name in self.wanted.categories:
            return as_codes(cells, dialect.null_values)
        try:
            return as_numbers(cells, dialect)
        except BadCellError as error:
            where = f"{self.place(error.row)}, column {name!r}"
            raise _no_number(where, error, dialect.null_values) from error

    def place(self, row: int) -> str:
        """Blank lines are no rows, and a quoted cell may span lines, so the piece is read again."""
        text = self._text().decode(errors="replace")
        rows = self.wanted.syntax.rows(io.StringIO(text, newline="").readlines(), self.first_line)
        return f"{self.wanted.syntax.path}, line {next(itertools.islice(rows, row, None))[0]}"


def _sample(cells: Any, null_values: tuple[str, ...]) -> list[str | None]:
    """The first values of a column, and one None if it has gaps."""
    values = likely_values(cells, null_values)
    return values[:_SAMPLED_VALUES].to_pylist() + [None] * (len(values) < len(cells))


def _count_lines(data: bytes) -> int:
    alone = data.count(b"\r") - data.count(b"\r\n") if b"\r" in data else 0
    return int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n"))) + alone


def _no_number(where: str, error: BadCellError, null_values: tuple[str, ...]) -> DataError:
    value, (if_missing, marks) = error.text, error.remedy(null_values)
    if re.fullmatch(r"(?i)\s*[-+]?\d[\d.,' \xa0\u202f]*(e[-+]?\d+)?\s*", value):
        remedy = 'If that is how numbers are written, set `decimal: ","` or `thousands`.'
        remedy += " If it is several, set `separator`." * (" " in value)
    else:
        remedy = (
            "Correct or empty the cell, or leave the column out with `columns`. For a line of "
            "units under the header set `units_rows: 1`, and for lines above it `skip_rows`."
        ) + if_missing
    if re.fullmatch(r"-?(\d+,(\d{1,2}|\d{4,})|0,\d+)", value):
        marks = {"decimal": ","}
    elif re.fullmatch(r"-?\d{1,3}(\.\d{3})+,\d+", value):
        marks = {"decimal": ",", "thousands": "."}
        remedy = 'If that is how numbers are written, set `decimal: ","` and `thousands: "."`.'
    return AmbiguousInputError(f"{where}: {error}. {remedy}", marks)


class Conversion(NamedTuple):
    layout: Layout
    likely_id: str | None
    pieces: list[str]  #: Their files' names, without the endings.


def kept_columns(options: ReadOptions) -> list[str]:
    names = (options.id_column, *options.named.values(), *options.carry, *options.categories)
    return list(dict.fromkeys(clean(name) for name in names if name is not None))


def text_files(manifest: Manifest, options: ReadOptions) -> Iterator[TextFile]:
    """The files that are not blank."""
    dialect = Dialect(**options.dialect, null_values=options.null_values)
    for stored in manifest.stored_files("a text table", options.trusts_marks):
        with contextlib.suppress(EmptyInputError):
            yield TextFile(stored, dialect, options.listener)


def convert(
    manifest: Manifest, folder: str, options: ReadOptions, limit: float = math.inf
) -> Conversion:
    """It stops after the piece that brings the rows to `limit`."""
    files, without_rows = text_files(manifest, options), []
    for first in files:
        if first.first_rows:
            break
        without_rows.append(first)
    else:
        for file in without_rows:
            file.check_lone_header(options.columns or ())
        raise EmptyInputError(f"{manifest} has no rows.{Dialect(**options.dialect).encoding_hint}")
    if names := scarce_columns(first, options):
        _sample_further(first, names, manifest, options, limit)
    layout, n_rows, pieces = layout_of([first], options), 0, []

    def tasks() -> Iterator[PieceTask]:
        for number, file in enumerate(itertools.chain(without_rows, [first], files)):
            if not file.first_rows:
                file.check_lone_header(layout.names)
                continue
            check_further_columns(first, file, layout, options)
            yield from _tasks_of(file, layout, kept_columns(options), f"{folder}/{number}", options)

    for task, converted in _in_order(tasks(), options):
        pieces += [task.target.rpartition("/")[2]] * bool(converted.n_rows)
        if (n_rows := n_rows + converted.n_rows) >= limit:
            break
    return Conversion(layout, likely_id(first, layout), pieces)


def _sample_further(
    first: TextFile, names: list[str], manifest: Manifest, options: ReadOptions, limit: float
) -> None:
    """Read on until those columns show enough values to be judged, and give them to `first`."""

    def tasks() -> Iterator[PieceTask]:
        # The conversion opens the files again, and tells the caller's listener about them.
        files = text_files(manifest, replace(options, listener=Listener()))
        for file in (file for file in files if file.first_rows):
            present = [name for name in names if name in file.places]
            yield from _tasks_of(file, Layout([], None), present, "", options)

    samples: dict[str, list[str | None]] = {name: [] for name in names}
    n_rows = 0
    for _, converted in _in_order(tasks(), options):
        for name, cells in (converted.samples or {}).items():
            if name in samples:
                samples[name] += cells
                if any(cells) and len(first.resample(name, samples[name])) >= ENOUGH_CELLS:
                    del samples[name]
        if not samples or (n_rows := n_rows + converted.n_rows) >= limit:
            break


def _tasks_of(
    file: TextFile, layout: Layout, kept: list[str], stem: str, options: ReadOptions
) -> Iterator[PieceTask]:
    """The last has no text of its own. It ends the file, and any row that is still open."""
    others = {name: file.place_of(name) for name in kept}
    roles = {role: clean(name) for role, name in options.named.items()}
    features = list(map(file.place_of, layout.names))
    categories = set(map(clean, options.categories))
    wanted = Wanted(file.syntax, layout, features, others, roles, categories)
    first_line = file.lines_above + 1
    for number, piece in enumerate(file.pieces()):
        yield PieceTask(wanted, piece, f"{stem}-{number}", first_line=first_line)
    yield PieceTask(wanted, Held(b""), f"{stem}-end", first_line=first_line, is_last=True)


def _in_order(
    tasks: Iterator[PieceTask], options: ReadOptions
) -> Iterator[tuple[PieceTask, Converted]]:
    """Workers take each piece to begin with a row. Where it does not, or they fail, it is redone.

    Only here is its first line known, which a message needs.
    """
    tail, lines_before, strays = b"", 0, StrayRows()
    for task, found in attempts(options.spread, PieceTask.run, tasks):
        task = replace(task, first_line=task.first_line + lines_before)
        if tail or not found:
            task = replace(task, head=tail, target=f"{task.target}-again")
            found = (task.run(),)
        [converted] = found
        tail, lines_before = converted.tail, lines_before + converted.n_lines
        if converted.sighting:
            strays.see(converted.sighting, converted.n_rows, task.place)
        if task.is_last:
            strays.report(task.wanted.syntax.dialect.units_rows, options.listener)
            lines_before, strays = 0, StrayRows()
        yield task, converted


class _KeptColumns(ParquetFiles):
    copy: Copy  #: Held for as long as a column is.

    def column(self, name: str) -> Column:
        column = super().column(name)
        column.former_type = ""
        return column


def open_pieces(
    name: str, copy: Copy, conversion: Conversion, options: ReadOptions
) -> tuple[Source, ColumnLookup | None]:
    stems = [f"{copy.location}/{piece}" for piece in conversion.pieces]
    layer = npy_layer(Manifest.of_paths(name, "npy", [f"{stem}.npy" for stem in stems]), options)
    title = f"{name} (counting its rows from 0)"
    rows = GridSource(title, [layer], 1, conversion.layout.feature_names)
    rows.copy = copy
    if not kept_columns(options):
        return rows, None
    kept = Manifest.of_paths(name, "parquet", [f"{stem}.parquet" for stem in stems])
    members = _KeptColumns(kept, options.trusts_marks)
    members.copy = copy
    return rows, members


#: The file that says what a copy was made from, and what it holds. It is written last.
_RECORD = "copy.json"


def converted(manifest: Manifest, options: ReadOptions) -> tuple[Copy, Conversion]:
    """Find or make a copy. It replaces outdated copies of the same table with the same settings."""
    prefix = f"input-{_settings_digest(manifest, options)}-"
    folder = None if options.convert_in is None else absolute(options.convert_in)
    earlier = [f"{folder}/{name}" for name in copies_in(folder) if name.startswith(prefix)]
    copy = None
    try:
        with manifest.unchanged(content=not options.trusts_marks) as digest:
            origin = f"{digest} {__version__}"
            records = {location: _record_of(location) for location in earlier}
            for location, record in records.items():
                if record and [record["origin"], record["files"]] == [origin, _digest(location)]:
                    options.listener.notice("The table has not changed since it was converted.")
                    layout, likely_id, pieces = record["conversion"]
                    return Copy(location), Conversion(Layout(*layout), likely_id, pieces)
            if folder is not None and options.keep_copy:
                # A copy without a record may be one that another process is still writing.
                for location in filter(records.get, earlier):
                    remove_folder(location)
                copy = Copy(f"{folder}/{prefix}{uuid.uuid4().hex[:8]}")
            else:
                copy = Copy.temporary()
            make_folder(copy.location, parents=True)
            conversion = convert(manifest, copy.location, options)
        record = {"format": FORMAT_VERSION, "origin": origin, "conversion": conversion}
        fs, path = filesystem(f"{copy.location}/{_RECORD}")
        fs.pipe_file(path, json.dumps(record | {"files": _digest(copy.location)}).encode())
    except BaseException:
        if copy is not None:
            remove_folder(copy.location)
        raise
    return copy, conversion


def _settings_digest(manifest: Manifest, options: ReadOptions) -> str:
    settings = [manifest.name, options.columns, options.id_column, options.named, options.carry]
    settings += [options.dialect, options.categories, options.null_values]
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:12]


def _digest(location: str) -> str:
    root, versions = list_all(location)
    versions.pop(_RECORD, None)
    return Manifest(location, "", root, side_files=versions).digest()


def _record_of(location: str) -> dict[str, Any] | None:
    fs, path = filesystem(f"{location}/{_RECORD}")
    try:
        return json.loads(fs.cat_file(path))
    except (FileNotFoundError, ValueError):
        return None
