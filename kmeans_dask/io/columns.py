"""Columns beside an input's rows: ids, weights, reference labels, and columns to export.

This module also turns categories into numeric codes, so that rows stay floats. A code depends only
on its own cell. So workers agree without a list of the categories, and so do a fit and later input.
A number is its own code, whether it is stored as a number or as text. Other text is hashed.
"""

import contextlib
import hashlib
import math
import re
import unicodedata
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any

import numpy as np

from kmeans_dask.backends.reference.arrays import Array
from kmeans_dask.errors import DataError
from kmeans_dask.io import grids, resources
from kmeans_dask.io.cf import PACKING, LazyArray, Window, decode_cf, encoding_in, holds_times
from kmeans_dask.io.source import Region, Source, StoredSource

#: Bytes of cells in a block. Encoding a block as Parquet or CSV takes a few times as much.
_BLOCK_BYTES = 2**23
#: Rows that are read first, to estimate the size of the cells.
_PROBED_ROWS = 16
#: The most variable-length cells in one read, because later cells may be far longer.
_READ_CELLS = 2**10


class Column(ABC):
    """One value of any type for each row, read as Arrow arrays. It can be pickled for workers."""

    name: str  #: The column's name in an export.
    origin: str  #: The input's name in messages.
    shape: tuple[int, ...]
    #: For values that are stored as text: their original SQL type, or "" if it is unknown.
    former_type: str | None = None
    #: How numbers and missing values are written in its cells, as the arguments of `Dialect`.
    dialect: Mapping[str, Any] = {}

    @abstractmethod
    def reader(self) -> Callable[[slice], Any]:
        """Return a function that reads a row range as a flat Arrow array, for one thread.

        The range is a slice of the first dimension. Reading consecutive short ranges must be cheap.
        """

    def task_cuts(self) -> list[int] | None:
        """Return the row numbers at which a new reader can start without reading earlier rows.

        None means that it can start at any row.
        """
        return None

    def cropped(self, window: Window) -> "Column":
        """Return the cells within a window, if the column has dimensions with those names."""
        return self


class ChosenCells(Column):
    """The cells of a column that a mask chooses."""

    def __init__(self, column: Column, chosen: Array) -> None:
        self._column, self._places = column, np.flatnonzero(chosen)
        self.name, self.origin, self.former_type = column.name, column.origin, column.former_type
        self.shape = self._places.shape

    def reader(self) -> Callable[[slice], Any]:
        read_cells = self._column.reader()

        def read(rows: slice) -> Any:
            places = self._places[rows]
            return read_cells(slice(places[0], places[-1] + 1)).take(places - places[0])

        return read


