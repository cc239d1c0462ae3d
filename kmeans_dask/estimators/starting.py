"""From an estimator's `init` and `n_init` to a start."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from kmeans_dask.algorithms.starts import STARTS, Called, Given, Start
from kmeans_dask.estimators import checks
from kmeans_dask.exact.arrays import Array
from kmeans_dask.runtime.steps import digest_of

#: What `n_init="auto"` means for random rows or a function, as in scikit-learn. Others get one.
_RANDOM_STARTS = 10


class Starting(NamedTuple):
    start: Start
    init: str  #: See `Fitting.init`.
    n_init: int


def checked_start(estimator: Any, n_features: int, effort: float) -> Starting:
    k = checks.whole("n_clusters", estimator.n_clusters)
    n_init = None if estimator.n_init == "auto" else checks.whole("n_init", estimator.n_init)
    init = estimator.init
    if isinstance(init, str):
        checks.one_of("init", init, STARTS)
        usual = _RANDOM_STARTS if init == "random" else 1
        return Starting(STARTS[init](k, effort), init, n_init or usual)
    if callable(init):
        start = Called(k, function=functools.partial(_call_init, init, k))
        name = getattr(init, "__qualname__", "a function")
        return Starting(start, name, n_init or _RANDOM_STARTS)
    # Under `one_hot` the width is known only when the categories are.
    width = None if checks.preparation(estimator.prepare).one_hot else n_features
    rows = checks.rows("init", init, k, width)
    return Starting(Given(k, rows=rows, names=checks.column_names(init)), digest_of(rows), 1)


def _call_init(init: Callable[..., Any], k: int, rows: Any, random_state: Any) -> Array:
    return checks.rows("What init gave", init(rows, k, random_state=random_state), k, rows.shape[1])
