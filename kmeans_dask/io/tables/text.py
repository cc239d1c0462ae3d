"""Reading CSV and other text tables: finding the header, cutting a file into pieces, parsing rows.

Two libraries do the parsing. Arrow's reader converts ordinary text. It accepts a quote that is
never closed, and it cannot give the line of an error. So text with unusual quotes or uneven rows
goes to the strict `csv` module of Python, which is several times slower and defines the result.

The separator and the header are found here, because Arrow has no sniffer, and DuckDB's reads a
file with one uneven row as a single column and does not know columns that are aligned by spaces.
"""

import contextlib
import csv
import functools
import io
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow.csv import ConvertOptions, ParseOptions, ReadOptions, read_csv

from kmeans_dask.backends.reference.arrays import Array
from kmeans_dask.defaults import WHITESPACE
from kmeans_dask.errors import AmbiguousInputError, DataError, EmptyInputError
from kmeans_dask.events import Listener
from kmeans_dask.io.manifest import StoredFile
from kmeans_dask.io.tables.cells import ENCODING_REMEDY, MISSING, Dialect, clean
from kmeans_dask.io.tables.features import TableSample

#: Bytes of text that one task converts. The task takes about ten times as much memory.
PIECE_BYTES = 2**23
#: The most bytes in one row. A longer row is nearly always caused by a quote that is not closed.
_LONGEST_LINE = 2**25
#: Bytes that are read at once in the search for the end of a line.
_LOOK_AHEAD = 2**16
#: Lines in which the separator and the header are sought. This is far more than any title takes.
_HEAD_LINES = 200
#: Characters after which the header search and the sample stop early, if lines are very long.
_HEAD_SIZE = 2**22
#: This many numbers in sorted order could be column names, such as wavelengths or years.
_FEWEST_IN_ORDER = 5
#: Numbers that are this many times as large as all the values under them are probably names.
_OUT_OF_SCALE = 10

