"""How the lines of a text table are cut into cells.

Python's reader is the definition. Arrow's is several times as fast, but forgives a quote that is
not closed, so it gets only text in which each quote is closed on its own line.

A text table's file: its header, its first rows, and the pieces into which the rest is cut.
"""

import contextlib
import csv
import functools
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from kmeans_dask.backends.reference.arrays import Array
from kmeans_dask.defaults import WHITESPACE
from kmeans_dask.errors import AmbiguousInputError, DataError, EmptyInputError
from kmeans_dask.events import Listener
from kmeans_dask.io.manifest import StoredFile
from kmeans_dask.io.tables.cells import ENCODING_REMEDY, MISSING, Dialect, clean
from kmeans_dask.io.tables.features import Head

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
    doubles_returns: bool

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


#: Lines in which the separator and the header are sought: far more than any title takes.
_HEAD_LINES = 200
#: Characters after which fewer lines will do for that, and for the sample.
_HEAD_SIZE = 2**22
#: Bytes that a task converts, in about ten times as much memory. Those of a stream travel to it.
PIECE_BYTES, _STREAMED_SHARE = 2**23, 2
#: Bytes in which the end of a line is sought at once.
_LOOK_AHEAD = 2**16
#: No name holds these: UTF-16's zero bytes and swapped mark, or Windows' letters read as Latin-1.
_MISREAD = re.compile("[\0\ufffe\x80-\x9f]")
#: A whole number as it would be written with dots between its thousands.
_DOTTED_THOUSANDS = re.compile(r"-?([1-9]\d{0,2}(\.\d{3})*|0)")
_COMPRESSIONS = {"gz": "gzip", "zst": "zstd", "bz2": "bz2"}
#: So many numbers in order could name the columns, as wavelengths or years do.
_FEWEST_IN_ORDER = 5
#: Numbers that are so many times as large as all those under them are not of the same kind.
_OUT_OF_SCALE = 10
#: A line without values, whichever separator the file has.
_EMPTY_LINE = re.compile(r'([\s,;|\ufeff]|"")*')


class Range(NamedTuple):
    """The lines that begin between two places in a file."""

    file: StoredFile
    start: int
    stop: int
    newline: bytes
    encoding: str

    def read(self) -> bytes:
        """In UTF-8."""
        with self.file.reading(), _decoding(self.file):
            data = self.file.read(self._line_from(self.start), self._line_from(self.stop))
            return data if self.encoding == "utf-8" else data.decode(self.encoding).encode()

    def _line_from(self, place: int) -> int:
        for start in range(place - 1, place + LONGEST_LINE, _LOOK_AHEAD):
            if start < 0 or start >= self.file.size:
                return max(0, min(start, self.file.size))
            if (found := self.file.read(start, start + _LOOK_AHEAD).find(self.newline)) >= 0:
                return start + found + 1
        raise _too_long(self.file)


class Held(NamedTuple):
    """Lines of a file that can only be read from its start."""

    data: bytes

    def read(self) -> bytes:
        return self.data


Piece = Range | Held


def _too_long(file: StoredFile) -> DataError:
    return DataError(f"{file.name} has a line of over {LONGEST_LINE:,} bytes. Is it a text table?")


@contextlib.contextmanager
def _decoding(file: StoredFile) -> Iterator[None]:
    try:
        yield
    except UnicodeError as error:
        raise _misread(file) from error


def _misread(file: StoredFile) -> DataError:
    return DataError(f"{file.name} is not in the expected encoding. {ENCODING_REMEDY}")


