"""Which of a table's columns are features, judged from their names and first rows."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import pyarrow as pa

from kmeans_dask.data.request import Request
from kmeans_dask.data.tables import vectors
from kmeans_dask.data.tables.cells import is_number, is_text
from kmeans_dask.data.tables.heads import Head
from kmeans_dask.errors import AmbiguousInputError, DataError, SettingError
from kmeans_dask.events import Listener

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
#: Text with more values than this would swamp a table's numbers as columns of 0 and 1.
_FEW_CATEGORIES = 20
_CODE_NAME = re.compile(r"(?i)(.*[\W_])?(zip|zipcode|postcode|code|phone)")


class Layout(NamedTuple):
    """What the first file with rows says of all."""

    names: list[str]  #: The columns that hold the features.
    vector_length: int | None  #: If there is one, with a whole row in each cell.

    @property
    def n_features(self) -> int:
        return self.vector_length or len(self.names)

    @property
    def feature_names(self) -> tuple[str, ...] | None:
        return None if self.vector_length else tuple(self.names)


def layout_of(heads: Sequence[Head], request: Request) -> Layout:
    head = heads[0]
    features = _features(head, request)
    categories = set(map(head.place_of, request.categories))
    head.check_features([i for i in features if i not in categories])
    names, length = [head.names[i] for i in features], None
    if any(_holds_vectors(head, i) for i in features if i not in categories):
        if names[1:]:
            raise DataError(f"{head.path}: a column of vectors must be the only one in `columns`.")
        sample = head.sample(features[0])
        if not (length := next(iter(vectors.lengths_of(sample)), 0)):
            raise DataError(
                f"{head.path}: column {names[0]!r} holds no vectors in its first {len(sample):,} "
                "rows. Remove those, or choose other `columns`."
            )
    listed = ", ".join(map(repr, names[:50])) + (", …" if names[50:] else "")
    request.listener.notice(f"Features: {listed}.")
    return Layout(names, length)


def _features(head: Head, request: Request) -> list[int]:
    ids = [] if request.id_column is None else [head.place_of(request.id_column)]
    special = [*ids, *map(head.place_of, request.named.values())]
    if not request.columns:
        categories = list(map(head.place_of, request.categories))
        return _guess_features(head, special, categories, request.listener)
    features = list(map(head.place_of, request.columns))
    if set(ids) & set(features):
        raise SettingError(f"{request.id_column!r} is both `id_column` and in `columns`. Keep one.")
    return features


def _holds_vectors(head: Head, i: int) -> bool:
    return vectors.holds_vectors(head.types[i], head.cells(i) if is_text(head.types[i]) else [])


def why_not(head: Head, i: int) -> str | None:
    """Why a column is not taken for a feature."""
    name, kind = head.names[i], head.types[i]
    if name in head.asides:
        return head.asides[name]
    if _holds_vectors(head, i):
        return "lists of numbers"
    if not (is_text(kind) or is_number(kind) or pa.types.is_null(kind)):
        has_floats = vectors.is_list(kind) and re.search("float|double", str(kind))
        return f"lists in the type {kind}" if has_floats else f"of type {kind}"
    cells = head.cells(i)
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


def _reasons(head: Head, free: list[int], listener: Listener) -> dict[int, str]:
    """Why each of the free columns that is no feature is left out."""
    with_vectors = [i for i in free if _holds_vectors(head, i)]
    found = {i: why_not(head, i) for i in free}
    n_numeric = list(found.values()).count(None)
    for i in with_vectors:
        # A short list may be a few tags or a place's coordinates, beside the real features.
        if vectors.usual_length(head.sample(i)) <= n_numeric:
            if is_text(head.types[i]):
                continue
            if n_numeric:
                listener.warning(
                    f"The features are the vectors in {head.names[i]!r}, and not the {n_numeric} "
                    "columns of numbers. Set `columns` to choose."
                )
        if others := [head.names[other] for other in with_vectors if other != i]:
            listener.warning(
                f"The features are the vectors in {head.names[i]!r}, and not those in "
                f"{others[0]!r}. Set `columns` to choose."
            )
        return {other: "the vectors are the features" for other in free if other != i}
    return {i: why for i, why in found.items() if why}


def _guess_features(
    head: Head, special: Sequence[int], categories: Sequence[int], listener: Listener
) -> list[int]:
    names = head.names
    free = [i for i in range(len(names)) if i not in special]
    reasons = _reasons(head, [i for i in free if i not in categories], listener)
    features = [i for i in free if i not in reasons]
    left_out = ", ".join(f"{names[i]!r} ({why})" for i, why in reasons.items())
    if not features:
        raise DataError(
            f"{head.path} has no column to cluster. It has {left_out[:500] or 'none to spare'}. "
            "Name them with `columns`, or set `separator` or `skip_rows`."
        )
    if doubtful := [i for i in features if features[1:] and _might_be_id(head.cells(i))]:
        name = names[doubtful[0]]
        rest = [names[i] for i in features if i not in doubtful]
        raise AmbiguousInputError(
            f"{head.path}: column {name!r} holds distinct whole numbers, as an id does. Name it "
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


def likely_id(head: Head, layout: Layout) -> str | None:
    """The first column, of those that are not features, that has no value twice."""
    for i, name in enumerate(head.names):
        if name in layout.names or _UNNAMED.fullmatch(name) or _holds_vectors(head, i):
            continue
        if head.cells(i) and len(set(head.cells(i))) == len(head.cells(i)):
            return name
    return None


def few_valued(head: Head) -> dict[str, int]:
    """The columns of text in which a few values repeat, with how many those are."""
    texts = (i for i, kind in enumerate(head.types) if is_text(kind) and why_not(head, i) == "text")
    counts = {i: len(set(head.cells(i))) for i in texts}
    return {
        head.names[i]: count
        for i, count in counts.items()
        if 1 < count <= min(_FEW_CATEGORIES, len(head.cells(i)) // 2)
    }
