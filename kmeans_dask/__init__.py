"""Exact, reproducible k-means for point sets larger than memory.

Names load on first use, so that importing the package costs nothing.
"""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from kmeans_dask.checkpoints import dump_state as dump_state
    from kmeans_dask.checkpoints import load_state as load_state
    from kmeans_dask.chunked.opening import open_points as open_points
    from kmeans_dask.chunked.points import Points as Points
    from kmeans_dask.continuity import match_clusters as match_clusters
    from kmeans_dask.estimators.kernel_kmeans import KernelKMeans as KernelKMeans
    from kmeans_dask.estimators.kmeans import KMeans as KMeans
    from kmeans_dask.estimators.minibatch import MiniBatchKMeans as MiniBatchKMeans
    from kmeans_dask.estimators.nystroem import Nystroem as Nystroem
    from kmeans_dask.evaluation import evaluate as evaluate
    from kmeans_dask.events import FitState as FitState
    from kmeans_dask.examples import write_example as write_example
    from kmeans_dask.labelling import write_labels as write_labels
    from kmeans_dask.persistence import load_model as load_model
    from kmeans_dask.plots import plot_clusters as plot_clusters
    from kmeans_dask.plots import plot_iterations as plot_iterations
    from kmeans_dask.scenes import Scene as Scene
    from kmeans_dask.scenes import scene_of as scene_of
    from kmeans_dask.selection import Choice as Choice
    from kmeans_dask.selection import choose_k as choose_k
    from kmeans_dask.storage.inventory import fingerprint_files as fingerprint_files
    from kmeans_dask.storage.tables.export import export_labels as export_labels
    from kmeans_dask.storage.tables.ingest import ingest as ingest

_HOMES = {
    "Choice": "selection",
    "FitState": "events",
    "KMeans": "estimators.kmeans",
    "KernelKMeans": "estimators.kernel_kmeans",
    "MiniBatchKMeans": "estimators.minibatch",
    "Nystroem": "estimators.nystroem",
    "Points": "chunked.points",
    "Scene": "scenes",
    "choose_k": "selection",
    "dump_state": "checkpoints",
    "evaluate": "evaluation",
    "export_labels": "storage.tables.export",
    "fingerprint_files": "storage.inventory",
    "ingest": "storage.tables.ingest",
    "load_model": "persistence",
    "load_state": "checkpoints",
    "match_clusters": "continuity",
    "open_points": "chunked.opening",
    "plot_clusters": "plots",
    "plot_iterations": "plots",
    "scene_of": "scenes",
    "write_example": "examples",
    "write_labels": "labelling",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
