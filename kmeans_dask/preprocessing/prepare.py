"""`Prepare`, the settings for a table's missing values, skew and categories, and their checks."""

import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, get_args

from kmeans_dask import defaults
from kmeans_dask.errors import SettingError
from kmeans_dask.io.source import Source

#: A column's name, or its number counted from 0.
ColumnKey = str | int


@dataclass(frozen=True)
class Prepare:
    """The preprocessing of a table's columns, to pass to an estimator as `prepare`.

    The transforms are fitted before the clusters and saved with them, so `predict` takes raw rows.
    Their order is: impute, log, one-hot, the estimator's `scale`, column weights, PCA. Give a
    column by its name or, if no column has such a name, by its number counted from 0.

    Parameters
    ----------
    impute : {"none", "mean", "median"} or None, default="none"
        The statistic that replaces a missing value in a numeric column. With "mean" or "median", a
        missing value in a `one_hot` column becomes the category "(missing)".
    log : sequence of str or int, default=None
        The columns in which x becomes log(1 + x), or -log(1 - x) where x is negative.
    one_hot : sequence of str or int, default=None
        The categorical columns. Each is replaced by one column of 0 and 1 for each category, and
        may have up to 500 categories. A category that the fit did not see has 0 in all of them.
    column_weights : dict of {str or int: float}, default=None
        Positive factors by which columns are multiplied after scaling. Other columns have 1.
    pca : int, default=None
        The number of principal components to keep. None applies no PCA.

    Examples
    --------
    >>> import pandas as pd
    >>> from kmeans_dask import KMeans, Prepare
    >>> table = pd.DataFrame({"spend": [1, None, 90, 80], "region": ["n", "n", "s", "s"]})
    >>> prepare = Prepare(impute="median", log=["spend"], one_hot=["region"])
    >>> model = KMeans(2, prepare=prepare, scale="standard").fit(table)
    >>> model.center_names_.tolist()
    ['spend', 'region=n', 'region=s']
    """

    impute: defaults.Impute | None = "none"
    log: Sequence[ColumnKey] | None = None
    one_hot: Sequence[ColumnKey] | None = None
    column_weights: Mapping[ColumnKey, float] | None = None
    pca: int | None = None

    def __post_init__(self) -> None:
        """Check the settings, and convert them to plain values that compare and save alike."""
        if self.impute not in (None, *get_args(defaults.Impute)):
            raise SettingError(f"impute must be 'none', 'mean' or 'median', not {self.impute!r}.")
        is_count = isinstance(self.pca, numbers.Integral) and not isinstance(self.pca, bool)
        if self.pca is not None and not (is_count and self.pca >= 1):
            raise SettingError(f"pca must be a whole number of at least 1, not {self.pca!r}.")
        weights = self.column_weights or {}
        if not isinstance(weights, Mapping) or not all(map(_is_positive, weights.values())):
            raise SettingError(
                f"column_weights must map columns to finite numbers above zero, not {weights!r}. "
                "To give a column no weight, leave it out of the input."
            )
        columns = _column_keys("column_weights", weights)
        plain = {name: _column_keys(name, getattr(self, name)) for name in ("log", "one_hot")}
        plain_weights = dict(zip(columns, map(float, weights.values()), strict=True))
        # The instance is frozen, so its attributes cannot be assigned.
        vars(self).update(plain, impute=self.impute or "none", column_weights=plain_weights)


# Pickles then name the public module, so they still open after this file is moved.
Prepare.__module__ = "kmeans_dask"


def _is_positive(weight: Any) -> bool:
    return isinstance(weight, numbers.Real) and 0 < float(weight) < math.inf


def _column_keys(setting: str, given: Any) -> list[ColumnKey]:
    """Return a setting's value, which is None, one column or several, as a list of columns.

    `given` is the value, and `setting` is its name for the error message.
    """
    is_many = isinstance(given, Iterable) and not isinstance(given, str)
    keys = list(given) if is_many else [given] * (given is not None)
    if not all(isinstance(k, str | numbers.Integral) and not isinstance(k, bool) for k in keys):
        raise SettingError(f"{setting} must name columns or give their numbers, not {given!r}.")
    return [str(key) if isinstance(key, str) else int(key) for key in keys]


def _column_number(setting: str, key: ColumnKey, source: Source) -> int:
    """Return the input's number for a column that `setting` lists. Raise if there is none."""
    names = source.feature_names or ()
    if str(key) in names:  # Names come first, because a year or a band may be named by a number.
        return names.index(str(key))
    if str(key).isdecimal() and int(key) < source.n_features:
        return int(key)
    known = list(names[:50]) if names else f"numbered from 0 to {source.n_features - 1}"
    raise SettingError(
        f"{setting} has the column {key!r}, but the features of {source.name} are {known}. "
        "Correct it, or add it to `columns`."
    )


def describe_column(source: Source, column: int) -> str:
    """Return the words with which a message about a column begins, such as "Column 'spend'"."""
    return f"Column {source.feature_names[column] if source.feature_names else column!r}"


def columns_of(prepare: Prepare, source: Source) -> tuple[list[int], list[int], dict[int, float]]:
    """Return `log` and `one_hot` as sorted column numbers, and `column_weights` by number.

    Raise if `prepare` lists a column that the input lacks, or that cannot be one-hot encoded.
    """
    log = sorted({_column_number("log", key, source) for key in prepare.log or ()})
    one_hot = sorted({_column_number("one_hot", key, source) for key in prepare.one_hot or ()})
    given = (prepare.column_weights or {}).items()
    weights = {_column_number("column_weights", key, source): weight for key, weight in given}
    if both := set(log) & set(one_hot):
        raise SettingError(
            f"{describe_column(source, min(both))} is under both log and one_hot. Keep one."
        )
    if one_hot and source.maps:
        raise SettingError(
            "one_hot cannot be used when the features are the cells of a map. Leave it out."
        )
    return log, one_hot, weights


def check_pca(prepare: Prepare, n_columns: int) -> None:
    """Raise if `prepare.pca` asks for more components than there are encoded columns."""
    if (prepare.pca or 0) > n_columns:
        raise SettingError(
            f"pca={prepare.pca} asks for more components than the {n_columns} columns give. "
            "Lower it."
        )