def cell_blocks(
    columns: Sequence[Column], rows: slice, most_rows: int
) -> Iterator[tuple[slice, list[Any]]]:
    """Read a row range of several columns in blocks, and yield (rows, values) for each block.

    The values are one Arrow array for each column. A block has at most `most_rows` rows, and ends
    sooner once it holds `_BLOCK_BYTES`.
    """
    import pyarrow as pa

    readers = [column.reader() for column in columns]
    first = slice(rows.start, min(rows.start + _PROBED_ROWS, rows.stop))
    probed = [read(first) for read in readers]
    longest = most_rows
    for column, cells in zip(columns, probed, strict=True):
        if not pa.types.is_primitive(cells.type):
            longest = min(longest, max(1, _READ_CELLS // math.prod(column.shape[1:])))
    row_bytes = sum(cells.nbytes for cells in probed) / max(1, first.stop - first.start)
    for whole in resources.slices(rows, most_rows):
        start = stop = whole.start
        held, held_bytes = [], 0
        while stop < whole.stop:
            step = min(math.ceil(_BLOCK_BYTES / (row_bytes or 1)), longest, whole.stop - stop)
            held.append([read(slice(stop, stop + step)) for read in readers])
            n_bytes = sum(cells.nbytes for cells in held[-1])
            stop, row_bytes, held_bytes = stop + step, n_bytes / step, held_bytes + n_bytes
            if held_bytes >= _BLOCK_BYTES or stop == whole.stop:
                joined = [pa.concat_arrays(pieces) for pieces in zip(*held, strict=True)]
                held, held_bytes = [], 0
                yield slice(start, stop), joined
                start = stop


def cells_at(column: Column, rows: Array, read: Callable[[slice], Any] | None = None) -> Any:
    """Return the cells of some rows, given by their numbers in any order, as an Arrow array.

    `read` is a reader of the column that is open already, for calls with ascending rows.
    """
    import pyarrow as pa

    read, width = read or column.reader(), math.prod(column.shape[1:])
    wanted, places = np.unique(rows, return_inverse=True)
    found = [read(slice(0, 1))[:0]] if not len(wanted) else []
    for own in np.split(wanted, np.flatnonzero(np.diff(wanted // max(_READ_CELLS, width))) + 1):
        if len(own):
            first, last = int(own[0]) // width, int(own[-1]) // width
            found.append(read(slice(first, last + 1)).take(own - first * width))
    return pa.concat_arrays(found).take(places)


class ColumnLookup:
    """Access to an input's columns by name. `origin` is the input's name in messages.

    This base class serves an input that is a single array. Its only columns are its `coordinates`.
    """

    own_ids: str | None = None  #: The column of row ids, unless the caller names another.
    #: Further text that means missing in weights and reference labels.
    null_values: tuple[str, ...] = ()

    def __init__(self, origin: str, coordinates: Mapping[str, LazyArray] | None = None) -> None:
        self.origin, self._coordinates = origin, coordinates or {}

    def column(self, name: str) -> Column:
        """Return the column of that name, or raise if the input has none."""
        if name in self._coordinates:
            return ArrayColumn(name, self.origin, self._coordinates[name])
        raise DataError(
            f"{self.origin} is a single array, so it has no member {name!r}. `where`, `id_column` "
            "and `carry` need a table or one group. Give weights and labels as a path of their own."
        )

    def carried(self, name: str) -> Column:
        """Return a column to copy into an export. It may be null in files that lack it."""
        return self.column(name)

    def numbers(self, name: str, role: str, shape: tuple[int, ...]) -> Source:
        """Return a column as the source of "weights" or "reference" labels, as `role` says.

        `shape` is that of the input's grid of rows.
        """
        return ColumnSource(self.column(name), role, self.null_values)


class ColumnSource(StoredSource):
    """A column read as one float64 per row, to serve as weights or reference labels.

    `role` is "weights" or "reference". `null_values` lists further text that means missing.
    """

    n_features = 1
    dtype = np.dtype(np.float64)

    def __init__(self, column: Column, role: str, null_values: tuple[str, ...] = ()) -> None:
        self.name = f"{column.name!r} in {column.origin}"
        if len(column.shape) != 1:
            raise DataError(f"{self.name} must hold numbers, to serve as the {role} of a grid.")
        self.shape = column.shape
        self.reads_in_order = column.task_cuts() is not None
        self._column, self._role, self._null_values = column, role, null_values

    def reader(self) -> Callable[[Region], Array]:
        from kmeans_dask.io.tables import cells

        read_cells = self._column.reader()
        dialect = cells.Dialect(null_values=self._null_values)

        def read(region: Region) -> Array:
            try:
                if self._role == "weights":
                    return cells.as_numbers(read_cells(region[0]), dialect)[:, None]
                return cells.as_classes(read_cells(region[0]), self._null_values)[:, None]
            except cells.BadCellError as error:
                where = f"{self.name}, row {region[0].start + error.row}"
                raise DataError(f"{where}: {error}. Correct it, or name another.") from error

        return read

    def probe(self) -> None:
        """Check nothing: the column is in the same files as the rows, which are probed."""


class ArrayColumn(Column):
    """A stored array as a column. Times and packed numbers are decoded as xarray would.

    `name` is the column's name in an export, and `origin` is the input's name in messages.
    """

    def __init__(self, name: str, origin: str, array: LazyArray) -> None:
        self.name, self.origin, self.shape = name, origin, array.shape
        self._array = array
        self._encoding = _encoding_of(array)
        self._decode(np.zeros(1, array.dtype))  # Fail now if the times cannot be decoded.

    def reader(self) -> Callable[[slice], Any]:
        """Return a reader that keeps its last chunks, so that each chunk is decoded once."""
        import pyarrow as pa

        held, values = range(0), np.zeros(0)
        unit, sides = self._array.unit[0], [slice(0, side) for side in self.shape[1:]]

        def read(rows: slice) -> Any:
            nonlocal held, values
            pieces = []
            if rows.start in held:
                within = slice(rows.start - held.start, rows.stop - held.start)
                pieces.append(self._in_arrow(values[within]))
                rows = slice(held.stop, rows.stop)
            if rows.start < rows.stop or not pieces:
                held = range(rows.start, min(rows.stop + -rows.stop % unit, self.shape[0]))
                values = np.zeros(0)
                if self._array.dtype.kind in "OT":  # Each Zarr thread would keep a chunk's worth.
                    resources.return_freed_memory()
                values = self._array.read((slice(held.start, held.stop), *sides))
                pieces.append(self._in_arrow(values[: rows.stop - held.start]))
            return pa.concat_arrays(pieces)

        return read

    def cropped(self, window: Window) -> Column:
        return ArrayColumn(self.name, self.origin, grids.CroppedArray(self._array, window))

    def _in_arrow(self, stored: Array) -> Any:
        """Decode stored values, and return them as a flat Arrow array."""
        import pyarrow as pa

        values = self._decode(stored.reshape(-1))
        if values.dtype.kind in "OSTU":
            return pa.array(values.astype(object), from_pandas=True).cast(pa.string())
        return pa.array(values.astype(values.dtype.newbyteorder("="), copy=False))

    def _decode(self, values: Array) -> Array:
        """Decode CF times and packed numbers through xarray."""
        if not self._encoding:
            return values
        try:
            with warnings.catch_warnings(action="ignore"):  # It warns when it turns to cftime.
                decoded = decode_cf(["row"], values, self._encoding).to_numpy()
        except (ValueError, OverflowError, ImportError) as error:
            raise DataError(
                f"Cannot decode the times in {self.name!r} of {self.origin}, which has "
                f"{self._encoding}. Other calendars and distant years need the package cftime. "
                "Install it, or name another `id_column`."
            ) from error
        return decoded.astype(str) if decoded.dtype.kind == "O" else decoded


def _encoding_of(array: LazyArray) -> dict[str, Any]:
    """Return the CF attributes to decode a column with, or {} if it needs no decoding.

    A fill value alone is ignored: masking would turn integer ids into floats, and round large ones.
    """
    attributes = array.attributes if array.dtype.kind in "iuf" else {}
    encoding = encoding_in(attributes)
    if holds_times(attributes) or str(attributes.get("dtype")).startswith("timedelta64"):
        names = ("units", "calendar", "dtype")
        return encoding | {name: attributes[name] for name in names if name in attributes}
    return encoding if encoding.keys() & PACKING else {}


#: Text that is a number in its usual form. "01" and "1.10" are not: as categories they differ from
#: "1" and "1.1".
_NUMBER = re.compile(r"(0|-?[1-9]\d{0,14}|-0(?=\.))(\.0|\.\d*[1-9])?(e[-+]\d\d?)?")
_TIME = re.compile(r"\d{4}-\d\d-\d\d[ T]\d\d:\d\d[-+:.\dZ]*")
#: The codes of hashed text lie from this value to twice it. That is above any number that `_NUMBER`
#: matches, and below the largest value that rows may hold.
FIRST_HASH = 2.0**452


def as_codes(cells: Any, null_values: tuple[str, ...] = ()) -> Array:
    """Return a float64 code for each category in an Arrow array, with NaN for a missing value.

    A number is its own code, and other text is hashed. Only empty cells and `null_values` are
    missing, because "NA" may be a real category.
    """
    import pyarrow as pa

    texts, indices = _distinct_texts(cells)
    codes = np.fromiter(map(_code_of, texts), float)
    codes[np.isin(codes, [_code_of(_normalised(text)) for text in null_values])] = np.nan
    return pa.array(codes).take(indices).to_numpy(zero_copy_only=False)


def names_of(codes: Array, rows: Array, column: Column | None) -> list[str]:
    """Return the name of the category that each code from `as_codes` stands for.

    The code of a text is a hash, which cannot be reversed. So the text is read from `column`, where
    `rows[i]` is a row that has `codes[i]`. If `column` is None, each code is printed as a number.
    """
    names = [f"{code:.15g}" for code in codes]
    if column is not None:
        read = column.reader()
        for i in np.argsort(rows):
            if FIRST_HASH <= codes[i] < np.inf:
                [names[i]] = _distinct_texts(read(slice(int(rows[i]), int(rows[i]) + 1)))[0]
    return names


def _distinct_texts(cells: Any) -> tuple[list[str], Any]:
    """Return the distinct values of Arrow cells as normalised text, and each cell's index in those.

    A null cell has a null index, and NaN becomes "". Raise if the values cannot be categories.
    """
    import pyarrow as pa

    from kmeans_dask.io.tables.cells import BadCellError, plain

    cells = plain(cells)
    if pa.types.is_nested(cells.type) or pa.types.is_duration(cells.type):
        reason = f"values of the type {cells.type} are no categories. Convert them to text"
        raise BadCellError(0, reason)
    if pa.types.is_float16(cells.type) or pa.types.is_null(cells.type):
        cells = cells.cast(pa.float32())  # Those two types cannot be dictionary encoded.
    coded, is_floating = cells.dictionary_encode(), pa.types.is_floating(cells.type)
    try:
        texts = coded.dictionary.cast(pa.large_string()).to_pylist()
    except pa.ArrowException as error:
        raise BadCellError(0, f"its values are no text ({error})") from error
    texts = ["" if is_floating and text == "nan" else _normalised(text or "") for text in texts]
    return texts, coded.indices


def _normalised(text: str) -> str:
    """Return a category's text in one standard form, whichever program wrote it.

    The text is stripped and put in Unicode's NFC form. Booleans become lower case, and timestamps
    get one format.
    """
    text = unicodedata.normalize("NFC", text.strip())
    if _TIME.fullmatch(text):
        with contextlib.suppress(ValueError):
            return datetime.fromisoformat(text).isoformat(" ").removesuffix(" 00:00:00")
    return text.lower() if text.lower() in ("true", "false") else text


def spellings(*names: str) -> set[str]:
    """Return the usual texts that count as these categories, for exports that cannot normalise."""
    found = set()
    for name in map(_normalised, names):
        found |= {name, unicodedata.normalize("NFD", name)}
        if name in ("true", "false"):
            found |= {name.title(), name.upper()}
        elif _NUMBER.fullmatch(name):
            found |= {repr(float(name)), f"{float(name):.15g}"}
        elif _TIME.fullmatch(f"{name} 00:00"):
            found |= {f"{name}{gap}00:00{end}" for gap in " T" for end in ("", ":00", ":00.000")}
    return found


def _code_of(text: str) -> float:
    """Return a category's code: NaN for "", the value of a number, or else a hash of the text."""
    if not text:
        return np.nan
    if _NUMBER.fullmatch(text):
        return float(text)
    digest = hashlib.blake2b(text.encode(), digest_size=8).digest()
    return FIRST_HASH * (1 + (int.from_bytes(digest) >> 12) / 2**52)
