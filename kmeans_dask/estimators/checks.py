"""Checks of settings, made when a fit begins."""

import math
import numbers
import secrets
from typing import Any

import numpy as np

from kmeans_dask.errors import SettingError
from kmeans_dask.numerics.arrays import Array
from kmeans_dask.numerics.columns import all_usable


def whole(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise SettingError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return int(value)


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


def rows(name: str, value: Any, n_rows: int | None, n_features: int) -> Array:
    """Rows that the caller gave, as float64."""
    shape = f"({n_rows or 'any'}, {n_features})"
    try:
        given = np.array(value, float)
    except (TypeError, ValueError) as error:
        raise SettingError(f"{name} must be a method or an array of shape {shape}.") from error
    if given.size == 0 or given.shape != (n_rows or given.size // n_features, n_features):
        raise SettingError(
            f"{name} has shape {given.shape}, but data of {n_features} features needs {shape}."
        )
    if not all_usable(given):
        raise SettingError(f"{name} holds NaN, infinity or a value above 1e150.")
    return given
