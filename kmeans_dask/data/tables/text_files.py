"""A text table's file: its header, its first rows, and the pieces into which the rest is cut."""

import contextlib
import functools
import io
import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from kmeans_dask.data.stored_files import StoredFile
from kmeans_dask.data.tables.dialects import ENCODING_REMEDY, MISSING, Dialect, clean
from kmeans_dask.data.tables.heads import Head
from kmeans_dask.data.tables.syntax import (
    LONGEST_LINE,
    NUMBER,
    Syntax,
    cells_in,
    lacks_first_name,
    separator_of,
)
from kmeans_dask.defaults import WHITESPACE
from kmeans_dask.errors import AmbiguousInputError, DataError, EmptyInputError
from kmeans_dask.events import Listener
from kmeans_dask.exact.arrays import Array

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
        self.syntax = Syntax(file.name, separator, len(names), dialect)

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
        is_empty = not self._lines(self.dialect.skip_rows or 0, 1, only_filled=True)
        raise (EmptyInputError if is_empty else DataError)(
            f"{self.file.name} has no rows. Check the file, `separator` and `skip_rows`."
        )

    @contextlib.contextmanager
    def _text(self) -> Iterator[Any]:
        with self.file.reading(), _decoding(self.file), self.file.open() as stream:
            if self._compression:
                stream = pa.CompressedInputStream(stream, self._compression)
            yield io.TextIOWrapper(stream, self._encoding, newline="")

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
