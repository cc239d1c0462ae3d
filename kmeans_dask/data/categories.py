"""Categories as numbers, so that rows stay floats. A code depends on its cell alone.

So workers agree without a list of the categories, and so do a fit and a later night's input. A
number is its own code, whether a file holds it as a number or as text. Other text is hashed.
"""

import contextlib
import hashlib
import re
import unicodedata
from datetime import datetime
from typing import Any

import numpy as np

from kmeans_dask.data.members import Column
from kmeans_dask.exact.arrays import Array

#: As a number prints. "01" and "1.10" are text: they differ from "1" and "1.1".
_NUMBER = re.compile(r"(0|-?[1-9]\d{0,14}|-0(?=\.))(\.0|\.\d*[1-9])?(e[-+]\d\d?)?")
_TIME = re.compile(r"\d{4}-\d\d-\d\d[ T]\d\d:\d\d[-+:.\dZ]*")
#: Hashes lie from here to twice this: past any number above, and within what rows may hold.
_FIRST_HASH = 2.0**452


def as_codes(cells: Any, null_values: tuple[str, ...] = ()) -> Array:
    """Of an Arrow array. Only empty cells and `null_values` are gaps: "NA" may name a thing."""
    import pyarrow as pa

    coded = _comparable(cells).dictionary_encode()
    codes = np.fromiter(map(_code_of, _texts(coded.dictionary)), float)
    codes[np.isin(codes, [_code_of(_as_usual(text)) for text in null_values])] = np.nan
    return pa.array(codes).take(coded.indices).to_numpy(zero_copy_only=False)


def names_of(codes: Array, rows: Array, column: Column | None) -> list[str]:
    """`rows` says where in the column each code is. Without a column, they are plain numbers."""
    names = [f"{code:.15g}" for code in codes]
    if column is not None:
        read = column.reader()
        for i in np.argsort(rows):
            if _FIRST_HASH <= codes[i] < np.inf:
                [names[i]] = _texts(_comparable(read(slice(int(rows[i]), int(rows[i]) + 1))))
    return names


def _comparable(cells: Any) -> Any:
    import pyarrow as pa

    from kmeans_dask.data.tables.cells import BadCellError, plain

    cells = plain(cells)
    if pa.types.is_nested(cells.type) or pa.types.is_duration(cells.type):
        raise BadCellError(
            0, f"values of the type {cells.type} are no categories, but their text is"
        )
    is_floating = pa.types.is_float16(cells.type) or pa.types.is_null(cells.type)
    return cells.cast(pa.float32()) if is_floating else cells


def _texts(cells: Any) -> list[str]:
    import pyarrow as pa

    from kmeans_dask.data.tables.cells import BadCellError

    try:
        texts = cells.cast(pa.large_string()).to_pylist()
    except pa.ArrowException as error:
        raise BadCellError(0, f"its values are no text ({error})") from error
    is_floating = pa.types.is_floating(cells.type)
    return ["" if is_floating and text == "nan" else _as_usual(text or "") for text in texts]


def _as_usual(text: str) -> str:
    """Arrow, pandas and spreadsheets each write truth values and times in their own way."""
    text = unicodedata.normalize("NFC", text.strip())
    if _TIME.fullmatch(text):
        with contextlib.suppress(ValueError):
            return datetime.fromisoformat(text).isoformat(" ").removesuffix(" 00:00:00")
    return text.lower() if text.lower() in ("true", "false") else text


def _code_of(text: str) -> float:
    if not text:
        return np.nan
    if _NUMBER.fullmatch(text):
        return float(text)
    digest = hashlib.blake2b(text.encode(), digest_size=8).digest()
    return _FIRST_HASH * (1 + (int.from_bytes(digest) >> 12) / 2**52)
