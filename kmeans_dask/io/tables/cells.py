"""Converting the cells of an Arrow column: to numbers, class labels or vectors, and for DuckDB.

Text files, Parquet and data frames all use these functions, so they agree on what is missing. A
vector is a whole row of features in one cell: a list, Spark's struct, or text such as [0.1, 0.2].
DuckDB evaluates `where`, writes CSV, and prints and compares ids.
"""

import bisect
import contextlib
import errno
import json
import os
import re
import tempfile
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, get_args

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kmeans_dask import defaults
from kmeans_dask.backends.reference.arrays import Array
from kmeans_dask.errors import SettingError
from kmeans_dask.io import atomic, cf, resources

#: The text that always means a missing value.
MISSING = ("", "NA", "N/A", "n/a", "na", "#N/A", "NULL", "null", "None", "NaN", "nan", "-", r"\N")
#: Other text that often means a missing value. It is read as one only if `null_values` lists it.
_LIKELY_NULL = re.compile(
    r"(?i)[-?*._/–—]+|[$(<]?(null|nil|none|nan|n[./]?[ad]\.?|missing|unknown)[$)>]?|#[A-Z/0]+[!?]"
)
#: The types that text may stand for in a partition's name or in a text table.
TIME_TYPES = (pa.date32(), pa.timestamp("us"), pa.timestamp("us", "UTC"))
ENCODING_REMEDY = (
    f"Save it as UTF-8, or set `encoding` to one of {', '.join(get_args(defaults.Encoding))}. "
    "A spreadsheet in Western Europe or the Americas usually writes windows-1252."
)


@dataclass(frozen=True)
class Dialect:
    """The settings that say how a text table is written. None means that none was given."""

    separator: str | None = None
    decimal: str | None = None
    thousands: str | None = None
    encoding: str = "utf-8"
    skip_rows: int | None = None
    header: bool | None = None
    units_rows: int = 0
    null_values: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.encoding.lower() not in (choices := get_args(defaults.Encoding)):
            raise SettingError(f"encoding must be one of {choices}, not {self.encoding!r}.")
        if self.thousands == (self.decimal or "."):
            raise SettingError(f"thousands and decimal are both {self.thousands!r}. Change one.")
        if self.separator not in (None, defaults.WHITESPACE) and len(self.separator or "") != 1:
            raise SettingError(
                f"separator must be one character or {defaults.WHITESPACE}, not {self.separator!r}."
            )

    @property
    def encoding_hint(self) -> str:
        """Advice on `encoding` to add to the error for a file without rows, or "" for UTF-8.

        In the wrong encoding, a whole file can read as one line.
        """
        return "" if self.encoding == Dialect.encoding else f" {ENCODING_REMEDY}"


_PLAIN = Dialect()


def clean(name: str) -> str:
    """Return a column's name without surrounding spaces, and with accents in one Unicode form."""
    return unicodedata.normalize("NFC", name.strip())


def spelling_in(names: Sequence[str], name: str) -> str:
    """Return the one of `names` that SQL means by `name`, or else `name`. SQL ignores case."""
    alike = (other for other in names if clean(other).lower() == clean(name).lower())
    return name if name in names else next(alike, name)


class BadCellError(Exception):
    """A cell that cannot be converted. The caller turns this into a `DataError` with its location.

    `row` counts from the start of the array that was converted. `text` is the cell, if it is text.
    """

    def __init__(self, row: int, complaint: str, text: str = "") -> None:
        super().__init__(complaint)
        self.row, self.text = int(row), text

    def remedy(self, null_values: Sequence[str]) -> tuple[str, dict[str, object]]:
        """Return advice on how to read this cell as a missing value, and a suggested setting.

        The advice is a sentence that adds the cell's text to `null_values`, the current list. The
        setting is a dict with that longer list, or empty unless the text looks like a marker such
        as "?". Both are empty if the cell is not text.
        """
        if not self.text:
            return "", {}
        wanted = [*null_values, self.text]
        listed = json.dumps(wanted, ensure_ascii=False)
        words = f" If it means missing, set `null_values: {listed}`."
        words += "" if _LIKELY_NULL.fullmatch(self.text) else " If it is a category, use `one_hot`."
        return words, {"null_values": wanted} if _LIKELY_NULL.fullmatch(self.text) else {}


