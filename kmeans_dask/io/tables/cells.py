"""How a text table is written.

A column's cells, in Arrow, as numbers.

A column with a whole row in each cell: a list, Spark's struct, or text such as [0.1, 0.2].
"""

import contextlib
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, get_args

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kmeans_dask import defaults
from kmeans_dask.backends.reference.arrays import Array
from kmeans_dask.errors import SettingError
from kmeans_dask.io.cf import without_nodata

MISSING = ("", "NA", "N/A", "n/a", "na", "#N/A", "NULL", "null", "None", "NaN", "nan", "-", r"\N")
#: What else often stands for a missing value. It counts as one only if `null_values` lists it.
LIKELY_NULL = re.compile(
    r"(?i)[-?*._/–—]+|[$(<]?(null|nil|none|nan|n[./]?[ad]\.?|missing|unknown)[$)>]?|#[A-Z/0]+[!?]"
)
ENCODING_REMEDY = (
    f"Save it as UTF-8, or set `encoding` to one of {', '.join(get_args(defaults.Encoding))}. "
    "A spreadsheet in Western Europe or the Americas usually writes windows-1252."
)


@dataclass(frozen=True)
class Dialect:
    """None means: tell from the file."""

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
        """Advice for a file without rows: in the wrong encoding, a file can read as one line."""
        return "" if self.encoding == Dialect.encoding else f" {ENCODING_REMEDY}"


def clean(name: str) -> str:
    return unicodedata.normalize("NFC", name.strip())


_PLAIN = Dialect()


class BadCellError(Exception):
    """Whoever catches it knows the file, the column and the first row."""

    def __init__(self, row: int, complaint: str, text: str = "") -> None:
        super().__init__(complaint)
        self.row = int(row)
        self.text = text

    def remedy(self, null_values: Sequence[str]) -> tuple[str, dict[str, object]]:
        """How to read the cell as missing: in words, and as a setting if that is likely right."""
        if not self.text:
            return "", {}
        wanted = [*null_values, self.text]
        words = (
            f" If it means missing, set `null_values: {json.dumps(wanted, ensure_ascii=False)}`."
        )
        return words, {"null_values": wanted} if LIKELY_NULL.fullmatch(self.text) else {}


def plain_type(kind: Any) -> Any:
    """Of the values, however they are encoded."""
    if isinstance(kind, pa.BaseExtensionType):
        return plain_type(kind.storage_type)
    if pa.types.is_dictionary(kind):
        return plain_type(kind.value_type)
    return pa.large_string() if pa.types.is_string_view(kind) else kind


def plain(cells: Any) -> Any:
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


def float_type(kind: Any) -> np.dtype[Any]:
    """The narrowest that holds a column's values and gaps."""
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind):
        return np.result_type(np.float16, kind.to_pandas_dtype())
    return np.dtype(np.float16 if pa.types.is_null(kind) else np.float64)


def as_text(cells: Any, null_values: Sequence[str] = ()) -> Any:
    """Trimmed, with null for whatever means that a value is missing."""
    cells = plain(cells)
    text = pc.utf8_trim_whitespace(cells if is_text(cells.type) else cells.cast(pa.string()))
    missing = pa.array([*MISSING, *map(str.strip, null_values)], text.type)
    return pc.if_else(pc.is_in(text, missing), None, text)


def likely_values(cells: Any, null_values: Sequence[str]) -> Any:
    """The cells as text, without those that are missing or seem to be."""
    text = as_text(cells, null_values)
    return text.filter(pc.invert(pc.match_substring_regex(text, f"^({LIKELY_NULL.pattern})$")))


def without_null_numbers(values: Array, null_values: Sequence[str]) -> Array:
    """The values, with NaN for each null value that is a number. So "-9" also matches -9.0."""
    for text in null_values:
        with contextlib.suppress(ValueError):
            values = without_nodata(values, float(text))
    return values


