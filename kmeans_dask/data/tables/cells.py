"""A column's cells, in Arrow, as numbers."""

import contextlib
import json
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kmeans_dask.data.packing import without_nodata
from kmeans_dask.data.tables.dialects import LIKELY_NULL, MISSING, Dialect
from kmeans_dask.exact.arrays import Array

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
