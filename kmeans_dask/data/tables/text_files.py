"""A CSV file as a query."""

import csv
import itertools
import re
import shutil
from collections import Counter
from collections.abc import Iterator
from gzip import BadGzipFile
from pathlib import Path

import duckdb

from kmeans_dask.data.tables.complaints import BAD_CELL, ENCODING_REMEDY
from kmeans_dask.data.tables.database import BAND_COLUMNS, Database, literal, one_file
from kmeans_dask.data.tables.files import MISSING, MISSING_SQL, Dialect, Table, clean
from kmeans_dask.errors import AmbiguousInputError, DataError
from kmeans_dask.events import Listener
from kmeans_dask.locations import filesystem

#: Later ones lose a tie: where both split every line, the comma is a decimal mark.
_SEPARATORS = ("\t", ";", "|", ",")
#: Lines in which the separator and the header are sought: far more than any title takes.
_HEAD_LINES = 200
_NUMBER = re.compile(r"[-+]?(\d[\d.,]*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)
#: DuckDB reads no other without an extension, which it would have to download.
_DUCKDB_ENCODINGS = ("utf-8", "utf-16", "latin-1")
#: No name holds these: UTF-16's zero bytes, or its byte-order mark the wrong way round.
_MISREAD = re.compile("[\0\ufffe]")
_COMPRESSIONS = {"gz": "gzip", "zst": "zstd"}


class CsvTable(Table):
    """DuckDB's own sniffer is not used: it takes a ragged row for the end of a long title."""

    def __init__(self, database: Database, path: str, dialect: Dialect, listener: Listener) -> None:
        self.path, self.dialect, first = path, dialect, dialect.skip_rows or 0
        self._file, self._encoding = path, dialect.encoding.lower()
        if self._encoding not in _DUCKDB_ENCODINGS:
            self._file, self._encoding = _as_utf8(path, self._encoding, database.folder), "utf-8"
        self._longest_line = database.longest_line
        # Python's own limit is 128 kB, which one line of a wide table passes.
        csv.field_size_limit(max(csv.field_size_limit(), self._longest_line))
        lines = list(self._lines(database, f"LIMIT {first + _HEAD_LINES}"))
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
        if _MISREAD.search("".join(cells)):
            raise DataError(f"{path} is not in the expected encoding. {ENCODING_REMEDY}")
        if any(line.strip(f"{self.separator} ") for line in lines[first:top]):
            listener.notice(f"{path}: the header is taken to be line {top + 1}.")
        self.first_line = top + 1
        if dialect.header is False:
            self.names = [f"column{i}" for i in range(len(cells))]
            self._skip = top + dialect.units_rows
        else:
            self.names, self._skip = cells, top + reader.line_num + dialect.units_rows
        self.types = [""] * len(cells)
        database.expect_columns(len(cells))
        self._may_have_empty_rows = len(cells) <= BAND_COLUMNS or self._has_empty_start(database)

    def _has_empty_start(self, database: Database) -> bool:
        """If no row does, a band need not look at all columns, which takes three times as long."""
        query = f"SELECT 1 FROM {self._cells()} WHERE coalesce(c0, c1, c2) IS NULL LIMIT 1"
        return bool(database.execute(query).fetchall())

    def _read(self, options: str) -> str:
        fixed = "auto_detect = false, header = false, hive_partitioning = false"
        sizes = f"max_line_size = {self._longest_line}, buffer_size = {self._longest_line}"
        encoding = f"encoding = {literal(self._encoding)}"
        return f"read_csv({one_file(self._file)}, {fixed}, {sizes}, {encoding}, {options})"

    def _lines(self, database: Database, limit: str = "") -> Iterator[str]:
        uncut = "delim = chr(31), quote = '', escape = '', strict_mode = false"
        lines = self._read(f"columns = {{line: 'VARCHAR'}}, {uncut}")
        result = database.execute(f"FROM {lines} {limit}")
        for (line,) in iter(result.fetchone, None):
            yield line or ""

    def _cells(self, number: int | None = None, options: str = "") -> str:
        kinds = (
            f"c{i}: '{'DOUBLE' if i == number else 'VARCHAR'}'" for i in range(len(self.names))
        )
        layout = f"skip = {self._skip}, delim = {literal(self.separator)}"
        quoting = "quote = chr(34), escape = chr(34)"
        return self._read(f"columns = {{{', '.join(kinds)}}}, {layout}, {quoting}{options}")

    def source(self) -> str:
        if not self._may_have_empty_rows:
            return self._cells()
        cells = ", ".join(f"c{i}" for i in range(len(self.names)))
        return f"(FROM {self._cells()} WHERE coalesce({cells}) IS NOT NULL)"

    def place(self, database: Database, row: int) -> str:
        """Blank lines are no rows, and a quoted cell may span lines, so the file is read again."""
        lines = itertools.islice(self._lines(database), self._skip, None)
        reader = csv.reader(lines, delimiter=self.separator, skipinitialspace=True)
        lines_before, rows_before = 0, 0
        for cells in reader:
            if any(cells) and rows_before == row:
                return f"{self.path}, line {self._skip + lines_before + 1}"
            lines_before, rows_before = reader.line_num, rows_before + any(cells)
        return super().place(database, row)

    def located(self, database: Database, error: Exception) -> Exception:
        """Only DuckDB's reader knows line numbers, so it is made to meet the same cell."""
        if cell := BAD_CELL.search(str(error)):
            options = f", nullstr = {MISSING_SQL}"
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


def _as_utf8(path: str, encoding: str, folder: str) -> str:
    """A copy in that folder, which replaces the one before."""
    (fs, inside), copy = filesystem(path), f"{folder}/utf-8.csv"
    compression = _COMPRESSIONS.get(path.lower().rpartition(".")[2])
    try:
        with (
            fs.open(inside, "r", compression=compression, encoding=encoding, newline="") as text,
            Path(copy).open("w", encoding="utf-8", newline="") as target,
        ):
            shutil.copyfileobj(text, target)
    except (ValueError, EOFError, KeyError, BadGzipFile) as error:
        raise DataError(f"Cannot read {path} as {encoding}: {error}. {ENCODING_REMEDY}") from error
    return copy
