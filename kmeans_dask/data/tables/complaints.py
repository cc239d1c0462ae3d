"""DuckDB's errors, in our words."""

import re
from typing import get_args

from kmeans_dask import defaults
from kmeans_dask.errors import AmbiguousInputError, DataError

BAD_CELL = re.compile(r'column "c(\d+)"\. Could not convert string "(.*?)" to', re.DOTALL)
ENCODING_REMEDY = (
    f"Save it as UTF-8, or set `encoding` to one of {', '.join(get_args(defaults.Encoding))}."
)


def explain(path: str, error: Exception, names: list[str]) -> DataError:
    """DuckDB's complaint, with our options as the remedy."""
    text = str(error)
    line = re.search(r"CSV Error on Line: (\d+)", text)
    where = f"{path}, line {line[1]}" if line else path
    if cell := BAD_CELL.search(text):
        value = cell[2][:60]
        if re.fullmatch(r"(?i)\s*[-+]?\d[\d.,' \xa0\u202f]*(e[-+]?\d+)?\s*", value):
            remedy = 'If that is how numbers are written, set `decimal: ","` or `thousands`.'
        else:
            remedy = (
                "Correct or empty the cell, or leave the column out with `columns`. For a line of "
                "units under the header set `units_rows: 1`, and for lines above it `skip_rows`."
            )
        message = f"{where}, column {names[int(cell[1])]!r}: {value!r} is not a number. {remedy}"
        decimal_comma = re.fullmatch(r"-?(\d+,(\d{1,2}|\d{4,})|0,\d+)", value)
        return AmbiguousInputError(message, {"decimal": ","} if decimal_comma else {})
    if re.search(r"(?m)^Original Line: [ \t]+\r?$", text):
        return DataError(f"{where} holds nothing but spaces. Empty the line, or remove it.")
    if size := re.search(r"Maximum line size of (\d+) bytes", text):
        return DataError(
            f"{where} is longer than {int(size[1]):,} bytes. Look for a quote that is not closed. "
            "A `compute.memory_limit` of 1GB or more allows lines of 32 MB."
        )
    if "state machine reached an invalid state" in text:
        return DataError(
            f"{where} seems to mix Windows and Unix line ends, as after rows are appended on "
            "another system. Save it with one kind."
        )
    if counts := re.search(r"Expected Number of Columns: (\d+) Found: (\d+)", text):
        return DataError(
            f"{where} has {'more' if int(counts[2]) > int(counts[1]) else counts[2]} cells where "
            f"the header has {counts[1]}. Correct the line, or set `separator` or `skip_rows`. "
            "If it is the last line, the file may have been cut short."
        )
    if re.search(r"(?i)invalid unicode|encoded|utf-?(8|16)", text.partition("Possible")[0]):
        return DataError(f"{where} is not in the expected encoding. {ENCODING_REMEDY}")
    reasons = [part for part in text.splitlines() if part and not part.startswith("Original")]
    return DataError(f"Cannot read {where}: {' '.join(reasons[:2])[:300]}")
