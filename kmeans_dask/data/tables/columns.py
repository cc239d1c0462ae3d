"""Which of a table's columns are features, judged from their names and first rows."""

import difflib
import re
from collections.abc import Sequence

from kmeans_dask.data.tables import vectors
from kmeans_dask.data.tables.database import Database
from kmeans_dask.data.tables.files import MISSING, NESTED, NUMERIC, TEXT, Table, clean
from kmeans_dask.data.tables.text_files import CsvTable
from kmeans_dask.errors import AbsentColumnError, AmbiguousInputError, DataError
from kmeans_dask.events import Listener
from kmeans_dask.exact.arrays import ceil_div

#: Columns are judged from this many cells, within these bounds on rows: a fraction of a second.
_SAMPLE_CELLS, _FEWEST_ROWS, _MOST_ROWS = 2**19, 256, 4096
#: As Python strings these take about 60 MB, so a very wide table is judged from still fewer rows.
_MOST_CELLS = 2**20
#: What pandas and Dask call an index that has no name.
_UNNAMED = re.compile(r"(?i:unnamed: 0(\.\d+)?|__index_level_\d+__|__null_dask_index__|)")
_ID_NAME = re.compile(r"(?i:(.*[\W_])?(id|uuid|guid)|id[\W_].*|key|index|idx|#)|.*[a-z]I[dD]")
#: Reasons to leave a column out that the table's author may not share.
_DEBATABLE = ("codes", "consecutive", "empty", "lists")
#: A number however it is dressed, so that a column of them is refused and not left out.
_AMOUNT = re.compile(
    r"(?i)[-+−('$€£¥<>~ ]*(\d[\d.,' \xa0\u202f]*|[.,]\d+|inf)(e[-+]?\d+)?"
    r"[-)%$€£ \xa0]*( [^\d\s]{1,4})?"
)
_DATE = re.compile(r"\d{1,2}\.\d{1,2}\.\d{2,4}")
_COMPACT_DATE = re.compile(r"(19|20)\d\d(0[1-9]|1[0-2])[0-3]\d")
_CODE_NAME = re.compile(r"(?i)(.*[\W_])?(zip|zipcode|postcode|code|phone)")


def place_of(table: Table, name: str) -> int:
    places = table.places.get(clean(name), [])
    if len(places) > 1:
        raise DataError(f"{table.path} has {len(places)} columns named {name!r}. Rename one.")
    if not places:
        close = difflib.get_close_matches(name, table.names, 1)
        hint = f"Did you mean {close[0]!r}?" if close else f"It has {table.names[:50]}."
        raise AbsentColumnError(f"{table.path} has no column {name!r}. {hint}", name)
    return places[0]


def sample_cells(database: Database, table: Table) -> list[list[str]]:
    """By column, how the first rows' cells begin. Missing and nested ones are left out."""
    size = min(max(_SAMPLE_CELLS // len(table.names), _FEWEST_ROWS), _MOST_ROWS)
    size = min(size, ceil_div(_MOST_CELLS, len(table.names)))
    cells: list[list[str]] = [[] for _ in table.names]

    def sample(band: range) -> None:
        if flat := [i for i in band if not NESTED.fullmatch(table.types[i])]:
            starts = ", ".join(f"left(trim(c{i}::VARCHAR), 64)" for i in flat)
            rows = database.execute(f"SELECT {starts} FROM {table.source()} LIMIT {size}")
            for i, column in zip(flat, zip(*rows.fetchall(), strict=True), strict=False):
                cells[i] = [cell for cell in column if cell and cell not in MISSING]

    database.in_bands(len(table.names), sample)
    return cells


def _why_not(name: str, kind: str, cells: list[str]) -> str | None:
    if vectors.holds_vectors(kind, cells):
        return "lists of numbers"
    if kind not in TEXT and not NUMERIC.fullmatch(kind):
        return (
            f"lists in the type {kind}"
            if re.search(r"(FLOAT|DOUBLE)\[", kind)
            else f"of type {kind}"
        )
    if not cells:
        return "empty in the first rows"
    if _ID_NAME.fullmatch(name) or _UNNAMED.fullmatch(name):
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


def _reasons(
    database: Database, table: Table, cells: list[list[str]], free: list[int]
) -> dict[int, str]:
    """Why each of the free columns that is no feature is left out."""
    found = {i: _why_not(table.names[i], table.types[i], cells[i]) for i in free}
    index = table.index_columns(database)
    found |= {i: "a data frame's index" for i in free if table.names[i] in index}
    n_numeric = sum(why is None for why in found.values())
    for i in free:
        if not vectors.holds_vectors(table.types[i], cells[i]):
            continue
        # In text, a list may be a few tags or a place's coordinates, beside the real features.
        if table.types[i] not in TEXT or vectors.usual_length(database, table, i) > n_numeric:
            return {other: "the vectors are the features" for other in free if other != i}
    return {i: why for i, why in found.items() if why}


def guess_features(
    database: Database,
    table: Table,
    cells: list[list[str]],
    special: Sequence[int],
    listener: Listener,
) -> list[int]:
    names = table.names
    free = [i for i in range(len(names)) if i not in special]
    reasons = _reasons(database, table, cells, free)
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
        if why.startswith(_DEBATABLE) and names[i]:
            message = f"Column {names[i]!r} is left out ({why}). To use it, set `columns`."
            listener.warning(message)
    if left_out:
        listener.notice(f"Left out: {left_out}.")
    return features


def likely_id(table: Table, cells: list[list[str]], features: list[int]) -> str | None:
    """The first column, of those that are not features, that has no value twice."""
    for i in sorted(set(range(len(cells))) - set(features)):
        is_distinct = cells[i] and len(set(cells[i])) == len(cells[i])
        is_named = not _UNNAMED.fullmatch(table.names[i])
        if is_distinct and is_named and not vectors.holds_vectors(table.types[i], cells[i]):
            return table.names[i]
    return None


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
