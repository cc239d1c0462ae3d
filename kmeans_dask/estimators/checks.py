"""Checks of the values of settings. Each returns the value in a plain form, or raises an error.

As in scikit-learn, an estimator's constructor checks nothing, so these run when a fit begins.
"""

import numbers
import secrets
from collections.abc import Collection
from typing import Any

import numpy as np

from kmeans_dask.backends.reference.arrays import LARGEST_VALUE, Array
from kmeans_dask.errors import SettingError
from kmeans_dask.preprocessing.prepare import Prepare


def whole(name: str, value: Any, least: int = 1) -> int:
    """Return the setting `name` as an int. Raise unless it is an integer of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise SettingError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return int(value)


def whole_or_auto(name: str, value: Any, least: int = 1) -> int | None:
    """Return None if the setting `name` is "auto", and otherwise check it with `whole`."""
    return None if isinstance(value, str) and value == "auto" else whole(name, value, least)


def real(name: str, value: Any, least: float = 0.0) -> float:
    """Return the setting `name` as a float. Raise unless it is finite and at least `least`."""
    if not isinstance(value, numbers.Real) or not least <= float(value) < np.inf:
        raise SettingError(f"{name} must be a finite number of at least {least}, not {value!r}.")
    return float(value)


def fraction_or_auto(name: str, value: Any) -> float | None:
    """Return None if the setting `name` is "auto". Otherwise it must be from 0 to below 1."""
    if isinstance(value, str) and value == "auto":
        return None
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 <= float(value) < 1:
        raise SettingError(f"{name} must be 'auto' or a fraction from 0 to below 1, not {value!r}.")
    return float(value)


def sample_size(value: Any, k: int) -> int | float | str | None:
    """Return the setting `sample_size`: None, "auto", at least k rows, or a fraction."""
    if value is None or (isinstance(value, str) and value == "auto"):
        return value
    if isinstance(value, numbers.Integral):
        if not isinstance(value, bool) and int(value) >= k:
            return int(value)
    elif isinstance(value, numbers.Real) and 0 < float(value) <= 1:
        return float(value)
    raise SettingError(
        f"sample_size must be None, 'auto', a whole number of at least n_clusters={k} rows, or a "
        f"fraction above 0 and up to 1, not {value!r}."
    )


def one_of(name: str, value: Any, choices: Collection[str]) -> str:
    """Return the value of the setting `name`. Raise unless it is one of `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise SettingError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
    return value


def seed_of(random_state: Any) -> int:
    """Return an integer seed for `random_state`, which is an int, a NumPy generator or None.

    None gives a new random seed. A generator is advanced, because the seed is drawn from it.
    """
    if random_state is None:
        return secrets.randbits(63)
    if isinstance(random_state, np.random.RandomState | np.random.Generator):
        return int.from_bytes(random_state.bytes(8), "little")
    return whole("random_state", random_state, 0)


def matrix(name: str, value: Any, n_rows: int | None, n_features: int | None) -> Array:
    """Check the array setting `name`, and return it as a new two-dimensional float64 array.

    Raise unless its shape is (`n_rows`, `n_features`), where None allows any size, and its values
    are finite and at most 1e150 in magnitude.
    """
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
    """Return the setting `prepare` as a `Prepare`. None becomes one that does nothing."""
    if value is not None and not isinstance(value, Prepare):
        raise SettingError(f"prepare must be a Prepare or None, not {value!r}.")
    return value or Prepare()


def column_names(value: Any) -> tuple[str, ...] | None:
    """Return a data frame's column names, or None if `value` has no columns named by strings."""
    names = tuple(getattr(value, "columns", ()))
    return names if names and all(isinstance(name, str) for name in names) else None