def as_numbers(cells: Any, dialect: Dialect = _PLAIN) -> Array:
    """With NaN for a missing value."""
    cells = plain(cells)
    if pa.types.is_decimal(cells.type):  # Arrow's own cast does not give the nearest float.
        cells = cells.cast(pa.string())
    if is_text(cells.type):
        text = as_text(cells, dialect.null_values)
        cells = pa.array(parsed(_in_plain_marks(text, dialect), text))
    if pa.types.is_boolean(cells.type) or pa.types.is_null(cells.type):
        cells = cells.cast(pa.float32())
    if not is_number(cells.type):
        raise BadCellError(0, f"values of the type {cells.type} are not numbers")
    return without_null_numbers(cells.to_numpy(zero_copy_only=False), dialect.null_values)


def _in_plain_marks(text: Any, dialect: Dialect) -> Any:
    if mark := dialect.thousands:
        for _ in range(2):  # Matches cannot overlap, so a round takes every other mark.
            text = pc.replace_substring_regex(text, rf"(\d)\Q{mark}\E(\d\d\d)\b", r"\1\2")
    if dialect.decimal == ",":
        text = pc.replace_substring(pc.replace_substring(text, ".", "?"), ",", ".")
    return text


def parsed(text: Any, as_written: Any) -> Array:
    try:
        return text.cast(pa.float64()).to_numpy(zero_copy_only=False)
    except pa.ArrowInvalid:
        text = pc.replace_substring_regex(text, r"^\+([\d.])", r"\1")
    good, bad = 0, len(text)  # Arrow does not say where it failed, so that is found by halving.
    if _is_numbers(text):
        return parsed(text, as_written)
    while bad - good > 1:
        middle = (good + bad) // 2
        good, bad = (middle, bad) if _is_numbers(text[good:middle]) else (good, middle)
    value = as_written[good].as_py()[:60]
    raise BadCellError(good, f"{value!r} is not a number", value)


def _is_numbers(text: Any) -> bool:
    try:
        text.cast(pa.float64())
    except pa.ArrowInvalid:
        return False
    return True


def as_classes(cells: Any, null_values: Sequence[str] = ()) -> Array:
    """Any labels will do for comparing partitions, so each is hashed to a number, or NaN."""
    from pandas.util import hash_array

    coded = as_text(cells, null_values).dictionary_encode()
    # One file may hold as integers what another holds as floats.
    names = [re.sub(r"^(-?\d+)\.0$", r"\1", name) for name in coded.dictionary.to_pylist()]
    hashes = (hash_array(np.array(names, object)) >> 12).astype(float)
    numbers = pa.array(hashes, mask=np.array([name in null_values for name in names], bool))
    return numbers.take(coded.indices).to_numpy(zero_copy_only=False)


_SPARK_FIELDS = ["type", "size", "indices", "values"]
_SPARK_DENSE = 1
#: How printed numbers begin, also in forms that cannot be read and must be refused.
#: In round brackets it takes two, for (5) is an accountant's -5 and (555) 1234 a phone number.
_PRINTED = re.compile(
    r"(\w+\()?(\[+|\{)\s*(np\.\w+\()?([-+]?\.?\d[\d.eE+-]*|nan)([\s,;)\]}].*)?"
    r"|\(\s*[-+]?\.?\d[\d.eE+-]*\s*,(\s+[-+.\d]|\[|[-+]?\d*\.\d+\s*,).*",
    re.DOTALL,
)
_AROUND = "[](){}, \t\r\n"


def is_list(kind: Any) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def is_vector_type(kind: Any) -> bool:
    if pa.types.is_struct(kind):
        return {field.name for field in kind} == set(_SPARK_FIELDS)
    return is_list(kind) and is_number(kind.value_type)


def holds_vectors(kind: Any, cells: list[str]) -> bool:
    """`cells` are the beginnings of some of the column's cells."""
    if is_text(kind):
        return 2 * sum(bool(_PRINTED.fullmatch(cell)) for cell in cells) > len(cells)
    return is_vector_type(kind)


def value_type(kind: Any) -> np.dtype[Any]:
    """As `float_type`, for a column of numbers or of vectors."""
    return float_type(kind.value_type if is_list(kind) else kind)


