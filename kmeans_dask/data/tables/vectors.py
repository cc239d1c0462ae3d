"""A column with a whole row in each cell: a list, Spark's struct, or text such as [0.1, 0.2]."""

import re
from collections import Counter
from typing import Any

import numpy as np

from kmeans_dask.data.tables.database import Database
from kmeans_dask.data.tables.files import MISSING, NUMERIC, TEXT, Table
from kmeans_dask.exact.arrays import MOST_FEATURES, Array

_LIST = re.compile(NUMERIC.pattern + r"\[\d*\]")
_SPARK = re.compile(r'STRUCT\("?type"? \w+, "?size"? \w+, indices \w+\[\], "?values"? \w+\[\]\)')
_SPARK_DENSE = 1
#: How printed numbers begin, also in forms that cannot be read and must be refused.
#: In round brackets it takes two, for (5) is an accountant's -5 and (555) 1234 a phone number.
_PRINTED = re.compile(
    r"(\w+\()?(\[+|\{)\s*(np\.\w+\()?([-+]?\.?\d[\d.eE+-]*|nan)([\s,;)\]}].*)?"
    r"|\(\s*[-+]?\.?\d[\d.eE+-]*\s*,(\s+[-+.\d]|\[|[-+]?\d*\.\d+\s*,).*",
    re.DOTALL,
)
#: Cells whose lengths are compared. Each may be long.
_SAMPLE_ROWS = 64


def is_vector_type(kind: str) -> bool:
    return bool(_LIST.fullmatch(kind) or _SPARK.fullmatch(kind))


def holds_vectors(kind: str, cells: list[str]) -> bool:
    """`cells` are the beginnings of some of the column's cells."""
    if kind in TEXT:
        return 2 * sum(bool(_PRINTED.fullmatch(cell)) for cell in cells) > len(cells)
    return is_vector_type(kind)


def usual_length(database: Database, table: Table, i: int) -> int:
    """That of most lists in a column of text, or 0 if they have no usual length."""
    query = f"SELECT c{i} FROM {table.source()} WHERE c{i} IS NOT NULL LIMIT {_SAMPLE_ROWS}"
    cells = [cell for (cell,) in database.execute(query).fetchall() if cell not in MISSING]
    lengths = Counter(len(_numbers_in(cell)) for cell in cells)
    return next((length for length, count in lengths.items() if 2 * count > len(cells)), 0)


def _numbers_in(text: str) -> list[str]:
    return text.strip().strip("[](){}").replace(",", " ").split()


def as_vector(cell: Any) -> Array | None:
    """None for a missing cell. Raises ValueError, which says what is wrong."""
    if isinstance(cell, str):
        return None if cell.strip() in MISSING else _from_text(cell)
    if isinstance(cell, dict):
        return _from_spark(cell)
    if isinstance(cell, np.ma.MaskedArray):
        return np.ma.filled(cell.astype(float), np.nan)
    return np.asarray(cell) if isinstance(cell, np.ndarray | list | tuple) else None


def _from_text(text: str) -> Array:
    try:
        return np.array(_numbers_in(text), float)
    except ValueError as error:
        raise ValueError(f"{str(error).partition(': ')[2][:60]} is not a number") from error


def _from_spark(cell: dict[str, Any]) -> Array | None:
    values = as_vector(cell["values"])
    if values is None or cell["type"] == _SPARK_DENSE:
        return values
    size, indices = cell["size"] or 0, np.asarray(cell["indices"], int)
    is_inside = ((indices >= 0) & (indices < size)).all()
    if size > MOST_FEATURES or len(indices) != len(values) or not is_inside:
        raise ValueError(f"the sparse vector of size {size} is too long, or has wrong indices")
    dense = np.zeros(size)
    dense[indices] = values
    return dense
