"""Which of a table's columns are features, judged from their names and first rows."""

import difflib
import re
from collections.abc import Sequence
from typing import Any

from kmeans_dask.data.tables.files import MISSING, CsvTable, Table, clean
from kmeans_dask.errors import AbsentColumnError, AmbiguousInputError, DataError
from kmeans_dask.events import Listener

NUMERIC = re.compile(r"(U?(TINY|SMALL|BIG|HUGE)INT|U?INTEGER|FLOAT|DOUBLE|DECIMAL\(.*\))")
VECTOR = re.compile(NUMERIC.pattern + r"\[\d*\]")
#: Columns are judged from this many cells, within these bounds on rows: a fraction of a second.
_SAMPLE_CELLS, _FEWEST_ROWS, _MOST_ROWS = 2**19, 256, 4096
_ID_NAME = re.compile(
    r"(?i:(.*[\W_])?(id|uuid|guid)|id[\W_].*|key|index|idx|unnamed: 0|__index_level_\d+__|#|)"
    r"|.*[a-z]I[dD]"
)
#: A number however it is dressed, so that a column of them is refused and not left out.
_AMOUNT = re.compile(
    r"(?i)[-+−('$€£¥<>~ ]*(\d[\d.,' \xa0\u202f]*|[.,]\d+|inf)(e[-+]?\d+)?"
    r"[-)%$€£ \xa0]*( [^\d\s]{1,4})?"
)
_DATE = re.compile(r"\d{1,2}\.\d{1,2}\.\d{2,4}")
_COMPACT_DATE = re.compile(r"(19|20)\d\d(0[1-9]|1[0-2])[0-3]\d")
_CODE_NAME = re.compile(r"(?i)(.*[\W_])?(zip|zipcode|postcode|code|phone)")


def place_of(table: Table, name: str) -> int:
    places = [i for i, other in enumerate(table.names) if other == clean(name)]
    if len(places) > 1:
        raise DataError(f"{table.path} has {len(places)} columns named {name!r}. Rename one.")
    if not places:
        close = difflib.get_close_matches(name, table.names, 1)
        hint = f"Did you mean {close[0]!r}?" if close else f"It has {table.names[:50]}."
        raise AbsentColumnError(f"{table.path} has no column {name!r}. {hint}", name)
    return places[0]


def sample_cells(database: Any, table: Table) -> list[list[str]]:
    """By column, the first rows' cells that are not missing."""
    size = min(max(_SAMPLE_CELLS // len(table.names), _FEWEST_ROWS), _MOST_ROWS)
    query = f"SELECT left(trim(COLUMNS(*)::VARCHAR), 64) FROM {table.source()} LIMIT {size}"
    if not (rows := database.execute(query).fetchall()):
        raise DataError(f"{table.path} has no rows.")
    return [[c for c in column if c and c not in MISSING] for column in zip(*rows, strict=True)]


def _why_not(name: str, kind: str, cells: list[str]) -> str | None:
    if kind not in ("", "VARCHAR") and not NUMERIC.fullmatch(kind):
        return f"of type {kind}"
    if not cells:
        return "empty in the first rows"
    if _ID_NAME.fullmatch(name):
        return "an id"
    amounts = sum(bool(_AMOUNT.fullmatch(cell) and not _DATE.fullmatch(cell)) for cell in cells)
    if 2 * amounts < len(cells):
        return "text"
    if all(cell.isdecimal() for cell in cells):
        if any(cell[0] == "0" and cell[1:] for cell in cells):
            return "codes with leading zeros"
        if _CODE_NAME.fullmatch(name) or all(map(_COMPACT_DATE.fullmatch, cells)):
            return "codes or dates"
        values = set(map(int, cells))
        if len(cells) >= 4 and len(cells) == len(values) == max(values) - min(values) + 1:
            return "consecutive numbers, as in an id"
    return None


def _might_be_id(cells: list[str]) -> bool:
    if len(set(cells)) < max(20, len(cells)) or not all(cell.isdecimal() for cell in cells):
        return False
    return cells == sorted(cells, key=int) or min(map(len, cells)) == max(6, *map(len, cells))


def guess_features(
    table: Table, cells: list[list[str]], special: Sequence[int], listener: Listener
) -> list[int]:
    names = table.names
    free = [i for i in range(len(names)) if i not in special]
    if vectors := [i for i in free if VECTOR.fullmatch(table.types[i])]:
        reasons = {i: "the vectors are the features" for i in free if i != vectors[0]}
    else:
        found = {i: _why_not(names[i], table.types[i], cells[i]) for i in free}
        reasons = {i: why for i, why in found.items() if why}
    features = [i for i in free if i not in reasons]
    left_out = ", ".join(f"{names[i]!r} ({why})" for i, why in reasons.items())
    if not features:
        raise DataError(
            f"{table.path} has no column to cluster. It has {left_out[:500] or 'none to spare'}. "
            "Name them with `columns`, or set `separator` or `skip_rows`."
        )
    if doubtful := [i for i in features if features[1:] and _might_be_id(cells[i])]:
        name, rest = names[doubtful[0]], [names[i] for i in features if i not in doubtful]
        raise AmbiguousInputError(
            f"{table.path}: column {name!r} holds distinct whole numbers, as an id does. Name it "
            "as `id_column`, or list the features in `columns`.",
            {"id_column": name, "columns": rest} if rest else {},
        )
    for i, why in reasons.items():
        if why.startswith(("codes", "consecutive", "empty")) and names[i]:
            message = f"Column {names[i]!r} is left out ({why}). To use it, set `columns`."
            listener.warning(message)
    if left_out:
        listener.notice(f"Left out: {left_out}.")
    return features


def likely_id(table: Table, cells: list[list[str]], features: list[int]) -> str | None:
    """The first column, of those that are not features, that has no value twice."""
    others = (i for i, name in enumerate(table.names) if name and cells[i] and i not in features)
    return next((table.names[i] for i in others if len(set(cells[i])) == len(cells[i])), None)


def check_marks(table: CsvTable, cells: list[list[str]], features: list[int]) -> None:
    """Refuse numbers that would be read, and might be read wrongly."""
    for i in features:
        where = f"{table.path}, column {table.names[i]!r}"
        dotted = [cell for cell in cells[i] if "." in cell]
        if dotted and not (table.dialect.decimal or table.dialect.thousands):
            grouped = all(re.fullmatch(r"-?([1-9]\d{0,2}(\.\d{3})*|0)", c) for c in cells[i])
            if grouped and table.separator == ";":
                raise DataError(
                    f"{where}: the dot in {dotted[0]!r} could mark decimals or thousands. Set "
                    '`decimal: "."`, or `decimal: ","` with `thousands: "."`.'
                )