#: Earlier separators win a tie. If ";" and "," both split every line, the comma is a decimal mark.
_SEPARATORS = ("\t", ";", "|", ",")
COMPRESSIONS = {"gz": "gzip", "zst": "zstd", "bz2": "bz2"}
_NUMBER = re.compile(r"[-+]?(\d[\d.,]*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)
#: A whole number that may have dots between its thousands, such as 1.300.
_DOTTED_THOUSANDS = re.compile(r"-?([1-9]\d{0,2}(\.\d{3})*|0)")
_LINE_END = re.compile(rb"\r\n?|\n")
#: A line without values, whichever separator the file has.
_EMPTY_LINE = re.compile(r'([\s,;|\ufeff]|"")*')
#: Characters that no column name holds. A wrong `encoding` can produce them without any error:
#: UTF-16's zero bytes, its byte-order mark when swapped, and Windows' letters read as Latin-1.
_MISREAD = re.compile("[\0\ufffe\x80-\x9f]")

#: A function that returns some whole lines of a text file, in UTF-8. It can be sent to a worker.
Piece = Callable[[], bytes]


@dataclass(frozen=True)
class RowParser:
    """The parser for the lines under the header of one text file. It can be sent to a worker."""

    path: str
    separator: str
    n_columns: int
    dialect: Dialect
    #: Whether lines end in CR CR LF, as when a program on Windows translates CR LF once more.
    doubles_returns: bool

    def parse(
        self, data: bytes, types: dict[int, Any], first_line: int, is_last: bool
    ) -> tuple[dict[int, Any], bytes]:
        """Parse whole lines of UTF-8. Return the wanted columns, and the lines left unparsed.

        `types` gives the Arrow type of each wanted column, by its position. A column of numbers may
        still be returned as text. `first_line` is the line number of `data` in its file, and
        `is_last` says that no more text follows.

        Lines stay unparsed if their meaning depends on the text that follows: a row with an open
        quote, and empty rows at the end. The caller puts them before the next piece. Empty rows
        count only if a filled row follows them, because spreadsheets end their exports with empty
        rows.
        """
        end = self._end_of_values(data)
        empty_rows = b"" if is_last else data[end:]
        if (columns := self._parse_with_arrow(data[:end], types)) is not None:
            return columns, empty_rows
        cells, open_row = {position: list[str]() for position in types}, b""
        for line, row in self.rows(data[:end], first_line):
            if row is not None:
                for position, column in cells.items():
                    column.append(row[position])
                continue
            open_row = b"".join(data[:end].splitlines(keepends=True)[line - first_line :])
            if is_last or len(open_row) > _LONGEST_LINE:
                raise DataError(
                    f"{self.path}, line {line} opens a quote that is not closed. Close it. If it "
                    "is the last line, the file may have been cut short."
                )
        columns = {position: pa.array(texts, pa.string()) for position, texts in cells.items()}
        return columns, open_row + empty_rows

    def _end_of_values(self, data: bytes) -> int:
        """Return the offset at which the empty rows at the end of `data` begin."""
        blanks = b" \t\r\n" + (b"" if self.separator == WHITESPACE else self.separator.encode())
        # "" is an empty cell too. Replacing it is slow, so that is done only near the end.
        last = len(data.rstrip(blanks + b'"'))
        last += len(data[last:].replace(b'""', b"  ").rstrip(blanks))
        line_end = _LINE_END.search(data, last)
        end = last and (line_end.end() if line_end else len(data))
        # A blank line is an empty row only in a table of one column.
        return end if self.n_columns == 1 or data[end:].strip(b" \r\n") else len(data)

    def _parse_with_arrow(self, data: bytes, types: dict[int, Any]) -> dict[int, Any] | None:
        """Parse lines with Arrow's CSV reader. Return None if it fails or might misread them.

        `types` gives the Arrow type of each wanted column by its position, and the result has the
        same keys. If a cell does not fit its type, all the columns are returned as text.
        """
        separator = self.separator
        if not separator.isascii() or (b'"' in data and not _has_simple_quotes(data, separator)):
            return None
        if separator == WHITESPACE:
            lines = (b"\t".join(line.split()) + b"\n" for line in data.splitlines())
            data, separator = b"".join(lines), "\t"
        names = list(map(str, range(self.n_columns)))
        reading = ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=names)
        parsing = ParseOptions(delimiter=separator, ignore_empty_lines=self.n_columns > 1)
        # Arrow knows no thousands marks, and does not say which cell is not a number. In both
        # cases the columns are read as text, which `cells.as_numbers` converts.
        as_text = dict.fromkeys(types, pa.string())
        for tried in [as_text] if self.dialect.thousands else [types, as_text]:
            converting = ConvertOptions(
                check_utf8=False,  # Each `Piece` has been decoded already.
                column_types={names[position]: kind for position, kind in tried.items()},
                include_columns=[names[position] for position in tried],
                null_values=[*MISSING, *self.dialect.null_values],
                decimal_point=self.dialect.decimal or ".",
            )
            with contextlib.suppress(pa.ArrowInvalid):
                table = read_csv(pa.py_buffer(data), reading, parsing, converting)
                return dict(zip(types, table.columns, strict=True))
        return None

    def rows(self, data: bytes, first_line: int) -> Iterator[tuple[int, list[str] | None]]:
        """Parse UTF-8 strictly. Yield the line number at which each row begins, and its cells.

        If the lines end inside a quoted cell, the last row has None for its cells.
        """
        lines = io.StringIO(data.decode(), newline="").readlines()  # They end in LF, CR or CR LF.
        reader, n_read = _csv_reader(lines, self.separator, strict=True), 0
        try:
            for cells in reader:
                if reader.line_num > n_read + 1:
                    self._check_stray_quotes(lines[n_read : reader.line_num], first_line + n_read)
                if self._is_row(cells or [""]):
                    yield first_line + n_read, cells or [""]
                elif "".join(cells).strip():
                    raise self._uneven_row_error(first_line + n_read, cells)
                n_read = reader.line_num
        except csv.Error as error:
            if "end of data" not in str(error):
                raise DataError(
                    f"{self.path}, line {first_line + n_read} has a quote that is not closed where "
                    "its cell ends. Close it, and double each quote inside a quoted cell."
                ) from error
            yield first_line + n_read, None

    def _is_row(self, cells: list[str]) -> bool:
        """Return whether there is a cell for each column, and any further cells are empty."""
        return len(cells) >= self.n_columns and not "".join(cells[self.n_columns :]).strip()

    def _check_stray_quotes(self, lines: list[str], first_line: int) -> None:
        """Raise if a row of several lines is probably several rows between two stray quotes.

        The sign is that its first and last lines are whole rows if quotes count as plain text.
        """
        separator = None if self.separator == WHITESPACE else self.separator
        ends = lines[0].split(separator), lines[-1].split(separator)
        if self.n_columns == 1 or not all(map(self._is_row, ends)):
            return
        # Prose often holds commas, semicolons and spaces. With those separators, the lines must
        # also have numbers in the same column.
        rows = filter(self._is_row, (line.split(separator) for line in lines))
        columns = zip(*rows, strict=False)
        numbers = (sum(bool(_NUMBER.fullmatch(cell.strip())) for cell in own) for own in columns)
        if separator in ("\t", "|") or max(numbers) > 1:
            raise DataError(
                f"{self.path}, line {first_line} opens a quote that line "
                f"{first_line + len(lines) - 1} closes, but each of them also reads as a whole "
                "row. If they are rows, remove those quotes, or quote their cells and double them. "
                "If one cell does span these lines, save the table as Parquet."
            )

    def _uneven_row_error(self, line: int, cells: list[str]) -> DataError:
        count = "more" if len(cells) > self.n_columns else len(cells)
        remedy = "Correct the line, or set `separator` or `skip_rows`."
        if self.separator == "\t" and "" in cells:
            remedy = f"If doubled tabs hold no empty cell, set `separator: {WHITESPACE}`."
        return DataError(
            f"{self.path}, line {line} has {count} cells where the header has {self.n_columns}. "
            f"{remedy} If it is the last line, the file may have been cut short."
        )