def plain_type(kind: Any) -> Any:
    """Return the type of a column's values, without dictionary, view or extension encoding."""
    if isinstance(kind, pa.BaseExtensionType):
        return plain_type(kind.storage_type)
    if pa.types.is_dictionary(kind):
        return plain_type(kind.value_type)
    return pa.large_string() if pa.types.is_string_view(kind) else kind


def plain(cells: Any) -> Any:
    """Return a column as one Arrow array, without dictionary, view or extension encoding."""
    cells = cells.combine_chunks() if isinstance(cells, pa.ChunkedArray) else cells
    if isinstance(cells, pa.ExtensionArray):
        return plain(cells.storage)
    if isinstance(cells, pa.DictionaryArray):
        return plain(cells.dictionary).take(cells.indices)
    return cells.cast(pa.large_string()) if pa.types.is_string_view(cells.type) else cells


def is_text(kind: Any) -> bool:
    return pa.types.is_string(kind) or pa.types.is_large_string(kind)


def is_number(kind: Any) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)


def _try_cast(cells: Any, kind: Any) -> Any:
    """Return the cells in the Arrow type `kind`, or None if one of them does not fit it."""
    try:
        return cells.cast(kind)
    except pa.ArrowInvalid:
        return None


def type_of_text(cells: Any, candidates: Sequence[Any]) -> Any:
    """Return the first of the Arrow types `candidates` that all the text fits, or else its own."""
    tried = candidates if is_text(cells.type) and cells.null_count < len(cells) else ()
    return next((kind for kind in tried if _try_cast(cells, kind) is not None), cells.type)


def float_type(kind: Any) -> np.dtype[Any]:
    """Return the narrowest float type that holds NaN, and an Arrow type's values or elements."""
    kind = kind.value_type if is_list(kind) else kind
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind):
        return np.result_type(np.float16, kind.to_pandas_dtype())
    return np.dtype(np.float16 if pa.types.is_null(kind) else np.float64)


def as_text(cells: Any, null_values: Sequence[str] = ()) -> Any:
    """Return the cells as trimmed text, with null for each missing value."""
    cells = plain(cells)
    text = pc.utf8_trim_whitespace(cells if is_text(cells.type) else cells.cast(pa.string()))
    missing = pa.array([*MISSING, *map(str.strip, null_values)], text.type)
    return pc.if_else(pc.is_in(text, missing), None, text)


def likely_values(cells: Any, null_values: Sequence[str]) -> Any:
    """Return the cells as text, leaving out those that are missing or seem to be, such as "?"."""
    text = as_text(cells, null_values)
    return text.filter(pc.invert(pc.match_substring_regex(text, f"^({_LIKELY_NULL.pattern})$")))


def _without_null_numbers(values: Array, null_values: Sequence[str]) -> Array:
    """Return the values with NaN for each number in `null_values`. So "-9" also matches -9.0."""
    for text in null_values:
        with contextlib.suppress(ValueError):
            values = cf.without_nodata(values, float(text))
    return values


def as_numbers(cells: Any, dialect: Dialect = _PLAIN) -> Array:
    """Return the cells as NumPy numbers, with NaN for a missing value.

    `dialect` gives the decimal and thousands marks, and further values that mean missing. Raise
    `BadCellError` for a cell that is not a number.
    """
    cells = plain(cells)
    if pa.types.is_decimal(cells.type):  # Arrow's direct cast does not give the nearest float.
        cells = cells.cast(pa.string())
    if is_text(cells.type):
        cells = _parse_floats(as_text(cells, dialect.null_values), dialect)
    if pa.types.is_boolean(cells.type) or pa.types.is_null(cells.type):
        cells = cells.cast(pa.float32())
    if not is_number(cells.type):
        raise BadCellError(0, f"values of the type {cells.type} are not numbers")
    return _without_null_numbers(cells.to_numpy(zero_copy_only=False), dialect.null_values)


