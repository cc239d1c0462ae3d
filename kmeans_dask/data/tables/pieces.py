"""Converting one piece of a text table: its features to a .npy file, and the rest to Parquet."""

import io
import itertools
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from kmeans_dask.data.categories import as_codes
from kmeans_dask.data.tables.cells import BadCellError, as_numbers, likely_values, plain
from kmeans_dask.data.tables.columns import Layout
from kmeans_dask.data.tables.dialects import ENCODING_REMEDY
from kmeans_dask.data.tables.stray_rows import Sighting
from kmeans_dask.data.tables.syntax import Syntax
from kmeans_dask.data.tables.text_files import Piece
from kmeans_dask.data.tables.vectors import as_matrix
from kmeans_dask.errors import AmbiguousInputError, DataError
from kmeans_dask.exact.arrays import Array
from kmeans_dask.locations.writing import new_file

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
        data = self.head + self.piece.read()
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
        with new_file(f"{self.target}.npy", sync=False) as path, Path(path).open("wb") as file:
            np.save(file, rows)
        if name := roles.get("weights"):
            kept[name] = self._numbers(kept[name], name)
        if kept:
            with new_file(f"{self.target}.parquet", sync=False) as path:
                options = {"use_dictionary": False, "write_statistics": False}
                pq.write_table(pa.table(kept), path, compression="none", **options)
        is_code = np.isin(layout.names, list(self.wanted.categories))
        amounts = np.where(is_code, np.nan, rows) if is_code.any() and not is_code.all() else rows
        return Converted(len(rows), n_lines, tail, Sighting.of(amounts, plain(columns[0])))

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
        text = (self.head + self.piece.read()).decode(errors="replace")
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