def _csv_reader(lines: Iterable[str], separator: str, strict: bool = False) -> Any:
    """Return a `csv.reader` over the lines that also allows spaces around quoted cells."""
    # Python's own limit is 128 kB, and one cell of text may be longer.
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_LINE))
    if separator == WHITESPACE:
        lines = (line.replace("\t", " ").strip() + "\n" for line in lines)
        return csv.reader(lines, delimiter=" ", skipinitialspace=True, strict=strict)
    padding = re.compile(rf'" +(?={re.escape(separator)}|\r|$)')
    is_space = separator == " "
    lines = (padding.sub('"', line) if '" ' in line and not is_space else line for line in lines)
    return csv.reader(lines, delimiter=separator, skipinitialspace=not is_space, strict=strict)


def _has_simple_quotes(data: bytes, separator: str) -> bool:
    """Return whether each cell either has no quote, or is quoted whole and within one line."""
    if separator == WHITESPACE:
        return False
    between = rf"\x{ord(separator):02x}\r\n"
    cell = rf'(?:"(?:[^"\r\n]|"")*"|[^"{between}]*)'
    text = pa.array([data], pa.large_binary())
    return pc.match_substring_regex(text, rf"\A(?:{cell}[{between}])*{cell}\z")[0].as_py()


class TextFile(TableSample):
    """One file of a text table. Creating it reads its first lines, to find separator and header.

    A blank file raises `EmptyInputError`.
    """

    def __init__(self, file: StoredFile, dialect: Dialect, listener: Listener) -> None:
        self._file, self._dialect, self._encoding = file, dialect, dialect.encoding.lower()
        self._compression = COMPRESSIONS.get(file.name.lower().rpartition(".")[2])
        self._doubles_returns, n_skipped = False, dialect.skip_rows or 0
        lines = self._lines(n_skipped, _HEAD_LINES)
        if "\r\r\n" in re.sub('"[^"]*"', "", "".join(lines)):
            self._doubles_returns = True
            lines = self._lines(n_skipped, _HEAD_LINES)
        if _MISREAD.search("".join(lines[:1])):
            raise _encoding_error(file)
        self._newline = b"\n" if "\n" in "".join(lines) else b"\r"

        separator, width = _find_separator(lines, dialect)
        top, cells, n_header_lines = self._top_row(lines, separator, width)
        self._top_line = n_skipped + top + 1
        blanks = " \t\r\n" + ("" if separator == WHITESPACE else separator)
        if any(line.strip(blanks) for line in lines[:top]):
            listener.notice(f"{file.name}: the table is taken to begin at line {self._top_line}.")

        is_data, below = dialect.header is False, lines[top + 1 :]
        if separator == WHITESPACE and dialect.header is None and _is_data(cells, below, dialect):
            listener.notice(f"{file.name} starts with numbers, so it is taken to have no header.")
            is_data = True
        names = [f"column{i}" for i in range(len(cells))] if is_data else cells
        super().__init__(file.name, names, [pa.string()] * len(names), dialect.null_values)
        #: The number of lines before the first row of data.
        self.lines_above = n_skipped + top + (0 if is_data else n_header_lines) + dialect.units_rows
        self.parser = RowParser(file.name, separator, len(names), dialect, self._doubles_returns)

    def _top_row(self, lines: list[str], separator: str, width: int) -> tuple[int, list[str], int]:
        """Find the header, or the first row of data if there is none, below any title lines.

        Return its index in `lines`, its cells, and the number of lines that it spans. `width` is
        the table's number of columns. Unless `skip_rows` is set, a line is a title if it has fewer
        cells than that, or if few of its cells are filled.
        """
        may_have_title = self._dialect.skip_rows is None
        most_in_a_title = max(0, min(width - 2, width // 2)) if may_have_title else 0
        for top in range(len(lines)):
            reader = _csv_reader(lines[top:], separator)
            cells = [clean(cell) for cell in next(reader, [])]
            if separator == WHITESPACE and lines[top].startswith("#"):
                # NumPy writes a header as a comment, just above the numbers.
                cells, below = lines[top].lstrip("#").split(), "".join(lines[top + 1 : top + 2])
                is_header = len(cells) == width and all(map(_NUMBER.fullmatch, below.split()))
                if not is_header or self._dialect.header is False:
                    continue
            if separator == WHITESPACE and _is_r_header(lines[top], cells, width):
                cells.insert(0, "")
            is_title = may_have_title and len(cells) < width
            if sum(map(bool, cells)) > most_in_a_title and not is_title:
                return top, cells, reader.line_num
        is_blank = not self._lines(0, 1, only_filled=True)
        raise (EmptyInputError if is_blank else DataError)(
            f"{self._file.name} has no rows. Check the file, `separator` and `skip_rows`."
        )

    @contextlib.contextmanager
    def _open(self) -> Iterator[Any]:
        """Yield the file as a stream of text, decompressed and with its line ends unchanged."""
        with _reading_text(self._file), self._file.open() as stream:
            if self._compression:
                stream = pa.CompressedInputStream(stream, self._compression)
            newline = "\n" if self._doubles_returns else ""
            yield io.TextIOWrapper(stream, self._encoding, newline=newline)

    def _read_line(self, text: Any) -> str:
        if len(line := text.readline(_LONGEST_LINE)) == _LONGEST_LINE:
            raise _long_line_error(self._file)
        return line

    def _lines(self, start: int, count: int, only_filled: bool = False) -> list[str]:
        """Return up to `count` lines from the index `start` on, or fewer if they are very long.

        If `only_filled` is True, lines without any value are skipped and not counted.
        """
        lines, size = [], 0
        with self._open() as text:
            every = iter(functools.partial(self._read_line, text), "")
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
        """The cells of the file's first rows of data. Uneven rows are refused later, not here."""
        lines = self._lines(self.lines_above, self.sample_rows, only_filled=True)
        return [row for row in _csv_reader(lines, self.parser.separator) if "".join(row).strip()]

    def sample(self, i: int) -> Any:
        if i in self._samples:
            return self._samples[i]
        return pa.array([cells[i] for cells in self.first_rows if i < len(cells)], pa.string())

    def replace_sample(self, name: str, sample: list[str | None]) -> list[str]:
        """Replace the sample of the column `name`, which is used to judge what the column holds.

        Return the new sample as short strings, without the cells that seem to be missing.
        """
        i = self.position_of(name)
        self._samples[i] = pa.array(sample, pa.string())
        self._values.pop(i, None)
        return self.values(i)

    def pieces(self) -> Iterator[Piece]:
        """Yield the text under the header, in pieces of whole lines.

        Workers read byte ranges of a large file themselves. A file that can only be read from its
        start is read here, and its pieces are half as large, because they are sent to the workers.
        """
        file, is_utf16 = self._file, self._encoding.startswith("utf-16")
        with self._open() as text:
            above = "".join(self._read_line(text) for _ in range(self.lines_above))
            if self._compression or is_utf16 or file.size <= PIECE_BYTES or file.is_on_the_web:
                while lines := text.read(PIECE_BYTES // 2) + self._read_line(text):
                    yield functools.partial(bytes, lines.removeprefix("\ufeff").encode())
                return
        read = functools.partial(_read_byte_range, file, self._newline, self._encoding)
        for start in range(len(above.encode(self._encoding)), file.size, PIECE_BYTES):
            yield functools.partial(read, slice(start, start + PIECE_BYTES))

    def check_lone_header(self, features: Iterable[str]) -> None:
        """Check a file that has no rows of data: raise unless its header names all the `features`.

        A file with only a header is harmless. But if the header lacks a feature column, it may be a
        row of data or misread text, which would be lost silently.
        """
        if absent := [name for name in features if clean(name) not in self.positions]:
            raise DataError(
                f"{self.path} has no rows, and line {self._top_line} is not a header with the "
                f"column {absent[0]!r}: it holds {str(self.names)[:200]}. Correct or remove the "
                f"file.{self._dialect.encoding_hint}"
            )

    def check_features(self, features: list[int]) -> None:
        """Raise if the header may be a row of data, or if a dot in a number may mark thousands.

        `features` holds the positions of the feature columns. Dots are in doubt only if the
        separator is ";" and neither `decimal` nor `thousands` is set.
        """
        self._check_header(features)
        if self.parser.separator != ";" or self._dialect.decimal or self._dialect.thousands:
            return
        for i in features:
            dotted = [value for value in self.values(i) if "." in value]
            if dotted and all(map(_DOTTED_THOUSANDS.fullmatch, self.values(i))):
                raise DataError(
                    f"{self.path}, column {self.names[i]!r}: the dot in {dotted[0]!r} could mark "
                    'decimals or thousands. Set `decimal: "."`, or `decimal: ","` with '
                    '`thousands: "."`.'
                )

    def _check_header(self, features: list[int]) -> None:
        """Raise if the header may be a row of data, because the feature columns' names are numbers.

        `features` holds those columns' positions. It does not raise if `header` is set, or if the
        numbers are plainly names, such as a run of consecutive years.
        """
        names = [self.names[i] for i in features]
        if self._dialect.header is not None or not _are_numbers(names, self._dialect):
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


def _read_byte_range(file: StoredFile, newline: bytes, encoding: str, span: slice) -> bytes:
    """Return the whole lines of a text file whose first byte lies in the range `span`.

    The last line is read to its end, even past that range, so adjacent ranges give each line
    exactly once. `newline` is the byte that ends a line. The text is decoded from `encoding`, and
    returned as UTF-8.
    """

    def next_line_start(offset: int) -> int:
        for at in range(offset - 1, offset + _LONGEST_LINE, _LOOK_AHEAD):
            if at < 0 or at >= file.size:
                return max(0, min(at, file.size))
            if (found := file.read(at, at + _LOOK_AHEAD).find(newline)) >= 0:
                return at + found + 1
        raise _long_line_error(file)

    with _reading_text(file):
        lines = file.read(next_line_start(span.start), next_line_start(span.stop))
        return lines.decode(encoding).encode()


@contextlib.contextmanager
def _reading_text(file: StoredFile) -> Iterator[None]:
    """Turn errors in reading or decoding a file into a `DataError` that names the file."""
    with file.reading():
        try:
            yield
        except UnicodeError as error:
            raise _encoding_error(file) from error


def _encoding_error(file: StoredFile) -> DataError:
    return DataError(f"{file.name} is not in the expected encoding. {ENCODING_REMEDY}")


def _long_line_error(file: StoredFile) -> DataError:
    return DataError(f"{file.name} has a line of over {_LONGEST_LINE:,} bytes. Is it a text table?")


def _find_separator(lines: list[str], dialect: Dialect) -> tuple[str, int]:
    """Return the separator of a text table's first lines, and the number of columns that it gives.

    It is the one that `dialect` sets, or else the one that splits the most lines into equally many
    cells.
    """

    def widths(separator: str) -> Counter[int]:
        return Counter(map(len, _csv_reader(filter(str.strip, lines), separator)))

    given = dialect.separator
    # A given space means any run of spaces, unless only single spaces give rows of one width.
    if given == " " and (len(widths(" ")) > 1 or len(widths(WHITESPACE)) == 1):
        given = WHITESPACE
    best, most_lines = (given or ",", 1), 0
    for separator in [given] if given else _SEPARATORS:
        n_lines, width = max(((n, width) for width, n in widths(separator).items()), default=(0, 1))
        if width > 1 and n_lines > most_lines:
            best, most_lines = (separator, width), n_lines
    if not given and dialect.thousands != " " and (width := _spaced_width(lines, most_lines)):
        return WHITESPACE, width
    return best


def _spaced_width(lines: list[str], n_lines_to_beat: int) -> int:
    """Return the number of columns if the lines are plainly numbers between spaces, or else 0.

    `n_lines_to_beat` is the number of lines that the best other separator splits evenly.
    """
    lines = [line for line in lines if line.strip() and not line.startswith("#")]
    rows = list(_csv_reader(lines, WHITESPACE))
    if 2 * n_lines_to_beat >= len(rows) or len(rows[0]) < 2:
        return 0
    if _is_r_header(lines[0], rows[0], len(rows[-1])):
        rows[0].insert(0, "")
    body = [cells for cells in rows[1:] or rows if len(cells) == len(rows[0])]
    n_numbers = sum(bool(_NUMBER.fullmatch(cell)) for cells in body for cell in cells)
    is_one_number = all(re.fullmatch(r"-?\d{1,3}( \d{3})+([.,]\d+)?", " ".join(c)) for c in body)
    is_vector = any(line.lstrip()[0] in "[({" for line in lines)
    is_plain = 2 * len(body) >= len(rows) and 2 * n_numbers >= len(body) * len(rows[0])
    return len(rows[0]) if is_plain and not is_one_number and not is_vector else 0


def _is_r_header(line: str, cells: list[str], width: int) -> bool:
    """Return whether a line is a header as R writes it: quoted, with no name for column 0.

    `cells` are the line's cells, and `width` is the number of cells in a row of data.
    """
    return line.startswith('"') and len(cells) == width - 1 > 1


def _are_numbers(cells: list[str], dialect: Dialect) -> bool:
    """Return whether some of the cells are numbers, and all the others are missing values."""
    given = set(cells) - {*MISSING, *dialect.null_values}
    return bool(given) and all(map(_NUMBER.fullmatch, given))


def _is_data(cells: list[str], below: list[str], dialect: Dialect) -> bool:
    """Return whether a file's top row is numbers, with no sign that they are column names.

    `cells` is that row, and `below` holds the lines under it, whose cells are separated by
    whitespace. A row of only missing values is data too.
    """
    rows = [row for row in map(str.split, below) if len(row) == len(cells)]
    is_missing = set(cells) <= set(MISSING)
    return is_missing or (_are_numbers(cells, dialect) and not any(_signs_of_header(cells, rows)))


def _signs_of_header(names: list[str], rows: list[list[str]]) -> tuple[bool, bool]:
    """Return two signs that a top row of numbers (`names`) is a header for the `rows` under it.

    The first is that it is evenly spaced, or sorted, while the rows are not. The second is that its
    numbers are far larger than theirs. Both are False unless it is sorted, as years and wavelengths
    are.
    """
    header, body = _as_floats(names), [_as_floats(row) for row in rows[:_HEAD_LINES]]
    if not body or not _is_sorted(header):
        return False, False
    is_evenly_spaced = _is_evenly_spaced(header) and not any(map(_is_evenly_spaced, body))
    is_alone_sorted = len(names) >= _FEWEST_IN_ORDER and not _is_sorted(body[0])
    is_far_larger = np.abs(header).min() > _OUT_OF_SCALE * np.nan_to_num(np.abs(body)).max() > 0
    return is_evenly_spaced or is_alone_sorted, bool(is_far_larger)


def _as_floats(cells: list[str]) -> Array:
    """Return the cells as floats, with either decimal mark. Other text becomes NaN."""
    from pandas import to_numeric

    return to_numeric([cell.replace(",", ".") for cell in cells], errors="coerce").astype(float)


def _is_sorted(values: Array) -> bool:
    return bool((values[1:] > values[:-1]).all() or (values[1:] < values[:-1]).all())


def _is_evenly_spaced(values: Array) -> bool:
    return len(values) > 2 and _is_sorted(values) and np.allclose(np.diff(values, 2), 0)
