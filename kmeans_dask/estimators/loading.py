"""Opening saved models."""

from typing import Any

from kmeans_dask.errors import FormatError
from kmeans_dask.estimators.balanced import BalancedKMeans
from kmeans_dask.estimators.base import MODEL, Estimator, from_saved
from kmeans_dask.estimators.hierarchical import HierarchicalKMeans
from kmeans_dask.estimators.kernel import KernelKMeans, Nystroem
from kmeans_dask.estimators.kmeans import KMeans, MiniBatchKMeans
from kmeans_dask.io.filesystems import Location
from kmeans_dask.io.zarr.writing import load_tree

_ESTIMATORS: dict[str, type[Estimator[Any]]] = {
    cls._saved_as: cls
    for cls in (KMeans, MiniBatchKMeans, HierarchicalKMeans, BalancedKMeans, KernelKMeans, Nystroem)
}


def load_model(path: Location) -> Any:
    """Open what `save` wrote. It has every fitted attribute but `labels_`."""
    tree = load_tree(path, MODEL)
    try:
        return from_saved(_ESTIMATORS[tree["estimator"]], tree)
    except (KeyError, TypeError, IndexError) as error:
        raise FormatError(
            f"{path} is damaged or comes from a newer release ({error!r}). "
            "Restore it from a copy, or upgrade kmeans-dask."
        ) from error