def _parse_floats(as_written: Any, dialect: Dialect = _PLAIN) -> Any:
    """Parse an Arrow array of trimmed text as float64. Raise `BadCellError` at the first bad cell.

    `dialect` gives the decimal and thousands marks.
    """

    def has_bad_cell(last: int) -> bool:
        return _try_cast(text[: last + 1], pa.float64()) is None

    text = as_written
    if mark := dialect.thousands:
        for _ in range(2):  # Matches cannot overlap, so one round removes only every other mark.
            text = pc.replace_substring_regex(text, rf"(\d)\Q{mark}\E(\d\d\d)\b", r"\1\2")
    if dialect.decimal == ",":  # Any dot that is left becomes "?", so that its cell is refused.
        text = pc.replace_substring(pc.replace_substring(text, ".", "?"), ",", ".")
    if (numbers := _try_cast(text, pa.float64())) is None:
        text = pc.replace_substring_regex(text, r"^\+([\d.])", r"\1")  # Drop a leading plus sign.
        numbers = _try_cast(text, pa.float64())
    if numbers is None:  # Arrow does not say which cell failed, so bisection finds it.
        row = bisect.bisect_left(range(len(text)), True, key=has_bad_cell)
        value = as_written[row].as_py()[:60]
        raise BadCellError(row, f"{value!r} is not a number", value)
    return numbers


def as_classes(cells: Any, null_values: Sequence[str] = ()) -> Array:
    """Return known labels of any type as numbers, with NaN for a missing label.

    Scores only ask whether two labels are equal, so each label is hashed to 52 bits.
    """
    from pandas.util import hash_array

    coded = as_text(cells, null_values).dictionary_encode()
    # One file may hold a label as the integer 1, and another as the float 1.0.
    names = [re.sub(r"^(-?\d+)\.0$", r"\1", name) for name in coded.dictionary.to_pylist()]
    hashes = (hash_array(np.array(names, object)) >> 12).astype(float)
    numbers = pa.array(hashes, mask=np.array([name in null_values for name in names], bool))
    return numbers.take(coded.indices).to_numpy(zero_copy_only=False)


#: The fields of the struct in which Spark stores a vector, and the `type` of a dense vector.
_SPARK_FIELDS = ["type", "size", "indices", "values"]
_SPARK_DENSE = 1
#: The start of a vector that is printed as text. It also matches forms that cannot be read, so that
#: those get an error. Round brackets need two numbers, because (5) is an accountant's -5 and
#: (555) 1234 is a phone number.
_PRINTED = re.compile(
    r"(\w+\()?(\[+|\{)\s*(np\.\w+\()?([-+]?\.?\d[\d.eE+-]*|nan)([\s,;)\]}].*)?"
    r"|\(\s*[-+]?\.?\d[\d.eE+-]*\s*,(\s+[-+.\d]|\[|[-+]?\d*\.\d+\s*,).*",
    re.DOTALL,
)
#: The characters that are trimmed from both ends of a printed vector.
_AROUND = "[](){}, \t\r\n"


def is_list(kind: Any) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def is_vector_type(kind: Any) -> bool:
    """Return whether an Arrow type is a list of numbers, or Spark's struct for a vector."""
    if pa.types.is_struct(kind):
        return {field.name for field in kind} == set(_SPARK_FIELDS)
    return is_list(kind) and is_number(kind.value_type)


def holds_vectors(kind: Any, cells: list[str]) -> bool:
    """Return whether a column of the Arrow type `kind` holds a vector in each cell.

    A text column does if most of `cells`, a sample of it, look like printed vectors.
    """
    if is_text(kind):
        return 2 * sum(bool(_PRINTED.fullmatch(cell)) for cell in cells) > len(cells)
    return is_vector_type(kind)


def lengths_of(cells: Any) -> list[int]:
    """Return the length of each vector in a column that is not missing."""
    return _lengths(_as_lists(cells)).drop_null().to_pylist()


