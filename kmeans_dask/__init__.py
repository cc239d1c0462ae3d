"""Exact, reproducible k-means for point sets larger than memory.

Names load on first use, so that importing the package costs nothing.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kmeans_dask.analysis.choice import Choice as Choice
    from kmeans_dask.analysis.choice import choose_k as choose_k
    from kmeans_dask.analysis.curation import sample_clusters as sample_clusters
    from kmeans_dask.analysis.drift import compare_fits as compare_fits
    from kmeans_dask.analysis.drift import measure_drift as measure_drift
    from kmeans_dask.analysis.drift import measure_input_drift as measure_input_drift
    from kmeans_dask.analysis.duplicates import find_duplicates as find_duplicates
    from kmeans_dask.analysis.evaluation import Assessment as Assessment
    from kmeans_dask.analysis.evaluation import assess as assess
    from kmeans_dask.analysis.evaluation import evaluate as evaluate
    from kmeans_dask.analysis.incremental import open_incrementally as open_incrementally
    from kmeans_dask.analysis.labels import check_export as check_export
    from kmeans_dask.analysis.labels import export_labels as export_labels
    from kmeans_dask.analysis.labels import export_sample as export_sample
    from kmeans_dask.analysis.labels import write_labels as write_labels
    from kmeans_dask.analysis.matching import match_clusters as match_clusters
    from kmeans_dask.analysis.memory import Projection as Projection
    from kmeans_dask.analysis.memory import project_memory as project_memory
    from kmeans_dask.analysis.plots import Scene as Scene
    from kmeans_dask.analysis.plots import label_maps as label_maps
    from kmeans_dask.analysis.plots import plot_clusters as plot_clusters
    from kmeans_dask.analysis.plots import plot_iterations as plot_iterations
    from kmeans_dask.analysis.plots import scene_of as scene_of
    from kmeans_dask.engine.points import Points as Points
    from kmeans_dask.engine.points import ingest as ingest
    from kmeans_dask.engine.points import open_points as open_points
    from kmeans_dask.engine.reductions import Traffic as Traffic
    from kmeans_dask.estimators.balanced import BalancedKMeans as BalancedKMeans
    from kmeans_dask.estimators.base import load_model as load_model
    from kmeans_dask.estimators.hierarchical import HierarchicalKMeans as HierarchicalKMeans
    from kmeans_dask.estimators.kernel import KernelKMeans as KernelKMeans
    from kmeans_dask.estimators.kernel import Nystroem as Nystroem
    from kmeans_dask.estimators.kmeans import KMeans as KMeans
    from kmeans_dask.estimators.kmeans import MiniBatchKMeans as MiniBatchKMeans
    from kmeans_dask.events import Listener as Listener
    from kmeans_dask.io.examples import write_example as write_example
    from kmeans_dask.io.formats import format_of as format_of
    from kmeans_dask.io.listing import fingerprint_files as fingerprint_files
    from kmeans_dask.io.opening import fingerprint_input as fingerprint_input
    from kmeans_dask.io.opening import likely_categories as likely_categories
    from kmeans_dask.machine import available_memory as available_memory
    from kmeans_dask.model.state import FitState as FitState
    from kmeans_dask.model.state import dump_state as dump_state
    from kmeans_dask.model.state import load_state as load_state
    from kmeans_dask.preprocessing.prepare import Prepare as Prepare


__version__ = "0.2.0"


_HOMES = {
    "Assessment": "analysis.evaluation",
    "BalancedKMeans": "estimators.balanced",
    "Choice": "analysis.choice",
    "FitState": "model.state",
    "HierarchicalKMeans": "estimators.hierarchical",
    "KMeans": "estimators.kmeans",
    "KernelKMeans": "estimators.kernel",
    "Listener": "events",
    "MiniBatchKMeans": "estimators.kmeans",
    "Nystroem": "estimators.kernel",
    "Points": "engine.points",
    "Prepare": "preprocessing.prepare",
    "Projection": "analysis.memory",
    "Scene": "analysis.plots",
    "Traffic": "engine.reductions",
    "assess": "analysis.evaluation",
    "available_memory": "machine",
    "check_export": "analysis.labels",
    "choose_k": "analysis.choice",
    "compare_fits": "analysis.drift",
    "dump_state": "model.state",
    "evaluate": "analysis.evaluation",
    "export_labels": "analysis.labels",
    "export_sample": "analysis.labels",
    "find_duplicates": "analysis.duplicates",
    "fingerprint_files": "io.listing",
    "fingerprint_input": "io.opening",
    "format_of": "io.formats",
    "ingest": "engine.points",
    "label_maps": "analysis.plots",
    "likely_categories": "io.opening",
    "load_model": "estimators.base",
    "load_state": "model.state",
    "match_clusters": "analysis.matching",
    "measure_drift": "analysis.drift",
    "measure_input_drift": "analysis.drift",
    "open_incrementally": "analysis.incremental",
    "open_points": "engine.points",
    "plot_clusters": "analysis.plots",
    "plot_iterations": "analysis.plots",
    "project_memory": "analysis.memory",
    "sample_clusters": "analysis.curation",
    "scene_of": "analysis.plots",
    "write_example": "io.examples",
    "write_labels": "analysis.labels",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def _unfitted(name: str) -> Any:
    """Return a new estimator of the named class. Pickles call this, so it must keep its name."""
    return __getattr__(name)()


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