class TextFile(Head):
    def __init__(self, file: StoredFile, dialect: Dialect, listener: Listener) -> None:
        self.file, self.dialect, self._encoding = file, dialect, dialect.encoding.lower()
        self._compression = _COMPRESSIONS.get(file.name.lower().rpartition(".")[2])
        first = dialect.skip_rows or 0
        self._doubles_returns = False
        lines = self._lines(first, _HEAD_LINES)
        if "\r\r\n" in re.sub('"[^"]*"', "", "".join(lines)):
            self._doubles_returns = True
            lines = self._lines(first, _HEAD_LINES)
        if _MISREAD.search("".join(lines[:1])):
            raise _misread(file)
        separator, width = separator_of(lines, dialect)
        top, cells, n_lines = self._first_row(lines, separator, width)
        blanks = " \t\r\n" + ("" if separator == WHITESPACE else separator)
        if any(line.strip(blanks) for line in lines[:top]):
            listener.notice(f"{file.name}: the table is taken to begin at line {first + top + 1}.")
        self._top_line, self._newline = first + top + 1, b"\n" if "\n" in "".join(lines) else b"\r"
        is_data, below = dialect.header is False, lines[top + 1 :]
        if separator == WHITESPACE and dialect.header is None and _is_data(cells, below, dialect):
            listener.notice(f"{file.name} starts with numbers, so it is taken to have no header.")
            is_data = True
        names = [f"column{i}" for i in range(len(cells))] if is_data else cells
        super().__init__(file.name, names, [pa.string()] * len(names))
        self.null_values = dialect.null_values
        self._resampled: dict[int, Any] = {}
        self.lines_above = first + top + (0 if is_data else n_lines) + dialect.units_rows
        self.syntax = Syntax(file.name, separator, len(names), dialect, self._doubles_returns)

    def _first_row(
        self, lines: list[str], separator: str, width: int
    ) -> tuple[int, list[str], int]:
        """Its place after any title, its cells, and the lines that they take."""
        may_have_title = self.dialect.skip_rows is None
        most_in_a_title = max(0, min(width - 2, width // 2)) if may_have_title else 0
        for top in range(len(lines)):
            reader = cells_in(lines[top:], separator)
            cells = [clean(cell) for cell in next(reader, [])]
            if separator == WHITESPACE and lines[top].startswith("#"):
                # NumPy writes a header as a comment, just above the numbers.
                cells, below = lines[top].lstrip("#").split(), "".join(lines[top + 1 : top + 2])
                is_header = len(cells) == width and all(map(NUMBER.fullmatch, below.split()))
                if not is_header or self.dialect.header is False:
                    continue
            if separator == WHITESPACE and lacks_first_name(lines[top], cells, width):
                cells.insert(0, "")
            is_title = may_have_title and len(cells) < width
            if sum(map(bool, cells)) > most_in_a_title and not is_title:
                return top, cells, reader.line_num
        is_empty = not self._lines(0, 1, only_filled=True)
        raise (EmptyInputError if is_empty else DataError)(
            f"{self.file.name} has no rows. Check the file, `separator` and `skip_rows`."
        )

    @contextlib.contextmanager
    def _text(self) -> Iterator[Any]:
        with self.file.reading(), _decoding(self.file), self.file.open() as stream:
            if self._compression:
                stream = pa.CompressedInputStream(stream, self._compression)
            yield io.TextIOWrapper(
                stream, self._encoding, newline="\n" if self._doubles_returns else ""
            )

    def _line_of(self, text: Any) -> str:
        if len(line := text.readline(LONGEST_LINE)) == LONGEST_LINE:
            raise _too_long(self.file)
        return line

    def _lines(self, start: int, count: int, only_filled: bool = False) -> list[str]:
        lines, size = [], 0
        with self._text() as text:
            every = iter(functools.partial(self._line_of, text), "")
            wanted: Iterator[str] = itertools.islice(every, start, None)
            if only_filled:
                wanted = itertools.filterfalse(_EMPTY_LINE.fullmatch, wanted)
            for line in itertools.islice(wanted, count):
                lines.append(line.removeprefix("\ufeff"))
                if (size := size + len(line)) > _HEAD_SIZE and len(lines) > _FEWEST_IN_ORDER:
                    break
        return lines

    @functools.cached_property
    def first_rows(self) -> list[list[str]]:
        """Those that are ragged are refused later, with their line."""
        lines = self._lines(self.lines_above, self.sample_rows, only_filled=True)
        return [row for row in cells_in(lines, self.syntax.separator) if "".join(row).strip()]

    def sample(self, i: int) -> Any:
        if i in self._resampled:
            return self._resampled[i]
        return pa.array([cells[i] for cells in self.first_rows if i < len(cells)], pa.string())

    def resample(self, name: str, sample: list[str | None]) -> list[str]:
        """Judge a column by a sample from further on in the table. It returns the new `cells`."""
        i = self.place_of(name)
        self._resampled[i] = pa.array(sample, pa.string())
        self._cells.pop(i, None)
        return self.cells(i)

    def pieces(self) -> Iterator[Piece]:
        """Of all that is under the header."""
        size, is_wide = self.file.size, self._encoding.startswith("utf-16")
        with self._text() as text:
            above = "".join(self._line_of(text) for _ in range(self.lines_above))
            if self._compression or is_wide or size <= PIECE_BYTES or self.file.is_on_the_web:
                while lines := text.read(PIECE_BYTES // _STREAMED_SHARE) + self._line_of(text):
                    yield Held(lines.removeprefix("\ufeff").encode())
                return
        for start in range(len(above.encode(self._encoding)), size, PIECE_BYTES):
            yield Range(self.file, start, start + PIECE_BYTES, self._newline, self._encoding)

    def check_lone_header(self, features: Iterable[str]) -> None:
        """Raise unless the last line of a file without rows is a header that names the features."""
        if absent := [name for name in features if clean(name) not in self.places]:
            raise DataError(
                f"{self.path} has no rows, and line {self._top_line} is not a header with the "
                f"column {absent[0]!r}: it holds {str(self.names)[:200]}. Correct or remove the "
                f"file.{self.dialect.encoding_hint}"
            )

    def check_features(self, features: list[int]) -> None:
        self._check_header(features)
        if self.syntax.separator != ";" or self.dialect.decimal or self.dialect.thousands:
            return
        for i in features:
            dotted = [cell for cell in self.cells(i) if "." in cell]
            if dotted and all(map(_DOTTED_THOUSANDS.fullmatch, self.cells(i))):
                raise DataError(
                    f"{self.path}, column {self.names[i]!r}: the dot in {dotted[0]!r} could mark "
                    'decimals or thousands. Set `decimal: "."`, or `decimal: ","` with '
                    '`thousands: "."`.'
                )

    def _check_header(self, features: list[int]) -> None:
        """A first line of numbers could be a header or a row, unless it is plainly a header."""
        names = [self.names[i] for i in features]
        if self.dialect.header is not None or not _are_numbers(names, self.dialect):
            return
        rows = [[row[i] for i in features] for row in self.first_rows if row[max(features) :]]
        signs = _signs_of_header(names, rows)
        start = int(names[0]) if names[0].isdecimal() else 0
        counts_up = names == [str(start + i) for i in range(len(names))]
        if all(signs) or (counts_up and len(names) >= _FEWEST_IN_ORDER):
            return
        raise AmbiguousInputError(
            f"{self.path}, line {self._top_line} should name the columns, but holds the "
            f"numbers {', '.join(names[:3])}. Set `header: false` if it is a row of data, "
            "`header: true` if those are the names, or `separator` if it is cut wrongly.",
            {"header": any(signs)} if self._top_line == 1 or any(signs) else {},
        )


def _are_numbers(cells: list[str], dialect: Dialect) -> bool:
    given = set(cells) - {*MISSING, *dialect.null_values}
    return bool(given) and all(map(NUMBER.fullmatch, given))


def _is_data(cells: list[str], below: list[str], dialect: Dialect) -> bool:
    """Whether a first line is numbers, with no sign that they are the columns' names."""
    rows = [row for row in map(str.split, below) if len(row) == len(cells)]
    is_missing = set(cells) <= set(MISSING)
    return is_missing or (_are_numbers(cells, dialect) and not any(_signs_of_header(cells, rows)))


def _signs_of_header(names: list[str], rows: list[list[str]]) -> tuple[bool, bool]:
    """Whether a first line of numbers differs from the rows under it: in pattern, and in size.

    Years and wavelengths are in order, and often evenly spaced.
    """
    header, body = _as_floats(names), [_as_floats(row) for row in rows[:_HEAD_LINES]]
    if not body or not _is_in_order(header):
        return False, False
    is_evenly_spaced = _is_evenly_spaced(header) and not any(map(_is_evenly_spaced, body))
    is_sorted = len(names) >= _FEWEST_IN_ORDER and not _is_in_order(body[0])
    largest = np.nan_to_num(np.abs(body)).max()
    return is_evenly_spaced or is_sorted, bool(np.abs(header).min() > _OUT_OF_SCALE * largest > 0)


def _as_floats(cells: list[str]) -> Array:
    from pandas import to_numeric

    return to_numeric([cell.replace(",", ".") for cell in cells], errors="coerce").astype(float)


def _is_in_order(values: Array) -> bool:
    return bool((values[1:] > values[:-1]).all() or (values[1:] < values[:-1]).all())


def _is_evenly_spaced(values: Array) -> bool:
    return len(values) > 2 and _is_in_order(values) and np.allclose(np.diff(values, 2), 0)
