"""Checks of settings, made when a fit begins.

From an estimator's `init` and `n_init` to a start.
"""

import functools
import math
import numbers
import secrets
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from kmeans_dask import defaults
from kmeans_dask.backends.reference.arrays import LARGEST_VALUE, Array
from kmeans_dask.engine.chunks import digest_of
from kmeans_dask.errors import SettingError
from kmeans_dask.preprocessing.plan import KernelSettings
from kmeans_dask.preprocessing.prepare import Prepare
from kmeans_dask.solvers.initialization import INITIALIZERS, Called, Given, Initializer


def whole(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise SettingError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return int(value)


def whole_or_auto(name: str, value: Any, least: int = 1) -> int | None:
    return None if isinstance(value, str) and value == "auto" else whole(name, value, least)


def real(name: str, value: Any, least: float = 0.0) -> float:
    if not isinstance(value, numbers.Real) or not least <= float(value) < math.inf:
        raise SettingError(f"{name} must be a finite number of at least {least}, not {value!r}.")
    return float(value)


def one_of(name: str, value: Any, choices: Any) -> Any:
    if not isinstance(value, str) or value not in choices:
        raise SettingError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
    return value


def seed_of(random_state: Any) -> int:
    if random_state is None:
        return secrets.randbits(63)
    if isinstance(random_state, np.random.RandomState | np.random.Generator):
        return int.from_bytes(random_state.bytes(8), "little")
    return whole("random_state", random_state, 0)


def matrix(name: str, value: Any, n_rows: int | None, n_features: int | None) -> Array:
    """A float64 copy of rows that the caller gave. None allows any number."""
    shape = f"({n_rows or 'any'}, {n_features or 'any'})"
    try:
        given = np.array(value.toarray() if hasattr(value, "toarray") else value, float, order="C")
    except (TypeError, ValueError) as error:
        raise SettingError(f"{name} must be a method or an array of shape {shape}.") from error
    is_matrix = given.ndim == 2 and given.size > 0
    if not is_matrix or given.shape != (n_rows or len(given), n_features or given.shape[1]):
        raise SettingError(f"{name} has shape {given.shape}, but needs the shape {shape}.")
    if not (np.abs(given) <= LARGEST_VALUE).all():
        raise SettingError(f"{name} holds NaN, infinity or a value above 1e150.")
    return given


def preparation(value: Any) -> Prepare:
    if value is not None and not isinstance(value, Prepare):
        raise SettingError(f"prepare must be a Prepare or None, not {value!r}.")
    return value or Prepare()


def column_names(value: Any) -> tuple[str, ...] | None:
    names = tuple(getattr(value, "columns", ()))
    return names if names and all(isinstance(name, str) for name in names) else None


def kernel_settings(estimator: Any, kernels: tuple[str, ...], n_features: int) -> KernelSettings:
    """Of `Nystroem` or `KernelKMeans`."""
    n_components, gamma, landmarks = estimator.n_components, estimator.gamma, estimator.landmarks
    if gamma != "auto" and real("gamma", gamma) == 0:
        raise SettingError("gamma must be 'auto' or above zero.")
    if isinstance(landmarks, str):
        one_of("landmarks", landmarks, ("uniform", "kmeans"))
    elif landmarks is not None:
        landmarks = matrix("landmarks", landmarks, None, n_features)
    return KernelSettings(
        kernel=one_of("kernel", estimator.kernel, kernels),
        n_components=None if n_components == "auto" else whole("n_components", n_components),
        gamma=None if gamma == "auto" else float(gamma),
        degree=whole("degree", estimator.degree),
        coef0=real("coef0", estimator.coef0),
        landmarks=landmarks,
    )


def idle_kernel_settings(estimator: Any, usual_components: int | str) -> Iterator[str]:
    """A warning for each that cannot have an effect. Call it after `kernel_settings`."""
    for name, usual in (("degree", defaults.DEGREE), ("coef0", defaults.COEF0)):
        value = getattr(estimator, name)
        if estimator.kernel != "polynomial" and value != usual:
            yield f"{name}={value} has no effect: only the polynomial kernel has one."
    landmarks, n_components = estimator.landmarks, estimator.n_components
    are_given = landmarks is not None and not isinstance(landmarks, str)
    if are_given and n_components not in ("auto", usual_components, len(landmarks)):
        yield f"n_components={n_components} has no effect: {len(landmarks)} landmarks are given."


#: What `n_init="auto"` means for random rows or a function, as in scikit-learn. Others get one.
_RANDOM_STARTS = 10


class Starting(NamedTuple):
    start: Initializer
    init: str  #: See `Fitting.init`.
    n_init: int


def checked_start(estimator: Any, n_features: int, effort: float) -> Starting:
    k = whole("n_clusters", estimator.n_clusters)
    n_init = None if estimator.n_init == "auto" else whole("n_init", estimator.n_init)
    init = estimator.init
    if isinstance(init, str):
        one_of("init", init, INITIALIZERS)
        usual = _RANDOM_STARTS if init == "random" else 1
        return Starting(INITIALIZERS[init](k, effort), init, n_init or usual)
    if callable(init):
        start = Called(k, function=functools.partial(_call_init, init, k))
        name = getattr(init, "__qualname__", "a function")
        return Starting(start, name, n_init or _RANDOM_STARTS)
    # Under `one_hot` the width is known only when the categories are.
    width = None if preparation(estimator.prepare).one_hot else n_features
    rows = matrix("init", init, k, width)
    return Starting(Given(k, rows=rows, names=column_names(init)), digest_of(rows), 1)


def _call_init(init: Callable[..., Any], k: int, rows: Any, random_state: Any) -> Array:
    return matrix("What init gave", init(rows, k, random_state=random_state), k, rows.shape[1])
