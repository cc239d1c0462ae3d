"""Exact, reproducible k-means for point sets larger than memory.

Names load on first use, so that importing the package costs nothing.
"""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"

if TYPE_CHECKING:
    from kmeans_dask.analysis.choosing.selection import choose_k as choose_k
    from kmeans_dask.analysis.choosing.verdict import Choice as Choice
    from kmeans_dask.analysis.continuity import match_clusters as match_clusters
    from kmeans_dask.analysis.curation.duplicates import find_duplicates as find_duplicates
    from kmeans_dask.analysis.curation.evening import sample_clusters as sample_clusters
    from kmeans_dask.analysis.drift import measure_drift as measure_drift
    from kmeans_dask.analysis.evaluation import Assessment as Assessment
    from kmeans_dask.analysis.evaluation import assess as assess
    from kmeans_dask.analysis.evaluation import evaluate as evaluate
    from kmeans_dask.analysis.evaluation import expect_assessment as expect_assessment
    from kmeans_dask.analysis.exporting import check_export as check_export
    from kmeans_dask.analysis.exporting import export_labels as export_labels
    from kmeans_dask.analysis.exporting import export_sample as export_sample
    from kmeans_dask.analysis.incremental.labelling import open_incrementally as open_incrementally
    from kmeans_dask.analysis.input_drift import compare_fits as compare_fits
    from kmeans_dask.analysis.input_drift import expect_input_drift as expect_input_drift
    from kmeans_dask.analysis.input_drift import measure_input_drift as measure_input_drift
    from kmeans_dask.analysis.label_maps import label_maps as label_maps
    from kmeans_dask.analysis.labelling import write_labels as write_labels
    from kmeans_dask.analysis.plots import plot_clusters as plot_clusters
    from kmeans_dask.analysis.plots import plot_iterations as plot_iterations
    from kmeans_dask.analysis.projection import Projection as Projection
    from kmeans_dask.analysis.projection import project_memory as project_memory
    from kmeans_dask.analysis.scenes import Scene as Scene
    from kmeans_dask.analysis.scenes import scene_of as scene_of
    from kmeans_dask.data.cgroups import available_memory as available_memory
    from kmeans_dask.data.fingerprints import fingerprint_files as fingerprint_files
    from kmeans_dask.data.formats import format_of as format_of
    from kmeans_dask.data.opening import fingerprint_input as fingerprint_input
    from kmeans_dask.data.opening import likely_categories as likely_categories
    from kmeans_dask.data.writers.examples import write_example as write_example
    from kmeans_dask.estimators.balanced import BalancedKMeans as BalancedKMeans
    from kmeans_dask.estimators.hierarchical import HierarchicalKMeans as HierarchicalKMeans
    from kmeans_dask.estimators.kernel_kmeans import KernelKMeans as KernelKMeans
    from kmeans_dask.estimators.kmeans import KMeans as KMeans
    from kmeans_dask.estimators.loading import load_model as load_model
    from kmeans_dask.estimators.minibatch import MiniBatchKMeans as MiniBatchKMeans
    from kmeans_dask.estimators.nystroem import Nystroem as Nystroem
    from kmeans_dask.events import Listener as Listener
    from kmeans_dask.features.prepare import Prepare as Prepare
    from kmeans_dask.model.checkpoints import dump_state as dump_state
    from kmeans_dask.model.checkpoints import load_state as load_state
    from kmeans_dask.model.progress import FitState as FitState
    from kmeans_dask.runtime.ingest import ingest as ingest
    from kmeans_dask.runtime.points import Points as Points
    from kmeans_dask.runtime.points import open_points as open_points
    from kmeans_dask.runtime.traffic import Traffic as Traffic

_HOMES = {
    "Assessment": "analysis.evaluation",
    "BalancedKMeans": "estimators.balanced",
    "Choice": "analysis.choosing.verdict",
    "FitState": "model.progress",
    "HierarchicalKMeans": "estimators.hierarchical",
    "KMeans": "estimators.kmeans",
    "KernelKMeans": "estimators.kernel_kmeans",
    "Listener": "events",
    "MiniBatchKMeans": "estimators.minibatch",
    "Nystroem": "estimators.nystroem",
    "Points": "runtime.points",
    "Prepare": "features.prepare",
    "Projection": "analysis.projection",
    "Scene": "analysis.scenes",
    "Traffic": "runtime.traffic",
    "assess": "analysis.evaluation",
    "available_memory": "data.cgroups",
    "check_export": "analysis.exporting",
    "choose_k": "analysis.choosing.selection",
    "compare_fits": "analysis.input_drift",
    "dump_state": "model.checkpoints",
    "evaluate": "analysis.evaluation",
    "expect_assessment": "analysis.evaluation",
    "expect_input_drift": "analysis.input_drift",
    "export_labels": "analysis.exporting",
    "export_sample": "analysis.exporting",
    "find_duplicates": "analysis.curation.duplicates",
    "fingerprint_files": "data.fingerprints",
    "fingerprint_input": "data.opening",
    "format_of": "data.formats",
    "ingest": "runtime.ingest",
    "label_maps": "analysis.label_maps",
    "likely_categories": "data.opening",
    "load_model": "estimators.loading",
    "load_state": "model.checkpoints",
    "match_clusters": "analysis.continuity",
    "measure_drift": "analysis.drift",
    "measure_input_drift": "analysis.input_drift",
    "open_incrementally": "analysis.incremental.labelling",
    "open_points": "runtime.points",
    "plot_clusters": "analysis.plots",
    "plot_iterations": "analysis.plots",
    "project_memory": "analysis.projection",
    "sample_clusters": "analysis.curation.evening",
    "scene_of": "analysis.scenes",
    "write_example": "data.writers.examples",
    "write_labels": "analysis.labelling",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def _unfitted(name: str) -> Any:
    """Pickled estimators call this, so it keeps its name and place in every release."""
    return __getattr__(name)()


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
