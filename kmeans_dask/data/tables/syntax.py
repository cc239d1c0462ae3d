"""How the lines of a text table are cut into cells.

Python's reader is the definition. Arrow's is several times as fast, but forgives a quote that is
not closed, so it gets only text whose quotes are regular.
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
#: So far from the end of some text, a quoted cell that goes on past it is sought quickly.
_USUAL_CELL = 2**20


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
    tail: bytes  #: The start of a row that goes on in the text after this.


@dataclass(frozen=True)
class Syntax:
    path: str
    separator: str
    n_columns: int
    dialect: Dialect

    def cut(self, data: bytes, types: dict[int, Any], first_line: int, is_last: bool) -> Cut:
        """The wanted columns of whole lines in UTF-8. A row of empty cells is no row."""
        end = len(data) if is_last else _end_of_rows(data)
        if (columns := self._by_arrow(data[:end], types)) is not None:
            return Cut(columns, data[end:])
        lines = io.StringIO(data.decode(errors="surrogateescape"), newline="").readlines()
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
        return Cut({place: pa.array(texts, pa.string()) for place, texts in cells.items()}, tail)

    def rows(self, lines: list[str], first_line: int) -> Iterator[tuple[int, list[str]]]:
        """Each with the number of its first line."""
        reader, before = cells_in(lines, self.separator, strict=True), 0
        try:
            for cells in reader:
                if "".join(cells).strip():
                    if len(cells) < self.n_columns or "".join(cells[self.n_columns :]).strip():
                        raise self._ragged(first_line + before, cells)
                    yield first_line + before, cells
                before = reader.line_num
        except csv.Error as error:
            if "end of data" in str(error):
                raise _OpenQuoteError(before) from error
            raise DataError(
                f"{self.path}, line {first_line + before} has a quote that is not closed where its "
                "cell ends. Close it, and double each quote inside a quoted cell."
            ) from error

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
            lines = (b"\t".join(line.split()) for line in data.splitlines())
            data, separator = b"\n".join(lines), "\t"
        columns = None if self.dialect.thousands else self._read(data, separator, types)
        if columns is not None and not pc.any(_are_empty(columns)).as_py():
            return columns
        every = self._read(data, separator, dict.fromkeys(range(self.n_columns), pa.string()))
        if every is None:
            return None
        is_row = pc.invert(_are_empty(every))
        return {place: every[place].filter(is_row) for place in types}

    def _read(self, data: bytes, separator: str, types: dict[int, Any]) -> dict[int, Any] | None:
        names = list(map(str, range(self.n_columns)))
        reading = pa.csv.ReadOptions(
            use_threads=False, block_size=len(data) + 1, column_names=names
        )
        converting = pa.csv.ConvertOptions(
            column_types={names[place]: kind for place, kind in types.items()},
            include_columns=[names[place] for place in types],
            null_values=list(MISSING),
            decimal_point=self.dialect.decimal or ".",
        )
        parsing = pa.csv.ParseOptions(delimiter=separator, newlines_in_values=b'"' in data)
        try:
            table = pa.csv.read_csv(pa.py_buffer(data), reading, parsing, converting)
        except pa.ArrowInvalid:
            return None
        return dict(zip(types, table.columns, strict=True))


class _OpenQuoteError(Exception):
    def __init__(self, lines_before: int) -> None:
        self.lines_before = lines_before


def _are_empty(columns: dict[int, Any]) -> Any:
    """Which rows have nothing in any of them."""
    found = None
    for cells in sorted(columns.values(), key=lambda cells: cells.type == pa.string()):
        is_text = cells.type == pa.string()
        empty = pc.equal(pc.ascii_trim_whitespace(cells), "") if is_text else cells.is_null()
        found = empty if found is None else pc.and_(found, empty)
        if not pc.any(found).as_py():
            break
    return found


def _end_of_rows(data: bytes) -> int:
    """The last line's end before which the quotes are paired, if that is near the end."""
    end, n_quotes = len(data), data.count(b'"') if b'"' in data else 0
    while n_quotes % 2 and len(data) - end < _USUAL_CELL:
        start = data.rfind(b"\n", 0, data.rfind(b'"', 0, end)) + 1
        n_quotes, end = n_quotes - data.count(b'"', start, end), start
    return end if len(data) - end < _USUAL_CELL else len(data)


def _has_regular_quotes(data: bytes, separator: str) -> bool:
    """Whether each cell is quoted whole or has no quote."""
    if separator == WHITESPACE:
        return False
    between = rf"\x{ord(separator):02x}\r\n"
    cell = rf'(?:"(?:[^"]|"")*"|[^"{between}]*)'
    text = pa.array([data], pa.large_binary())
    return pc.match_substring_regex(text, rf"\A(?:{cell}[{between}])*{cell}\z")[0].as_py()
