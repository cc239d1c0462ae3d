"""One table file as a query. Its columns are c0, c1 and so on, whatever their names are."""

import csv
import re
import unicodedata
from abc import ABC, abstractmethod
from collections import Counter
from dataclasses import dataclass
from typing import Any

import duckdb

from kmeans_dask.data.tables.database import literal, one_file
from kmeans_dask.errors import AmbiguousInputError, DataError, SettingError
from kmeans_dask.events import Listener

MISSING = ("", "NA", "N/A", "n/a", "na", "#N/A", "NULL", "null", "None", "NaN", "nan", "-", r"\N")
_MISSING_SQL = f"[{', '.join(map(literal, MISSING))}]"
#: Later ones lose a tie: where both split every line, the comma is a decimal mark.
_SEPARATORS = ("\t", ";", "|", ",")
#: Lines in which the separator and the header are sought: far more than any title takes.
_HEAD_LINES = 200
_BAD_CELL = re.compile(r'column "c(\d+)"\. Could not convert string "(.*?)" to', re.DOTALL)
_NUMBER = re.compile(r"[-+]?(\d[\d.,]*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)


@dataclass(frozen=True)
class Dialect:
    """How a CSV file is written. None means: tell from the file."""

    separator: str | None = None
    decimal: str | None = None
    thousands: str | None = None
    encoding: str = "utf-8"
    skip_rows: int | None = None
    header: bool | None = None
    units_rows: int = 0

    def __post_init__(self) -> None:
        if self.thousands == (self.decimal or "."):
            raise SettingError(f"thousands and decimal are both {self.thousands!r}. Change one.")


def clean(name: str) -> str:
    return unicodedata.normalize("NFC", name.strip())


class Table(ABC):
    path: str
    names: list[str]
    types: list[str]  #: DuckDB's, or "" where the file does not say.

    dialect = Dialect()

    @abstractmethod
    def source(self) -> str:
        """A FROM clause. A column without a type is text."""

    def number(self, i: int) -> str:
        """A column as DOUBLE, with NaN for a missing value and an error for any other text."""
        if self.types[i] not in ("", "VARCHAR"):
            return f"coalesce(c{i}::DOUBLE, 'NaN')"
        text, mark = f"c{i}", self.dialect.thousands
        if mark:
            groups = literal(rf"(\d)\Q{mark}\E(\d\d\d)\b")
            for _ in range(2):  # Matches cannot overlap, so a round takes every other mark.
                text = rf"regexp_replace({text}, {groups}, '\1\2', 'g')"
        if self.dialect.decimal == ",":
            text = f"translate({text}, ',.', '.?')"
        # Worded as DuckDB's reader words it, so that one explanation serves.
        complaint = f"""error('column "c{i}". Could not convert string "' || c{i} || '" to')"""
        return f"coalesce(try_cast({text} AS DOUBLE), {unless_missing(i, complaint)})"

    def located(self, database: Any, error: Exception) -> Exception:
        """The same error with its line, if the file has lines."""
        return error


def unless_missing(i: int, value: str) -> str:
    gap = f"c{i} IS NULL OR list_contains({_MISSING_SQL}, trim(c{i}::VARCHAR))"
    return f"CASE WHEN {gap} THEN 'NaN'::DOUBLE ELSE {value} END"


class ParquetTable(Table):
    def __init__(self, database: Any, path: str) -> None:
        self.path, self._file = path, f"read_parquet({one_file(path)}, hive_partitioning = false)"
        described = database.execute(f"DESCRIBE FROM {self._file}").fetchall()
        self.names, self.types = [clean(c[0]) for c in described], [c[1] for c in described]

    def source(self) -> str:
        return f"{self._file} AS t({', '.join(f'c{i}' for i in range(len(self.names)))})"


class CsvTable(Table):
    """DuckDB's own sniffer is not used: it takes a ragged row for the end of a long title."""

    def __init__(self, database: Any, path: str, dialect: Dialect, listener: Listener) -> None:
        self.path, self.dialect, first = path, dialect, dialect.skip_rows or 0
        whole_lines = "delim = chr(31), quote = '', escape = '', strict_mode = false"
        head = self._read(f"columns = {{line: 'VARCHAR'}}, {whole_lines}")
        rows = database.execute(f"FROM {head} LIMIT {first + _HEAD_LINES}").fetchall()
        lines = [line or "" for (line,) in rows]
        self.separator, width = _separator_of(lines[first:], dialect.separator)
        most_in_a_title = max(0, min(width - 2, width // 2)) if dialect.skip_rows is None else 0
        for top in range(first, len(lines)):
            reader = csv.reader(lines[top:], delimiter=self.separator, skipinitialspace=True)
            cells = [clean(cell) for cell in next(reader, [])]
            is_title = dialect.skip_rows is None and len(cells) < width
            if sum(map(bool, cells)) > most_in_a_title and not is_title:
                break
        else:
            raise DataError(f"{path} has no rows. Check the file, `separator` and `skip_rows`.")
        if any(line.strip(f"{self.separator} ") for line in lines[first:top]):
            listener.notice(f"{path}: the header is taken to be line {top + 1}.")
        self.first_line = top + 1
        if dialect.header is False:
            self.names, self._skip = [f"column{i}" for i in range(len(cells))], top
        else:
            self.names, self._skip = cells, top + reader.line_num + dialect.units_rows
        self.types = [""] * len(cells)

    def _read(self, options: str) -> str:
        fixed = f"auto_detect = false, header = false, encoding = {literal(self.dialect.encoding)}"
        return f"read_csv({one_file(self.path)}, {fixed}, hive_partitioning = false, {options})"

    def _cells(self, number: int | None = None, options: str = "") -> str:
        kinds = (
            f"c{i}: '{'DOUBLE' if i == number else 'VARCHAR'}'" for i in range(len(self.names))
        )
        layout = f"skip = {self._skip}, delim = {literal(self.separator)}"
        quoting = "quote = chr(34), escape = chr(34)"
        return self._read(f"columns = {{{', '.join(kinds)}}}, {layout}, {quoting}{options}")

    def source(self) -> str:
        cells = ", ".join(f"c{i}" for i in range(len(self.names)))
        return f"(FROM {self._cells()} WHERE coalesce({cells}) IS NOT NULL)"

    def located(self, database: Any, error: Exception) -> Exception:
        """Only DuckDB's reader knows line numbers, so it is made to meet the same cell."""
        if cell := _BAD_CELL.search(str(error)):
            options = f", nullstr = {_MISSING_SQL}"
            options += f", decimal_separator = {literal(self.dialect.decimal or '.')}"
            options += f", thousands = {literal(mark)}" if (mark := self.dialect.thousands) else ""
            try:
                query = f"SELECT sum(c{cell[1]}) FROM {self._cells(int(cell[1]), options)}"
                database.execute(query).fetchall()
            except duckdb.Error as again:
                return again
        return error

    def check_header(self, features: list[int]) -> None:
        """A first line of numbers could be a header or a row, unless it plainly counts up."""
        names = [self.names[i] for i in features]
        numbers = [name for name in names if _NUMBER.fullmatch(name)]
        if self.dialect.header is not None or not numbers or set(names) - {*numbers, *MISSING}:
            return
        start = int(names[0]) if names[0].isdecimal() else 0
        if len(names) < 5 or names != [str(start + i) for i in range(len(names))]:
            raise AmbiguousInputError(
                f"{self.path}, line {self.first_line} should name the columns, but holds the "
                f"numbers {', '.join(names[:3])}. Set `header: false` if it is a row of data, "
                "`header: true` if those are the names, or `separator` if it is cut wrongly.",
                {"header": False} if self.first_line == 1 else {},
            )


def _separator_of(lines: list[str], given: str | None) -> tuple[str, int]:
    """The separator that cuts the most lines into one number of cells, and that number."""
    best, most = (given or ",", 1), 0
    for separator in [given] if given else _SEPARATORS:
        widths = Counter(len(cells) for cells in csv.reader(lines, delimiter=separator) if cells)
        width = max(widths, key=lambda width: (widths[width], width), default=1)
        if width > 1 and widths[width] > most:
            best, most = (separator, width), widths[width]
    return best


def explain(path: str, error: Exception, names: list[str]) -> DataError:
    """DuckDB's complaint, with our options as the remedy."""
    text = str(error)
    line = re.search(r"CSV Error on Line: (\d+)", text)
    where = f"{path}, line {line[1]}" if line else path
    if cell := _BAD_CELL.search(text):
        value = cell[2][:60]
        if re.fullmatch(r"(?i)\s*[-+]?\d[\d.,' \xa0\u202f]*(e[-+]?\d+)?\s*", value):
            remedy = 'If that is how numbers are written, set `decimal: ","` or `thousands`.'
        else:
            remedy = (
                "Correct or empty the cell, or leave the column out with `columns`. For a line of "
                "units under the header set `units_rows: 1`, and for lines above it `skip_rows`."
            )
        message = f"{where}, column {names[int(cell[1])]!r}: {value!r} is not a number. {remedy}"
        decimal_comma = re.fullmatch(r"-?(\d+,(\d{1,2}|\d{4,})|0,\d+)", value)
        return AmbiguousInputError(message, {"decimal": ","} if decimal_comma else {})
    if re.search(r"(?m)^Original Line: [ \t]+\r?$", text):
        return DataError(f"{where} holds nothing but spaces. Empty the line, or remove it.")
    if "state machine reached an invalid state" in text:
        return DataError(
            f"{where} seems to mix Windows and Unix line ends, as after rows are appended on "
            "another system. Save it with one kind."
        )
    if counts := re.search(r"Expected Number of Columns: (\d+) Found: (\d+)", text):
        return DataError(
            f"{where} has {'more' if int(counts[2]) > int(counts[1]) else counts[2]} cells where "
            f"the header has {counts[1]}. Correct the line, or set `separator` or `skip_rows`. "
            "If it is the last line, the file may have been cut short."
        )
    if re.search(r"(?i)invalid unicode|encoded|utf-?(8|16)", text.partition("Possible")[0]):
        return DataError(
            f"{where} is not in the expected encoding. Save it as UTF-8, or set `encoding` to "
            "latin-1 or utf-16."
        )
    reasons = [part for part in text.splitlines() if part and not part.startswith("Original")]
    return DataError(f"Cannot read {where}: {' '.join(reasons[:2])[:300]}")
