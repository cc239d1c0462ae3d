"""`Prepare`: the settings for a table's gaps, skew and categories, and their check."""

import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, get_args

from kmeans_dask import defaults
from kmeans_dask.errors import SettingError
from kmeans_dask.io.source import Source

#: By name, or by number from 0.
ColumnKey = str | int


@dataclass(frozen=True)
class Prepare:
    """Steps that are fitted before the clusters and saved with them, as an estimator's `prepare`.

    Their order is: impute, log, one-hot, the estimator's `scale`, column weights, PCA. Columns go
    by name or else, if no column has such a name, by number from 0.

    Parameters
    ----------
    impute : "none", "mean" or "median"
        What fills a gap in a column of numbers. Among categories, a gap is then one more of them.
    log : columns
        They become log(1 + x), and -log(1 - x) where x is negative.
    one_hot : columns
        Each gives way to a column of 0 and 1 for each of its categories, of which it may have 500.
        A category that the fit did not see has 0 in all of them.
    column_weights : dict of columns and positive numbers
        They multiply the scaled columns.
    pca : int or None
        The number of principal components to keep.
    """

    impute: defaults.Impute | None = "none"
    log: Sequence[ColumnKey] | None = None
    one_hot: Sequence[ColumnKey] | None = None
    column_weights: Mapping[ColumnKey, float] | None = None
    pca: int | None = None

    def __post_init__(self) -> None:
        if self.impute not in (None, *get_args(defaults.Impute)):
            raise SettingError(f"impute must be 'none', 'mean' or 'median', not {self.impute!r}.")
        is_count = isinstance(self.pca, numbers.Integral) and not isinstance(self.pca, bool)
        if self.pca is not None and not (is_count and self.pca >= 1):
            raise SettingError(f"pca must be a whole number of at least 1, not {self.pca!r}.")
        weights = self.column_weights or {}
        if not isinstance(weights, Mapping) or not all(map(_is_positive, weights.values())):
            raise SettingError(
                f"column_weights must give columns finite numbers above zero, not {weights!r}. "
                "To give a column no weight, leave it out of the input."
            )
        columns = _columns("column_weights", weights)
        plain = {
            "impute": self.impute or "none",
            "log": _columns("log", self.log),
            "one_hot": _columns("one_hot", self.one_hot),
            "column_weights": dict(zip(columns, map(float, weights.values()), strict=True)),
        }
        for name, value in plain.items():
            object.__setattr__(self, name, value)


Prepare.__module__ = "kmeans_dask"  # A pickle names no private module.


class Places(NamedTuple):
    """The columns of a `Prepare`, as numbers in one input."""

    log: list[int]
    one_hot: list[int]
    weights: dict[int, float]

    @classmethod
    def of(cls, prepare: Prepare, source: Source) -> "Places":
        log = [_place("log", key, source) for key in prepare.log or ()]
        one_hot = [_place("one_hot", key, source) for key in prepare.one_hot or ()]
        given = (prepare.column_weights or {}).items()
        weights = {_place("column_weights", key, source): weight for key, weight in given}
        if both := set(log) & set(one_hot):
            raise SettingError(
                f"{column_called(source, min(both))} is under both log and one_hot. Keep one."
            )
        if one_hot and source.maps:
            raise SettingError("The cells of a map are no categories. Leave one_hot out.")
        return cls(sorted(set(log)), sorted(set(one_hot)), weights)


def column_called(source: Source, column: int) -> str:
    return f"Column {source.feature_names[column] if source.feature_names else column!r}"


def too_many_components(prepare: Prepare, n_columns: int) -> SettingError:
    return SettingError(
        f"pca={prepare.pca} asks for more components than the {n_columns} columns give. Lower it."
    )


def _is_positive(weight: Any) -> bool:
    return isinstance(weight, numbers.Real) and 0 < float(weight) < math.inf


def _columns(setting: str, given: Any) -> list[ColumnKey]:
    is_many = isinstance(given, Iterable) and not isinstance(given, str)
    keys = list(given) if is_many else [given] * (given is not None)
    if not all(isinstance(k, str | numbers.Integral) and not isinstance(k, bool) for k in keys):
        raise SettingError(f"{setting} must name columns or give their numbers, not {given!r}.")
    return [str(key) if isinstance(key, str) else int(key) for key in keys]


def _place(setting: str, key: ColumnKey, source: Source) -> int:
    names = source.feature_names or ()
    if str(key) in names:  # A year or a band may be named by a number.
        return names.index(str(key))
    if str(key).isdecimal() and int(key) < source.n_features:
        return int(key)
    known = list(names[:50]) if names else f"numbered from 0 to {source.n_features - 1}"
    raise SettingError(
        f"{setting} has the column {key!r}, but the features of {source.name} are {known}. "
        "Correct it, or add it to `columns`."
    )
