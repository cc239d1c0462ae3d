"""How the lines of a text table are cut into cells.

Python's reader is the definition. Arrow's is several times as fast, but forgives a quote that is
not closed, so it gets only text in which each quote is closed on its own line.
"""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from kmeans_dask.data.tables.dialects import MISSING, Dialect
from kmeans_dask.defaults import WHITESPACE
from kmeans_dask.errors import DataError

#: Bytes. A longer line is nearly always a quote that is not closed.
LONGEST_LINE = 2**25
#: Later ones lose a tie: where both split every line, the comma is a decimal mark.
_SEPARATORS = ("\t", ";", "|", ",")
NUMBER = re.compile(r"[-+]?(\d[\d.,]*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)
_LINE_END = re.compile(rb"\r\n?|\n")


def cells_in(lines: Iterable[str], separator: str, strict: bool = False) -> Any:
    """A reader of Python's."""
    # Python's own limit is 128 kB, which one cell of text may pass.
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_LINE))
    if separator == WHITESPACE:
        lines = (line.replace("\t", " ").strip() + "\n" for line in lines)
        return csv.reader(lines, delimiter=" ", skipinitialspace=True, strict=strict)
    padding = re.compile(rf'" +(?={re.escape(separator)}|\r|$)')
    is_space = separator == " "
    lines = (padding.sub('"', line) if '" ' in line and not is_space else line for line in lines)
    return csv.reader(lines, delimiter=separator, skipinitialspace=not is_space, strict=strict)


def _widths(lines: list[str], separator: str) -> Counter[int]:
    return Counter(len(cells) for cells in cells_in(filter(str.strip, lines), separator))


def separator_of(lines: list[str], dialect: Dialect) -> tuple[str, int]:
    """The separator that cuts the most lines into one number of cells, and that number."""
    given = dialect.separator
    if given == " " and (len(_widths(lines, " ")) > 1 or len(_widths(lines, WHITESPACE)) == 1):
        given = WHITESPACE  # Otherwise each space counts, and some cells are empty.
    best, most = (given or ",", 1), 0
    for separator in [given] if given else _SEPARATORS:
        widths = _widths(lines, separator)
        width = max(widths, key=lambda width: (widths[width], width), default=1)
        if width > 1 and widths[width] > most:
            best, most = (separator, width), widths[width]
    if not given and dialect.thousands != " " and (spaced := _spaced_width(lines, most)):
        return WHITESPACE, spaced
    return best


def lacks_first_name(line: str, cells: list[str], width: int) -> bool:
    """Whether it is a header as R writes it: quoted, with nothing above the rows' names."""
    return line.startswith('"') and len(cells) == width - 1 > 1


def _spaced_width(lines: list[str], to_beat: int) -> int:
    """The cells in a line, if this is plainly numbers with spaces between them, or else 0."""
    lines = [line for line in lines if line.strip() and not line.startswith("#")]
    rows = list(cells_in(lines, WHITESPACE))
    if 2 * to_beat >= len(rows) or len(rows[0]) < 2:
        return 0
    if lacks_first_name(lines[0], rows[0], len(rows[-1])):
        rows[0].insert(0, "")
    body = [cells for cells in rows[1:] or rows if len(cells) == len(rows[0])]
    numbers = sum(bool(NUMBER.fullmatch(cell)) for cells in body for cell in cells)
    is_one_number = all(re.fullmatch(r"-?\d{1,3}( \d{3})+([.,]\d+)?", " ".join(c)) for c in body)
    is_list = any(line.lstrip()[0] in "[({" for line in lines)
    is_plain = 2 * len(body) >= len(rows) and 2 * numbers >= len(body) * len(rows[0])
    return len(rows[0]) if is_plain and not is_one_number and not is_list else 0


class Cut(NamedTuple):
    columns: dict[int, Any]  #: By place. Those of numbers may still be text.
    tail: bytes  #: The lines whose meaning depends on the text after this.


