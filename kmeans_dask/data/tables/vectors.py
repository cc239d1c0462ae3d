"""A column with a whole row in each cell: a list, Spark's struct, or text such as [0.1, 0.2]."""

import re
from collections import Counter
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kmeans_dask.data.tables.cells import (
    BadCellError,
    as_numbers,
    as_text,
    float_type,
    is_number,
    is_text,
    parsed,
    plain,
    without_null_numbers,
)
from kmeans_dask.data.tables.dialects import Dialect
from kmeans_dask.exact.arrays import Array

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