def usual_length(cells: Any) -> int | None:
    """Return the length that most vectors have: 0 if all are missing, and None if lengths vary."""
    counts = Counter(lengths_of(cells) or [0])
    return next((length for length, count in counts.items() if 2 * count > counts.total()), None)


def is_short(length: int, n_numeric: int) -> bool:
    """Return whether vectors of `length` are too short to be taken as a table's features unasked.

    They are if they have fewer than twice as many values as the table has numeric columns
    (`n_numeric`). An embedding is much longer. A short vector may be just one more attribute, such
    as a pair of coordinates.
    """
    return length < 2 * n_numeric


def _as_lists(cells: Any, null_values: tuple[str, ...] = ()) -> Any:
    """Return a column of printed vectors as lists of text. Any other column stays as it is."""
    if not is_text((cells := plain(cells)).type):
        return cells
    inside = pc.ascii_trim(as_text(cells, null_values), _AROUND)
    return pc.ascii_split_whitespace(pc.replace_substring(inside, ",", " "))


def _lengths(cells: Any) -> Any:
    """Return the length of each vector as an Arrow array, with null for a missing vector."""
    if pa.types.is_null(cells.type):
        return cells.cast(pa.int64())
    if is_list(cells.type):
        return pc.list_value_length(cells)
    if not is_vector_type(cells.type):
        raise BadCellError(0, f"values of the type {cells.type} are not vectors")
    kinds, sizes, _, values = (pc.struct_field(cells, name) for name in _SPARK_FIELDS)
    return pc.if_else(pc.equal(kinds, _SPARK_DENSE), pc.list_value_length(values), sizes)


def as_matrix(cells: Any, width: int, dtype: Any, null_values: tuple[str, ...] = ()) -> Array:
    """Return a column of vectors as a matrix with `width` columns. A missing vector gives NaNs."""
    cells, dialect = _as_lists(cells, null_values), Dialect(null_values=null_values)
    lengths = _lengths(cells).fill_null(-1).to_numpy()
    if len(wrong := np.flatnonzero((lengths != width) & (lengths >= 0))):
        raise BadCellError(wrong[0], f"the vector has length {lengths[wrong[0]]}, not {width}")
    if len(present := np.flatnonzero(lengths >= 0)) == len(cells):
        return _whole_vectors(cells, width, present, dialect).astype(dtype, copy=False)
    rows = np.full((len(cells), width), np.nan, dtype)
    if len(present):
        rows[present] = _whole_vectors(cells.take(present), width, present, dialect)
    return rows