def lengths_of(cells: Any) -> list[int]:
    """Of those that are not missing."""
    return _lengths(_unpacked(cells)).drop_null().to_pylist()


def usual_length(cells: Any) -> int | None:
    """The length of most of the vectors: 0 if all are missing, and None if their lengths vary."""
    counts = Counter(lengths_of(cells) or [0])
    return next((length for length, count in counts.items() if 2 * count > counts.total()), None)


def is_short(length: int, n_numeric: int) -> bool:
    """Whether lists may be a detail, such as coordinates, beside that many numeric features.

    An embedding is many times as long as the few columns that describe its row.
    """
    return length < 2 * n_numeric


def _unpacked(cells: Any, null_values: tuple[str, ...] = ()) -> Any:
    """Text becomes lists of text."""
    if not is_text((cells := plain(cells)).type):
        return cells
    inside = pc.ascii_trim(as_text(cells, null_values), _AROUND)
    return pc.ascii_split_whitespace(pc.replace_substring(inside, ",", " "))


def _spark_fields(cells: Any) -> list[Any]:
    return [pc.struct_field(cells, name) for name in _SPARK_FIELDS]


def _lengths(cells: Any) -> Any:
    if pa.types.is_null(cells.type):
        return cells.cast(pa.int64())
    if is_list(cells.type):
        return pc.list_value_length(cells)
    if not is_vector_type(cells.type):
        raise BadCellError(0, f"values of the type {cells.type} are not vectors")
    kinds, sizes, _, values = _spark_fields(cells)
    return pc.if_else(pc.equal(kinds, _SPARK_DENSE), pc.list_value_length(values), sizes)


def as_matrix(cells: Any, width: int, dtype: Any, null_values: tuple[str, ...] = ()) -> Array:
    """A missing cell gives a row of NaN."""
    cells, dialect = _unpacked(cells, null_values), Dialect(null_values=null_values)
    lengths = _lengths(cells).fill_null(-1).to_numpy()
    if len(wrong := np.flatnonzero((lengths != width) & (lengths >= 0))):
        raise BadCellError(wrong[0], f"the vector has length {lengths[wrong[0]]}, not {width}")
    if len(present := np.flatnonzero(lengths >= 0)) == len(cells):
        return _whole_vectors(cells, width, present, dialect).astype(dtype, copy=False)
    rows = np.full((len(cells), width), np.nan, dtype)
    if len(present):
        rows[present] = _whole_vectors(cells.take(present), width, present, dialect)
    return rows


def _whole_vectors(cells: Any, width: int, places: Array, dialect: Dialect) -> Array:
    if pa.types.is_struct(cells.type):
        return without_null_numbers(_from_spark(cells, width, places), dialect.null_values)
    values = cells.flatten()
    is_plain_text = is_text(values.type) and not dialect.null_values  # It needs no trimming.
    try:
        numbers = parsed(values, values) if is_plain_text else as_numbers(values, dialect)
    except BadCellError as error:
        raise BadCellError(places[error.row // width], str(error), error.text) from error
    return numbers.reshape(len(cells), width)


def _from_spark(cells: Any, width: int, places: Array) -> Array:
    kinds, _, indices, values = _spark_fields(cells)
    rows = np.zeros((len(cells), width))
    is_dense = kinds.to_numpy() == _SPARK_DENSE
    rows[is_dense] = as_numbers(values.filter(is_dense).flatten()).reshape(-1, width)
    indices, values = indices.filter(~is_dense), values.filter(~is_dense)
    counts, theirs = (pc.list_value_length(a).fill_null(0).to_numpy() for a in (indices, values))
    sparse = np.flatnonzero(~is_dense)
    columns = indices.flatten().fill_null(-1).to_numpy()
    owners = np.repeat(sparse, counts)
    is_outside = (columns < 0) | (columns >= width)
    wrong = np.append(sparse[counts != theirs], owners[is_outside])
    if len(wrong):
        raise BadCellError(places[wrong[0]], f"the sparse vector of size {width} has wrong indices")
    rows[owners, columns] = as_numbers(values.flatten())
    return rows
