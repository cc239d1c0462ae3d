"""What arrays and frames that the caller passes have in common, lazy or not."""

from collections import Counter
from typing import Any, NamedTuple

from kmeans_dask.data.formats.base import is_instance
from kmeans_dask.data.grids import is_transposed
from kmeans_dask.data.request import Request
from kmeans_dask.data.source import names_from
from kmeans_dask.errors import DataError


class Selection(NamedTuple):
    """Which values of a matrix are the features."""

    transposed: bool  #: Whether each of its rows is a feature.
    places: list[int] | None = None  #: Along the features, unless all are taken.
    names: tuple[str, ...] | None = None

    def of_array(self, array: Any) -> Any:
        if array.ndim != 2:
            raise DataError(f"X has shape {array.shape}. Reshape it to (rows, features).")
        array = array.T if self.transposed else array
        return array if self.places is None else array[:, self.places]


def select_features(data: Any, request: Request) -> tuple[Any, Selection]:
    """The data, and what is left to select once it is an array.

    A frame loses its other columns here, because they may not be numbers.
    """
    is_xarray = is_instance(data, "xarray", "DataArray")
    transposed = is_transposed(request, "X", data.dims if is_xarray else ())
    labels = _feature_labels(data, transposed)
    wanted = request.columns
    if not wanted or (request.positional and _as_names(labels) is None):
        return data, Selection(transposed, names=_as_names(labels))
    places = places_among(labels, wanted)
    if is_xarray or transposed:
        return data, Selection(transposed, places, _as_names(wanted))
    return data[list(wanted)], Selection(transposed, names=_as_names(wanted))


def _feature_labels(data: Any, transposed: bool) -> tuple[Any, ...]:
    if is_instance(data, "xarray", "DataArray") and data.ndim == 2:
        return names_from(data[data.dims[0 if transposed else 1]].to_numpy()) or ()
    if transposed:
        return tuple(data.index) if is_instance(data, "pandas", "DataFrame") else ()
    return tuple(getattr(data, "columns", ()))


def _as_names(labels: tuple[Any, ...]) -> tuple[str, ...] | None:
    return labels if labels and all(isinstance(label, str) for label in labels) else None


def places_among(labels: tuple[Any, ...], wanted: tuple[Any, ...]) -> list[int]:
    if not labels:
        raise DataError("The features of X have no names. Leave `columns` out.")
    counts = Counter(labels)
    if absent := [name for name in wanted if not counts[name]]:
        raise DataError(f"X lacks the columns {absent}. It has {list(labels[:50])}.")
    if repeated := [name for name in wanted if counts[name] > 1]:
        raise DataError(f"X has several columns named {repeated[0]!r}. Rename all but one.")
    places = {label: i for i, label in enumerate(labels)}
    return [places[name] for name in wanted]


def column_name(role: str) -> str:
    """What messages call the numbers of that role."""
    return "sample_weight" if role == "weights" else role


def as_column(values: Any, name: str) -> Any:
    """One number per row as a matrix."""
    if values.ndim != 1:
        raise DataError(f"{name} has shape {values.shape}. It needs one number per row.")
    return values[:, None]
