"""Exact, reproducible k-means for point sets larger than memory.

Names load on first use, so that importing the package costs nothing.
"""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from kmeans_dask.chunked.opening import open_points
    from kmeans_dask.chunked.points import Points
    from kmeans_dask.estimators.kmeans import KMeans
    from kmeans_dask.persistence import load_model

_HOMES = {
    "KMeans": "estimators.kmeans",
    "Points": "chunked.points",
    "load_model": "persistence",
    "open_points": "chunked.opening",
}
__all__ = ["KMeans", "Points", "load_model", "open_points"]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
