"""Choosing the feature columns of a table, from the columns' types, names and first values.

docs/tables.md lists the rules. A column that is certainly no feature is left out. A column that may
or may not be one raises `AmbiguousInputError`, whose suggestion `kmeans-dask init` follows.

The last functions do the same for the pandas and Arrow columns of a frame in memory, and convert
them to a matrix.
"""

import functools
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kmeans_dask import errors
from kmeans_dask.backends.reference.arrays import Array, ceil_div
from kmeans_dask.errors import AmbiguousInputError, DataError
from kmeans_dask.io.options import ReadOptions
from kmeans_dask.io.tables import cells
from kmeans_dask.io.tables.cells import is_number, is_text

#: A file's sample has about this many cells, within these bounds on its rows. Judging a sample of
#: that size takes a fraction of a second.
_SAMPLE_CELLS, _FEWEST_ROWS, _MOST_ROWS = 2**19, 256, 4096
#: This many cells take about 60 MB as Python strings, so a very wide table gets still fewer rows.
_MOST_CELLS = 2**20
#: The first characters of a cell, which are enough to show what kind of value it holds.
_PREFIX_LENGTH = 64


class TableSample(ABC):
    """The columns of one file of a table: their names, their types and their first cells."""

    def __init__(
        self, path: str, names: list[str], types: list[Any], null_values: tuple[str, ...]
    ) -> None:
        self.path, self.names, self._null_values = path, names, null_values
        self.types = types  #: The Arrow type of each column.
        #: The columns that the file's metadata rules out as features, each with the reason.
        self.excluded: dict[str, str] = {}
        self._samples: dict[int, Any] = {}
        self._values: dict[int, list[str]] = {}

    @property
    def sample_rows(self) -> int:
        """The number of rows to sample. A wide table gets fewer than a narrow one."""
        size = min(max(_SAMPLE_CELLS // len(self.names), _FEWEST_ROWS), _MOST_ROWS)
        return min(size, ceil_div(_MOST_CELLS, len(self.names)))

    @abstractmethod
    def sample(self, i: int) -> Any:
        """Return the first cells of column `i`, as an Arrow array."""

    def values(self, i: int) -> list[str]:
        """Return the sample of column `i` as short strings, without cells that seem to be missing.

        The list is empty for a column that does not hold text, numbers or times.
        """
        kind = self.types[i]
        is_printable = is_text(kind) or is_number(kind) or pa.types.is_temporal(kind)
        if is_printable and i not in self._values:
            sample = self.sample(i)
            sample = sample.cast(pa.float32()) if pa.types.is_float16(kind) else sample
            text = cells.likely_values(sample, self._null_values)
            values = pc.utf8_slice_codeunits(text, 0, _PREFIX_LENGTH).to_pylist()
            # Arrow prints 7.0 as "7", which would make measurements look like ids or codes.
            is_float = pa.types.is_floating(kind)
            self._values[i] = [str(float(value)) for value in values] if is_float else values
        return self._values.get(i, [])

    def check_features(self, features: list[int]) -> None:  # noqa: B027  Optional to override.
        """Raise if the columns at the positions `features` might be misread without any error.

        By default it does nothing. A text file checks that its header is not a row of data, and
        that the dots in its numbers are not thousands marks.
        """

    @functools.cached_property
    def positions(self) -> dict[str, list[int]]:
        """The positions of the columns, by name. A file may have two columns of one name."""
        positions: dict[str, list[int]] = {}
        for i, name in enumerate(self.names):
            positions.setdefault(name, []).append(i)
        return positions

    def position_of(self, name: str) -> int:
        """Return the position of a column. Raise unless exactly one column has that name."""
        positions = self.positions.get(cells.clean(name), [])
        if len(positions) > 1:
            raise DataError(f"{self.path} has {len(positions)} columns named {name!r}. Rename one.")
        if not positions:
            hint = errors.did_you_mean(name, self.names)
            remedy = f"{hint} Correct the name or the file, or choose other `columns`."
            raise errors.AbsentColumnError(f"{self.path} has no column {name!r}. {remedy}", name)
        return positions[0]

    def likely_categories(self) -> dict[str, int]:
        """Return the text columns in which a few values repeat, each with its number of values."""
        counts = {}
        for i, name in enumerate(self.names):
            if is_text(self.types[i]) and _reason_to_leave_out(self, i) == "text":
                values = self.values(i)
                if 1 < len(set(values)) <= min(_FEW_CATEGORIES, len(values) // 2):
                    counts[name] = len(set(values))
        return counts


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
#: A number in any notation, such as "(1,234)" or "5 €". A column of these counts as a feature, so
#: that the user gets an error about the notation and the column is not silently left out.
_AMOUNT = re.compile(
    r"(?i)[-+−('$€£¥<>~ ]*(\d[\d.,' \xa0\u202f]*|[.,]\d+|inf)(e[-+]?\d+)?"
    r"[-)%$€£ \xa0]*( [^\d\s]{1,4})?"
)
_FRACTION = re.compile(r"(?i)[-+]?(\d*[.,]\d*[1-9]\d*|[\d.,]+e-\d+)")
_DATE = re.compile(r"\d{1,2}\.\d{1,2}\.\d{2,4}")
_COMPACT_DATE = re.compile(r"(19|20)\d\d(0[1-9]|1[0-2])[0-3]\d(\.0)?")
#: A date as a number: a spreadsheet's day count from 1927 to 2064, or a Unix time after 1973.
_SERIAL_DATE = re.compile(r"([1-5]\d{4}|\d{9,})([.,]\d+)?|\d\.\d+e\+\d+")
#: The values that are needed to judge a column. Fewer are too often all distinct, or all numbers.
ENOUGH_VALUES = 20
#: The most categories for which `one_hot` is suggested. More would outweigh the numeric features.
_FEW_CATEGORIES = 20
_EMPTY = "empty"
#: Leaving a column out for one of these reasons gets a warning, since it may look like a feature.
_SURPRISING = ("codes", "lists", _EMPTY)


class FeatureColumns(NamedTuple):
    """The columns that hold a table's features: several of numbers, or one of vectors."""

    names: list[str]
    vector_length: int | None  #: The number of features, if they are one column of vectors.

    @property
    def feature_names(self) -> tuple[str, ...] | None:
        return None if self.vector_length else tuple(self.names)


def choose_features(files: Sequence[TableSample], options: ReadOptions) -> FeatureColumns:
    """Return the table's feature columns: those in `options.columns`, or else a guess.

    `files` holds the table's first file, and any later files that have other columns or types.
    """
    first, *others = files
    if options.columns:
        features = list(map(first.position_of, options.columns))
        if (ids := options.id_column) is not None and first.position_of(ids) in features:
            raise errors.SettingError(f"{ids!r} is both `id_column` and in `columns`. Keep one.")
    else:
        features = _guess_features(files, options)
    categories = set(map(first.position_of, options.categories))
    numeric = [i for i in features if i not in categories]
    first.check_features(numeric)
    names, length = [first.names[i] for i in features], None
    if any(_holds_vectors(*_first_filled(files, i)) for i in numeric):
        if names[1:]:
            raise DataError(f"{first.path}: a column of vectors must be the only one in `columns`.")
        file, i = _first_filled(files, features[0])
        if not (length := next(iter(cells.lengths_of(file.sample(i))), 0)):
            raise DataError(
                f"{file.path}: column {names[0]!r} holds no vectors in its first "
                f"{len(file.sample(i)):,} rows. Remove those, or choose other `columns`."
            )
    chosen = FeatureColumns(names, length)
    for file in others:
        check_later_columns(first, file, chosen, options)
    options.listener.notice(f"Features: {_listed(names)}.")
    return chosen


def check_later_columns(
    first: TableSample, later: TableSample, chosen: FeatureColumns, options: ReadOptions
) -> None:
    """Raise if the file `later` has a likely feature column that the table's `first` file lacks.

    Nothing is checked if `options.columns` lists the features, or if the `chosen` features are one
    column of vectors.
    """
    if options.columns or chosen.vector_length:
        return
    for i, name in enumerate(later.names):
        if name not in first.positions and _reason_to_leave_out(later, i) is None:
            for feature in chosen.names:  # If one was renamed, its absence is the clearer error.
                later.position_of(feature)
            raise AmbiguousInputError(
                f"{later.path} has the column {name!r}, which {first.path} lacks. Correct the "
                "files, or list the features in `columns`.",
                {"columns": chosen.names},
                f"Left out: {name!r} is not in every file.",
            )


def undersampled_columns(file: TableSample, options: ReadOptions) -> list[str]:
    """Return the columns that may be features, but have too few sampled values to tell.

    The list is empty if `options.columns` lists the features.
    """
    candidates = [] if options.columns else _unassigned(file, options)
    names = (file.names[i] for i in candidates if len(file.values(i)) < ENOUGH_VALUES)
    return [name for name in names if not _UNNAMED.fullmatch(name) and not file.positions[name][1:]]


def _listed(names: list[str]) -> str:
    return ", ".join(map(repr, names[:50])) + (", …" if names[50:] else "")


def _unassigned(file: TableSample, options: ReadOptions) -> list[int]:
    """Return the positions of the columns that are not ids, weights, known labels or categories."""
    named = (options.id_column, *options.named.values(), *options.categories)
    taken = {file.position_of(name) for name in named if name is not None}
    return [i for i in range(len(file.names)) if i not in taken]


def _is_empty(file: TableSample, i: int) -> bool:
    """Return whether neither a column's type nor its sample shows what it holds."""
    return pa.types.is_null(file.types[i]) or (is_text(file.types[i]) and not file.values(i))


def _first_filled(files: Sequence[TableSample], i: int) -> tuple[TableSample, int]:
    """Return the first file in which a column is not empty, and the column's position there.

    `i` is its position in `files[0]`. If it is empty in every file, return `files[0]` and `i`.
    """
    name = files[0].names[i]
    later = ((file, file.position_of(name)) for file in files[1:] if name in file.positions)
    filled = (column for column in later if not _is_empty(*column))
    return next(filled, (files[0], i)) if _is_empty(files[0], i) else (files[0], i)


def _holds_vectors(file: TableSample, i: int) -> bool:
    return cells.holds_vectors(file.types[i], file.values(i) if is_text(file.types[i]) else [])


def _words(name: str) -> str:
    """Return a name in lower case with spaces between its words: "order id" for "OrderID"."""
    return " ".join(re.findall(r"[^\W_]+|#", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))).lower()


def _is_prose(values: list[str]) -> bool:
    """Return whether a column holds text, and not numbers with a few words for missing values."""
    amounts = [value for value in values if _AMOUNT.fullmatch(value) and not _DATE.fullmatch(value)]
    n_numbers = len(set(amounts))
    return 2 * len(amounts) < len(values) and n_numbers < 4 * (len(set(values)) - n_numbers)


def _density(values: list[str]) -> float:
    """Return the number of cells divided by the size of their range, as 0.6 for "1", "2" and "5".

    Return 0 unless the cells are distinct integers without a sign.
    """
    if not values or not all(map(str.isdecimal, values)) or len(set(values)) < len(values):
        return 0
    return len(values) / (max(map(int, values)) - min(map(int, values)) + 1)


def _reason_to_leave_out(file: TableSample, i: int) -> str | None:
    """Return why a column is certainly not a numeric feature, or None if it may be one."""
    name, kind = file.names[i], file.types[i]
    if name in file.excluded:
        return file.excluded[name]
    if _holds_vectors(file, i):
        return "lists of numbers"
    if _is_empty(file, i):
        return _EMPTY
    if not (is_text(kind) or is_number(kind)):
        has_floats = cells.is_list(kind) and re.search("float|double", str(kind))
        return f"lists in the type {kind}" if has_floats else f"of type {kind}"
    values, words = file.values(i), _words(name)
    if _UNNAMED.fullmatch(name):
        return "an id"
    if is_text(kind) and _is_prose(values):
        return "an id" if _ID_NAME.fullmatch(words) else "text"
    if any(map(_FRACTION.fullmatch, values)):
        return None
    is_key = _KEY_NAME.fullmatch(words) and values[1:] and _density(values)
    is_counter = _COUNTER_NAME.fullmatch(words) and values[3:] and _density(values) == 1
    if _ID_NAME.fullmatch(words) or is_key or is_counter:
        return "an id"
    if all(map(str.isdecimal, values)) and any(value[0] == "0" and value[2:] for value in values):
        return "codes with leading zeros"
    if _CODE_NAME.fullmatch(words) or (values and all(map(_COMPACT_DATE.fullmatch, values))):
        return "codes or dates"
    return None


def _looks_like_ids(values: list[str]) -> bool:
    """Return whether a column's sampled cells look like ids.

    They must be distinct integers. They must also be sorted, or all have the same width of six
    digits or more, or lie so close together that measurements would have repeated. A small sample
    must be four or more consecutive integers.
    """
    density = _density(values)
    if not density or len(values) < ENOUGH_VALUES:
        return density == 1 and len(values) >= 4
    # n measurements of this density would have about n * density / 2 repeats. The chance of no
    # repeat is then at most e**-10.
    is_too_dense = len(values) * density >= 20
    is_long = min(map(len, values)) == max(6, *map(len, values))
    return is_too_dense or is_long or values == sorted(values, key=int)


def _suspected_content(file: TableSample, i: int) -> str | None:
    """Return what a numeric column may hold instead of a feature, such as "dates", or None."""
    values, words = file.values(i), _words(file.names[i])
    has_fractions = any(map(_FRACTION.fullmatch, values))
    if _LABEL_NAME.fullmatch(words) and not has_fractions:
        return "known labels"
    if _DATE_NAME.fullmatch(words) and _are_mostly(_SERIAL_DATE, values):
        return "dates"
    is_key = _KEY_NAME.fullmatch(words) and not has_fractions
    is_counter = _COUNTER_NAME.fullmatch(words) and _are_mostly(re.compile(r"\d{5,}(\.0)?"), values)
    if _ID_NAME.fullmatch(words) or is_key or is_counter or _looks_like_ids(values):
        return "ids"
    if all(map(str.isdecimal, values)) and any(value[0] == "0" and value[1:] for value in values):
        return "codes"
    return None


def _are_mostly(pattern: re.Pattern[str], values: list[str]) -> bool:
    """Return whether over nine cells in ten match. The others may be placeholders, such as 0."""
    return sum(map(bool, map(pattern.fullmatch, values))) > 0.9 * len(values)


def _guess_features(files: Sequence[TableSample], options: ReadOptions) -> list[int]:
    """Return the positions of the feature columns, and tell the listener which are left out."""
    first, names = files[0], files[0].names
    columns = {i: _first_filled(files, i) for i in _unassigned(first, options)}
    categories = list(map(first.position_of, options.categories))
    reasons = {i: why for i, column in columns.items() if (why := _reason_to_leave_out(*column))}
    features = [i for i in columns if i not in reasons]
    first.check_features(features)  # Check the header first: the names may be a row of data.
    suspects = features if len(columns) > 1 else []
    doubts = {i: what for i in suspects if (what := _suspected_content(*columns[i]))}
    undoubted = [i for i in features if i not in doubts]
    lists = [i for i in reasons if _holds_vectors(*columns[i])]
    lengths = {i: cells.usual_length(columns[i][0].sample(columns[i][1])) for i in lists}
    # Lists of varying length, such as tags, cannot be features.
    if lists := [i for i in lists if lengths[i] is not None or not features]:
        longest = max(lists, key=lambda i: lengths[i] or 0)
        if (are_short := cells.is_short(lengths[longest] or 0, len(features))) or lists[1:]:
            likeliest = (undoubted or features) if are_short else [longest]
            rest = [names[i] for i in (*lists, *features) if i not in likeliest]
            raise AmbiguousInputError(
                f"{first.path} has vectors in {_listed([names[i] for i in lists])}, and "
                f"{len(features)} columns of numbers. List the features in `columns`: one column "
                "of vectors, or columns of numbers.",
                {"columns": [names[i] for i in likeliest]},
                f"Left out: {_listed(rest)}. The features are either one column of vectors, or "
                "columns of numbers.",
            )
        features = lists
        reasons = {i: "the vectors are the features" for i in columns if i not in lists}
    elif doubts:
        listed = ", ".join(f"{names[i]!r} may hold {what}" for i, what in doubts.items())[:500]
        has_ids = "ids" in doubts.values() and options.id_column is None
        raise AmbiguousInputError(
            f"{first.path}: not every column of numbers looks like a feature: {listed}. List the "
            f"features in `columns`{', or name the ids as `id_column`' if has_ids else ''}. "
            "`kmeans-dask init` writes a job that does.",
            {"columns": [names[i] for i in undoubted or features]},
            f"{'Left out' if undoubted else 'Check these'}: {listed}.",
        )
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


def likely_id(file: TableSample, chosen: FeatureColumns) -> str | None:
    """Return the name of a column that could serve as `id_column`, or None.

    It is the first named column that is not among the `chosen` features, has a different value in
    every sampled row, and holds neither vectors nor mostly fractions.
    """
    features = set(chosen.names)
    for i, name in enumerate(file.names):
        if name in features or _UNNAMED.fullmatch(name) or _holds_vectors(file, i):
            continue
        values = file.values(i)
        is_unique = values and len(set(values)) == len(file.sample(i))
        if is_unique and not _are_mostly(_FRACTION, values):
            return name
    return None


#: The label and the cells of each column of a frame.
LabelledColumns = list[tuple[Any, Any]]
#: The first cells of a frame's column, which show whether it holds vectors and how long they are.
FRAME_SAMPLE_ROWS = 256
#: Values of vectors that are converted at once, so that the only whole copy is the result.
_BATCH_VALUES = 2**22


def _holds_numbers(column: Any) -> bool:
    """Return whether a pandas or Arrow column has a numeric type."""
    return column.dtype.kind in "iuf" if hasattr(column, "iloc") else is_number(column.type)


def _plain_rows(column: Any, rows: slice) -> Any:
    """Return a row range of a pandas or Arrow column as one plain Arrow array.

    A column that mixes types raises Arrow's error, where `in_arrow` would turn it into text.
    """
    part = getattr(column, "iloc", column)[rows]
    is_arrow = isinstance(part, pa.Array | pa.ChunkedArray)
    return cells.plain(part if is_arrow else pa.array(part, from_pandas=True))


def _vector_length(column: Any) -> int | None:
    """Return the length of the vectors in a column's first rows, or None if it holds none."""
    try:
        sample = _plain_rows(column, slice(FRAME_SAMPLE_ROWS))
    except pa.ArrowException:  # The column mixes objects of several types.
        return None
    texts = sample.drop_null().to_pylist() if is_text(sample.type) else []
    has_vectors = cells.holds_vectors(sample.type, [text[:_PREFIX_LENGTH] for text in texts])
    return next(iter(cells.lengths_of(sample)), None) if has_vectors else None


def vector_column(columns: LabelledColumns, options: ReadOptions) -> tuple[Any, Any, int] | None:
    """Return the label and cells of the frame's column that holds vectors, and the vectors' length.

    Return None if no column holds vectors. Raise if other columns may be the features too.
    """
    found = [(name, own, length) for name, own in columns if (length := _vector_length(own))]
    if not found:
        return None
    n_numeric = sum(_holds_numbers(own) for _, own in columns)
    has_others = options.columns[1:] if options.columns else cells.is_short(found[0][2], n_numeric)
    if found[1:] or has_others:
        raise AmbiguousInputError(
            f"X has vectors in the columns {[name for name, *_ in found]}, beside other features. "
            "Pass the features alone, or name them in `columns`."
        )
    return found[0]


def vectors_in(column: Any, where: str, length: int) -> Array:
    """Convert a column of vectors of one length to a matrix. `where` names it in messages."""
    rows = np.empty((len(column), length), np.float16)
    step = max(1, _BATCH_VALUES // length)
    for start in range(0, len(column), step):
        try:
            batch = _plain_rows(column, slice(start, start + step))
            rows = rows.astype(np.result_type(rows, cells.float_type(batch.type)), copy=False)
            rows[start : start + step] = cells.as_matrix(batch, length, rows.dtype)
        except (cells.BadCellError, pa.ArrowException) as error:
            row = f", row {start + error.row}" if isinstance(error, cells.BadCellError) else ""
            raise DataError(f"{where}{row}: {error}. Give each row a vector of numbers.") from error
    return rows


def numbers_in(columns: LabelledColumns) -> Array:
    """Convert labelled Arrow columns to one matrix of floats, with NaN for missing values."""
    types = (cells.float_type(cells.plain_type(column.type)) for _, column in columns)
    rows = np.empty((len(columns[0][1]), len(columns)), np.result_type(np.float32, *types))
    for j, (name, column) in enumerate(columns):
        try:
            rows[:, j] = cells.as_numbers(column)
        except cells.BadCellError as error:
            raise DataError(
                f"X, row {error.row}, column {name!r}: {error}. Only real numbers can be "
                "clustered: convert it, or leave it out with `columns`."
            ) from error
    return rows
