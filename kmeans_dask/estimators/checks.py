"""Checks of settings, made when a fit begins."""

import math
import numbers
import secrets
from collections.abc import Iterator
from typing import Any

import numpy as np

from kmeans_dask import defaults
from kmeans_dask.errors import SettingError
from kmeans_dask.exact.arrays import LARGEST_VALUE, Array
from kmeans_dask.features.kernels import KernelSettings
from kmeans_dask.features.prepare import Prepare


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


def rows(name: str, value: Any, n_rows: int | None, n_features: int | None) -> Array:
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
        landmarks = rows("landmarks", landmarks, None, n_features)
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