@dataclass(frozen=True)
class Syntax:
    path: str
    separator: str
    n_columns: int
    dialect: Dialect

    def cut(self, data: bytes, types: dict[int, Any], first_line: int, is_last: bool) -> Cut:
        """The wanted columns of whole lines in UTF-8.

        A row of empty cells counts only if a filled row follows, since spreadsheets end their
        exports with empty rows. So the empty rows at the end go into the tail.
        """
        end = self._end_of_values(data)
        empty_rows = b"" if is_last else data[end:]
        if (columns := self._by_arrow(data[:end], types)) is not None:
            return Cut(columns, empty_rows)
        lines = io.StringIO(data[:end].decode(errors="surrogateescape"), newline="").readlines()
        cells: dict[int, list[str]] = {place: [] for place in types}
        done = len(lines)
        try:
            for _, row in self.rows(lines, first_line):
                for place, column in cells.items():
                    column.append(row[place])
        except _OpenQuoteError as error:
            done = error.lines_before
        tail = "".join(lines[done:]).encode(errors="surrogateescape")
        if tail and (is_last or len(tail) > LONGEST_LINE):
            raise DataError(
                f"{self.path}, line {first_line + done} opens a quote that is not closed. Close "
                "it. If it is the last line, the file may have been cut short."
            )
        columns = {place: pa.array(texts, pa.string()) for place, texts in cells.items()}
        return Cut(columns, tail + empty_rows)

    def _end_of_values(self, data: bytes) -> int:
        """Where the empty rows at the end of some text begin."""
        blanks = b" \t\r\n" + (b"" if self.separator == WHITESPACE else self.separator.encode())
        last = len(data.replace(b'""', b"  ").rstrip(blanks))
        line_end = _LINE_END.search(data, last)
        end = last and (line_end.end() if line_end else len(data))
        # A blank line is an empty row only in a table of one column.
        return end if self.n_columns == 1 or data[end:].strip(b" \r\n") else len(data)

    def rows(self, lines: list[str], first_line: int) -> Iterator[tuple[int, list[str]]]:
        """Each with the number of its first line."""
        reader, before = cells_in(lines, self.separator, strict=True), 0
        try:
            for cells in reader:
                if reader.line_num > before + 1:
                    self._check_quotes(lines[before : reader.line_num], first_line + before)
                if self._is_row(cells or [""]):
                    yield first_line + before, cells or [""]
                elif "".join(cells).strip():
                    raise self._ragged(first_line + before, cells)
                before = reader.line_num
        except csv.Error as error:
            if "end of data" in str(error):
                raise _OpenQuoteError(before) from error
            raise DataError(
                f"{self.path}, line {first_line + before} has a quote that is not closed where its "
                "cell ends. Close it, and double each quote inside a quoted cell."
            ) from error

    def _is_row(self, cells: list[str]) -> bool:
        return len(cells) >= self.n_columns and not "".join(cells[self.n_columns :]).strip()

    def _check_quotes(self, lines: list[str], first_line: int) -> None:
        """Refuse a row of several lines if each end of it is a whole row when quotes are text."""
        separator = None if self.separator == WHITESPACE else self.separator
        ends = lines[0].split(separator), lines[-1].split(separator)
        if self.n_columns == 1 or not all(map(self._is_row, ends)):
            return
        rows = filter(self._is_row, (line.split(separator) for line in lines))
        # Prose holds the other separators often enough, so there the numbers must line up too.
        columns = zip(*rows, strict=False)
        numbers = (sum(bool(NUMBER.fullmatch(cell.strip())) for cell in own) for own in columns)
        if separator in ("\t", "|") or max(numbers) > 1:
            raise DataError(
                f"{self.path}, line {first_line} opens a quote that line "
                f"{first_line + len(lines) - 1} closes, but each of them also reads as a whole "
                "row. If they are rows, remove those quotes, or quote their cells and double them. "
                "If one cell does span these lines, save the table as Parquet."
            )

    def _ragged(self, line: int, cells: list[str]) -> DataError:
        count = "more" if len(cells) > self.n_columns else len(cells)
        remedy = "Correct the line, or set `separator` or `skip_rows`."
        if self.separator == "\t" and "" in cells:
            remedy = f"If doubled tabs hold no empty cell, set `separator: {WHITESPACE}`."
        return DataError(
            f"{self.path}, line {line} has {count} cells where the header has {self.n_columns}. "
            f"{remedy} If it is the last line, the file may have been cut short."
        )

    def _by_arrow(self, data: bytes, types: dict[int, Any]) -> dict[int, Any] | None:
        """None if it cannot be trusted with this text, or fails on it."""
        separator = self.separator
        if not separator.isascii() or (b'"' in data and not _has_regular_quotes(data, separator)):
            return None
        if separator == WHITESPACE:
            lines = (b"\t".join(line.split()) + b"\n" for line in data.splitlines())
            data, separator = b"".join(lines), "\t"
        columns = None if self.dialect.thousands else self._read(data, separator, types)
        return columns or self._read(data, separator, dict.fromkeys(types, pa.string()))

    def _read(self, data: bytes, separator: str, types: dict[int, Any]) -> dict[int, Any] | None:
        names = list(map(str, range(self.n_columns)))
        reading = pa.csv.ReadOptions(
            use_threads=False, block_size=len(data) + 1, column_names=names
        )
        converting = pa.csv.ConvertOptions(
            column_types={names[place]: kind for place, kind in types.items()},
            include_columns=[names[place] for place in types],
            null_values=[*MISSING, *self.dialect.null_values],
            decimal_point=self.dialect.decimal or ".",
        )
        parsing = pa.csv.ParseOptions(delimiter=separator, ignore_empty_lines=self.n_columns > 1)
        try:
            table = pa.csv.read_csv(pa.py_buffer(data), reading, parsing, converting)
        except pa.ArrowInvalid:
            return None
        return dict(zip(types, table.columns, strict=True))


class _OpenQuoteError(Exception):
    def __init__(self, lines_before: int) -> None:
        self.lines_before = lines_before


def _has_regular_quotes(data: bytes, separator: str) -> bool:
    """Whether each cell is quoted whole, within one line, or has no quote."""
    if separator == WHITESPACE:
        return False
    between = rf"\x{ord(separator):02x}\r\n"
    cell = rf'(?:"(?:[^"\r\n]|"")*"|[^"{between}]*)'
    text = pa.array([data], pa.large_binary())
    return pc.match_substring_regex(text, rf"\A(?:{cell}[{between}])*{cell}\z")[0].as_py()