def _whole_vectors(cells: Any, width: int, row_numbers: Array, dialect: Dialect) -> Array:
    """Return an Arrow column of vectors, of which none is missing, as a matrix of `width` columns.

    `row_numbers` gives the row to report for each vector, if it raises `BadCellError`.
    """
    if pa.types.is_struct(cells.type):
        return _without_null_numbers(_from_spark(cells, width, row_numbers), dialect.null_values)
    values = cells.flatten()
    try:
        if is_text(values.type) and not dialect.null_values:  # It was trimmed when it was split.
            values = _parse_floats(values)
        return as_numbers(values, dialect).reshape(len(cells), width)
    except BadCellError as error:
        raise BadCellError(row_numbers[error.row // width], str(error), error.text) from error


def _from_spark(cells: Any, width: int, row_numbers: Array) -> Array:
    """Return Spark's dense and sparse vectors as a dense matrix. `row_numbers` is for errors."""
    kinds, _, indices, values = (pc.struct_field(cells, name) for name in _SPARK_FIELDS)
    rows = np.zeros((len(cells), width))
    is_dense = kinds.to_numpy() == _SPARK_DENSE
    rows[is_dense] = as_numbers(values.filter(is_dense).flatten()).reshape(-1, width)
    indices, values = indices.filter(~is_dense), values.filter(~is_dense)
    n_indices = pc.list_value_length(indices).fill_null(0).to_numpy()
    n_values = pc.list_value_length(values).fill_null(0).to_numpy()
    sparse = np.flatnonzero(~is_dense)
    columns = indices.flatten().fill_null(-1).to_numpy()
    owners = np.repeat(sparse, n_indices)
    is_outside = (columns < 0) | (columns >= width)
    if len(wrong := row_numbers[np.append(sparse[n_indices != n_values], owners[is_outside])]):
        raise BadCellError(wrong[0], f"the sparse vector of size {width} has wrong indices")
    rows[owners, columns] = as_numbers(values.flatten())
    return rows


#: DuckDB's fraction of the memory limit. It is low, since DuckDB does not count all that it takes.
_MEMORY_FRACTION = 0.15
#: Bounds on DuckDB's memory. A small table needs the lower one, and no query gains past the upper.
_LEAST_MEMORY, _MOST_MEMORY = 2**27, 2**31

#: Arrow's types by their SQL names. `ingest` stores ids as text, with one of these names beside it.
SQL_TYPES = {"TINYINT": pa.int8(), "SMALLINT": pa.int16()}
SQL_TYPES |= {"INTEGER": pa.int32(), "BIGINT": pa.int64()}
SQL_TYPES |= {f"U{name}": pa.type_for_alias(f"u{kind}") for name, kind in SQL_TYPES.items()}
SQL_TYPES |= {"DATE": pa.date32(), "TIMESTAMP": pa.timestamp("us"), "DOUBLE": pa.float64()}
SQL_TYPES |= {"TIMESTAMP_NS": pa.timestamp("ns"), "TIMESTAMP_MS": pa.timestamp("ms")}

#: DuckDB's settings for one thread, and for never fetching an extension.
OFFLINE: dict[str, Any] = {"threads": 1}
OFFLINE |= {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
#: Otherwise times would depend on the machine's time zone and locale.
SET_UTC = "SET GLOBAL TimeZone = 'UTC'; SET GLOBAL Calendar = 'gregorian'"


@contextlib.contextmanager
def connect() -> Iterator[Any]:
    """Yield a DuckDB connection with one thread, which spills to a temporary folder.

    DuckDB's input and output errors are raised as `OSError`.
    """
    import duckdb  # It is slow to import, and most jobs do not need it.

    memory = int(np.clip(_MEMORY_FRACTION * resources.process_limit(), _LEAST_MEMORY, _MOST_MEMORY))
    settings = OFFLINE | {"memory_limit": f"{memory}B"}
    with (
        tempfile.TemporaryDirectory(prefix="kmeans-dask-") as folder,
        duckdb.connect(config=settings | {"temp_directory": folder}) as connection,
    ):
        try:
            yield connection.execute(f"{SET_UTC}; SET enable_progress_bar = false")
        except duckdb.IOException as error:
            # DuckDB gives the system's error and the file's name only within its message.
            code = next((own for own in atomic.DISK_FULL if os.strerror(own) in str(error)), None)
            if code is None:
                raise OSError(errno.EIO, str(error)) from error
            path = re.search(r'file \\?"([^"\\]+)', str(error))
            raise OSError(code, os.strerror(code), path[1] if path else folder) from error


def for_duckdb(table: Any) -> Any:
    """Cast an Arrow table's columns of float16 and decimal256 to types that DuckDB has."""
    return table.cast(pa.schema(own.with_type(_duckdb_type(own.type)) for own in table.schema))


def _duckdb_type(kind: Any) -> Any:
    if is_list(kind) and _duckdb_type(kind.value_type) != kind.value_type:
        return pa.list_(_duckdb_type(kind.value_type))
    if pa.types.is_float16(kind):
        return pa.float32()
    return pa.string() if pa.types.is_decimal256(kind) else kind


def ids_as_text(ids: Any) -> Any:
    """Return ids of any type as the text that `ingest` stores. A missing id becomes empty text."""
    if pa.types.is_nested(ids.type) or "binary" in str(plain(ids).type):
        with connect() as database:  # Unlike Arrow, DuckDB prints lists, structs and UUIDs.
            ids = pa.table(database.from_arrow(pa.table({"id": ids})).select("id::VARCHAR"))[0]
    return plain(ids).cast(pa.string()).fill_null("")
