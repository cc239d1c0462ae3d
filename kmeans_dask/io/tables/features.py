"""What the start of a table's file says: its columns, their types and their first cells.

Which of a table's columns are features, judged from their types, names and first values.
"""

import difflib
import functools
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from kmeans_dask.backends.reference.arrays import ceil_div
from kmeans_dask.errors import AbsentColumnError, AmbiguousInputError, DataError, SettingError
from kmeans_dask.io.options import ReadOptions
from kmeans_dask.io.tables import cells as vectors
from kmeans_dask.io.tables.cells import clean, is_number, is_text, likely_values

#: Columns are judged from this many cells, within these bounds on rows: a fraction of a second.
_SAMPLE_CELLS, _FEWEST_ROWS, _MOST_ROWS = 2**19, 256, 4096
#: As Python strings these take about 60 MB, so a very wide table is judged from still fewer rows.
_MOST_CELLS = 2**20
#: Characters of a cell that show what kind it is.
_BEGINNING = 64


class Head(ABC):
    def __init__(self, path: str, names: list[str], types: list[Any]) -> None:
        self.path = path
        self.names = names
        self.types = types  #: Arrow's.
        #: By name, why a column is no feature, where the file says so.
        self.asides: dict[str, str] = {}
        self.null_values: tuple[str, ...] = ()
        self._cells: dict[int, list[str]] = {}

    @property
    def sample_rows(self) -> int:
        size = min(max(_SAMPLE_CELLS // len(self.names), _FEWEST_ROWS), _MOST_ROWS)
        return min(size, ceil_div(_MOST_CELLS, len(self.names)))

    @abstractmethod
    def sample(self, i: int) -> Any:
        """A column's first cells, in Arrow."""

    def cells(self, i: int) -> list[str]:
        """How those begin. Nested ones are left out, and so are those that seem to be missing."""
        kind = self.types[i]
        is_printable = is_text(kind) or is_number(kind) or pa.types.is_temporal(kind)
        if is_printable and i not in self._cells:
            sample = self.sample(i)
            sample = sample.cast(pa.float32()) if pa.types.is_float16(kind) else sample
            text = likely_values(sample, self.null_values)
            cells = pc.utf8_slice_codeunits(text, 0, _BEGINNING).to_pylist()
            # Whole numbers that are stored as floats are measurements, unless named as codes.
            self._cells[i] = [str(float(c)) for c in cells] if pa.types.is_floating(kind) else cells
        return self._cells.get(i, [])

    def check_features(self, features: list[int]) -> None:  # noqa: B027  Most have nothing to say.
        """Refuse numbers that would be read, and might be read wrongly."""

    @functools.cached_property
    def places(self) -> dict[str, list[int]]:
        """By name. A file may use one twice."""
        places: dict[str, list[int]] = {}
        for i, name in enumerate(self.names):
            places.setdefault(name, []).append(i)
        return places

    def place_of(self, name: str) -> int:
        places = self.places.get(clean(name), [])
        if len(places) > 1:
            raise DataError(f"{self.path} has {len(places)} columns named {name!r}. Rename one.")
        if not places:
            close = difflib.get_close_matches(name, self.names, 1)
            hint = f"Did you mean {close[0]!r}?" if close else f"It has {self.names[:50]}."
            remedy = "Correct the name or the file, or choose other `columns`."
            raise AbsentColumnError(f"{self.path} has no column {name!r}. {hint} {remedy}", name)
        return places[0]


#: What pandas and Dask call an index that has no name.
_UNNAMED = re.compile(r"(?i:unnamed: 0(\.\d+)?|__index_level_\d+__|__null_dask_index__|)")
# These patterns match a column's name as `_words` gives it.
_ID_NAME = re.compile(r"(.* )?(id|uuid|guid)|id .*|#")
_KEY_NAME = re.compile(r"(.* )?key|index|idx")
_COUNTER_NAME = re.compile(r"(.* )?(no|nr|num|number|row|line|serial|index|#)")
_CODE_NAME = re.compile(r"(.* )?(zip5?|zipcode|postcode|postalcode|(?<!of )code|phone|fips)")
_LABEL_NAME = re.compile(r"(.* )?(labels?|class|cluster)|target|category")
#: Whole words only, since "lifetime" and "candidate" name amounts. The prefixes are those of usual
#: names that are written without a break, such as BIRTHDATE.
_DATE_NAME = re.compile(
    r"(.* )?((birth|order|ship|due|invoice|start|end|event|create|update|unix|utc)?"
    r"(date|time|datetime|timestamp)s?|\w*datum|fecha|dob|day|dt|ts|created|updated|joined)"
    r"\d*( .*)?"
)
#: A number in any notation, so that a column of them is refused and not left out.
_AMOUNT = re.compile(
    r"(?i)[-+−('$€£¥<>~ ]*(\d[\d.,' \xa0\u202f]*|[.,]\d+|inf)(e[-+]?\d+)?"
    r"[-)%$€£ \xa0]*( [^\d\s]{1,4})?"
)
_FRACTION = re.compile(r"(?i)[-+]?(\d*[.,]\d*[1-9]\d*|[\d.,]+e-\d+)")
_DATE = re.compile(r"\d{1,2}\.\d{1,2}\.\d{2,4}")
_COMPACT_DATE = re.compile(r"(19|20)\d\d(0[1-9]|1[0-2])[0-3]\d(\.0)?")
#: A spreadsheet's days from 1927 to 2064, or 9 digits and more: a Unix time after 1973.
_SERIAL_DATE = re.compile(r"([1-5]\d{4}|\d{9,})([.,]\d+)?|\d\.\d+e\+\d+")
#: Fewer cells than this are too often distinct, or all numbers, by chance.
ENOUGH_CELLS = 20
#: Text with more values than this would swamp a table's numbers as columns of 0 and 1.
_FEW_CATEGORIES = 20
_EMPTY = "empty"
#: Reasons to leave a column out that get a warning, since the column may look like a feature.
_SURPRISING = ("codes", "lists", _EMPTY)


class Layout(NamedTuple):
    """Where the features are, in every file of a table."""

    names: list[str]  #: The columns that hold the features.
    vector_length: int | None  #: If there is one, with a whole row in each cell.

    @property
    def n_features(self) -> int:
        return self.vector_length or len(self.names)

    @property
    def feature_names(self) -> tuple[str, ...] | None:
        return None if self.vector_length else tuple(self.names)


def layout_of(heads: Sequence[Head], options: ReadOptions) -> Layout:
    """The layout of a table, from the head of its first file and of each file with other types."""
    first, *others = heads
    for head in heads:
        head.null_values = options.null_values
    features = _features(heads, options)
    categories = set(map(first.place_of, options.categories))
    numeric = [i for i in features if i not in categories]
    first.check_features(numeric)
    names, length = [first.names[i] for i in features], None
    if any(_holds_vectors(*_filled(heads, i)) for i in numeric):
        if names[1:]:
            raise DataError(f"{first.path}: a column of vectors must be the only one in `columns`.")
        head, i = _filled(heads, features[0])
        if not (length := next(iter(vectors.lengths_of(head.sample(i))), 0)):
            raise DataError(
                f"{head.path}: column {names[0]!r} holds no vectors in its first "
                f"{len(head.sample(i)):,} rows. Remove those, or choose other `columns`."
            )
    layout = Layout(names, length)
    for head in others:
        check_further_columns(first, head, layout, options)
    options.listener.notice(f"Features: {_listed(names)}.")
    return layout


def check_further_columns(first: Head, later: Head, layout: Layout, options: ReadOptions) -> None:
    """Refuse a later file with a column that would be a feature if the first file had it."""
    if options.columns or layout.vector_length:
        return
    for i, name in enumerate(later.names):
        if name not in first.places and _why_not(later, i) is None:
            for feature in layout.names:  # If one was renamed, its absence is the clearer error.
                later.place_of(feature)
            raise AmbiguousInputError(
                f"{later.path} has the column {name!r}, which {first.path} lacks. Correct the "
                "files, or list the features in `columns`.",
                {"columns": layout.names},
                f"Left out: {name!r} is not in every file.",
            )


def scarce_columns(head: Head, options: ReadOptions) -> list[str]:
    """The columns that must be judged, and whose sample holds too few values for that."""
    if options.columns:
        return []
    names = (head.names[i] for i in _free(head, options) if len(head.cells(i)) < ENOUGH_CELLS)
    return [name for name in names if not _UNNAMED.fullmatch(name) and not head.places[name][1:]]


def _listed(names: list[str]) -> str:
    return ", ".join(map(repr, names[:50])) + (", …" if names[50:] else "")


def _free(head: Head, options: ReadOptions) -> list[int]:
    """The places of the columns that no setting names."""
    named = (options.id_column, *options.named.values(), *options.categories)
    taken = {head.place_of(name) for name in named if name is not None}
    return [i for i in range(len(head.names)) if i not in taken]


def _features(heads: Sequence[Head], options: ReadOptions) -> list[int]:
    head = heads[0]
    if not options.columns:
        return _guess_features(heads, options)
    features = list(map(head.place_of, options.columns))
    if options.id_column is not None and head.place_of(options.id_column) in features:
        raise SettingError(f"{options.id_column!r} is both `id_column` and in `columns`. Keep one.")
    return features


def _is_empty(head: Head, i: int) -> bool:
    """Whether neither a column's type nor its first cells show what it holds."""
    return pa.types.is_null(head.types[i]) or (is_text(head.types[i]) and not head.cells(i))


def _filled(heads: Sequence[Head], i: int) -> tuple[Head, int]:
    """The first file's column i or, if that is empty, the same column in a later file."""
    name = heads[0].names[i]
    later = ((head, head.place_of(name)) for head in heads[1:] if name in head.places)
    if _is_empty(heads[0], i):
        return next((column for column in later if not _is_empty(*column)), (heads[0], i))
    return heads[0], i


def _holds_vectors(head: Head, i: int) -> bool:
    return vectors.holds_vectors(head.types[i], head.cells(i) if is_text(head.types[i]) else [])


def _words(name: str) -> str:
    """A name in lower case with spaces between its words, such as "order id" for "OrderID"."""
    return " ".join(re.findall(r"[^\W_]+|#", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))).lower()


def _is_prose(cells: list[str]) -> bool:
    """Whether cells are text. A word or two among many different numbers stand for gaps."""
    amounts = [cell for cell in cells if _AMOUNT.fullmatch(cell) and not _DATE.fullmatch(cell)]
    n_numbers = len(set(amounts))
    return 2 * len(amounts) < len(cells) and n_numbers < 4 * (len(set(cells)) - n_numbers)


def _density(cells: list[str]) -> float:
    """The fraction of their range that distinct integers fill. It is 0 for any other cells."""
    if not cells or not all(map(str.isdecimal, cells)) or len(set(cells)) < len(cells):
        return 0
    values = list(map(int, cells))
    return len(values) / (max(values) - min(values) + 1)


def _why_not(head: Head, i: int) -> str | None:
    """Why a column is certainly no numeric feature, or None if it may be one."""
    name, kind = head.names[i], head.types[i]
    if name in head.asides:
        return head.asides[name]
    if _holds_vectors(head, i):
        return "lists of numbers"
    if _is_empty(head, i):
        return _EMPTY
    if not (is_text(kind) or is_number(kind)):
        has_floats = vectors.is_list(kind) and re.search("float|double", str(kind))
        return f"lists in the type {kind}" if has_floats else f"of type {kind}"
    cells, words = head.cells(i), _words(name)
    if _UNNAMED.fullmatch(name):
        return "an id"
    if is_text(kind) and _is_prose(cells):
        return "an id" if _ID_NAME.fullmatch(words) else "text"
    if any(map(_FRACTION.fullmatch, cells)):
        return None
    is_key = _KEY_NAME.fullmatch(words) and cells[1:] and _density(cells)
    is_counter = _COUNTER_NAME.fullmatch(words) and cells[3:] and _density(cells) == 1
    if _ID_NAME.fullmatch(words) or is_key or is_counter:
        return "an id"
    if all(map(str.isdecimal, cells)) and any(cell[0] == "0" and cell[2:] for cell in cells):
        return "codes with leading zeros"
    if _CODE_NAME.fullmatch(words) or (cells and all(map(_COMPACT_DATE.fullmatch, cells))):
        return "codes or dates"
    return None


def _looks_like_ids(cells: list[str]) -> bool:
    density = _density(cells)
    if not density or len(cells) < ENOUGH_CELLS:
        return density == 1 and len(cells) >= 4
    # Measurements this dense would have n * density / 2 repeats, and none once in e**10 samples.
    is_too_dense = len(cells) * density >= 20
    is_long = min(map(len, cells)) == max(6, *map(len, cells))
    return is_too_dense or is_long or cells == sorted(cells, key=int)


def _doubt(head: Head, i: int) -> str | None:
    """What a column of numbers may hold instead of a feature, or None if nothing suggests that."""
    cells, words = head.cells(i), _words(head.names[i])
    has_fractions = any(map(_FRACTION.fullmatch, cells))
    if _LABEL_NAME.fullmatch(words) and not has_fractions:
        return "known labels"
    if _DATE_NAME.fullmatch(words) and _are_mostly(_SERIAL_DATE, cells):
        return "dates"
    if _ID_NAME.fullmatch(words) or _looks_like_ids(cells):
        return "ids"
    if _KEY_NAME.fullmatch(words) and not has_fractions:
        return "ids"
    if _COUNTER_NAME.fullmatch(words) and _are_mostly(re.compile(r"\d{5,}(\.0)?"), cells):
        return "ids"
    if all(map(str.isdecimal, cells)) and any(cell[0] == "0" and cell[1:] for cell in cells):
        return "codes"
    return None


def _are_mostly(pattern: re.Pattern[str], cells: list[str]) -> bool:
    """Whether nine cells in ten match. The others may be placeholders, such as 0."""
    return sum(map(bool, map(pattern.fullmatch, cells))) > 0.9 * len(cells)


def _guess_features(heads: Sequence[Head], options: ReadOptions) -> list[int]:
    first, names = heads[0], heads[0].names
    columns = {i: _filled(heads, i) for i in _free(first, options)}
    categories = list(map(first.place_of, options.categories))
    reasons = {i: why for i, column in columns.items() if (why := _why_not(*column))}
    features = [i for i in columns if i not in reasons]
    first.check_features(features)  # A row of data may stand where the header should.
    doubts = {i: what for i in features if len(columns) > 1 and (what := _doubt(*columns[i]))}
    lists = [i for i in reasons if _holds_vectors(*columns[i])]
    lengths = {i: vectors.usual_length(columns[i][0].sample(columns[i][1])) for i in lists}
    # Lists of many lengths, such as tags, can be no features.
    lists = [i for i in lists if lengths[i] is not None or not features]
    if lists[1:] or (lists and vectors.is_short(lengths[lists[0]] or 0, len(features))):
        longest = max(lists, key=lambda i: lengths[i] or 0)
        is_short = vectors.is_short(lengths[longest] or 0, len(features))
        likeliest = (
            ([i for i in features if i not in doubts] or features) if is_short else [longest]
        )
        raise AmbiguousInputError(
            f"{first.path} has vectors in {_listed([names[i] for i in lists])}, and "
            f"{len(features)} columns of numbers. List the features in `columns`: one column of "
            "vectors, or columns of numbers.",
            {"columns": [names[i] for i in likeliest]},
            f"Left out: {_listed([names[i] for i in (*lists, *features) if i not in likeliest])}. "
            "The features are either one column of vectors, or columns of numbers.",
        )
    if lists:
        features = lists
        reasons = {i: "the vectors are the features" for i in columns if i not in lists}
    elif doubts:
        raise _in_doubt(first, features, doubts, options)
    left_out = ", ".join(f"{names[i]!r} ({why})" for i, why in reasons.items())
    if not features and not categories:
        raise DataError(
            f"{first.path} has no column to cluster. It has {left_out[:500] or 'none to spare'}. "
            "Name them with `columns`, or set `separator` or `skip_rows`."
        )
    for i, why in reasons.items():
        if why.startswith(_SURPRISING) and names[i]:
            message = f"Column {names[i]!r} is left out ({why}). To use it, set `columns`."
            options.listener.warning(message)
    if left_out:
        options.listener.notice(f"Left out: {left_out}.")
    return sorted({*features, *categories})


def _in_doubt(
    head: Head, features: list[int], doubts: dict[int, str], options: ReadOptions
) -> AmbiguousInputError:
    listed = ", ".join(f"{head.names[i]!r} may hold {what}" for i, what in doubts.items())
    rest = [head.names[i] for i in features if i not in doubts]
    has_ids = "ids" in doubts.values() and options.id_column is None
    return AmbiguousInputError(
        f"{head.path}: not every column of numbers looks like a feature: {listed[:500]}. List the "
        f"features in `columns`{', or name the ids as `id_column`' if has_ids else ''}. "
        "`kmeans-dask init` writes a job that does.",
        {"columns": rest or [head.names[i] for i in features]},
        f"{'Left out' if rest else 'Check these'}: {listed[:500]}.",
    )


def likely_id(head: Head, layout: Layout) -> str | None:
    """The first column, of those that are not features, with a different value in every row."""
    features = set(layout.names)
    for i, name in enumerate(head.names):
        if name in features or _UNNAMED.fullmatch(name) or _holds_vectors(head, i):
            continue
        cells = head.cells(i)
        is_unique = cells and len(set(cells)) == len(head.sample(i))
        if is_unique and not _are_mostly(_FRACTION, cells):
            return name
    return None


def few_valued(head: Head) -> dict[str, int]:
    """The columns of text in which a few values repeat, with how many those are."""
    texts = (
        i for i, kind in enumerate(head.types) if is_text(kind) and _why_not(head, i) == "text"
    )
    counts = {i: len(set(head.cells(i))) for i in texts}
    return {
        head.names[i]: count
        for i, count in counts.items()
        if 1 < count <= min(_FEW_CATEGORIES, len(head.cells(i)) // 2)
    }
