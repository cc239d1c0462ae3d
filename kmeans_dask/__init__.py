"""Exact, reproducible k-means for point sets larger than memory.

Names load on first use, so that importing the package costs nothing. The imports under
`TYPE_CHECKING` are the only list of them: `__getattr__` runs each one when its name is asked for.
"""

# These two lines tell the checkers that the imports below are exports.
# mypy: implicit-reexport
# ruff: noqa: F401

import ast
import importlib
import inspect
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kmeans_dask.analysis.choice import Choice, choose_k
    from kmeans_dask.analysis.curation import sample_clusters
    from kmeans_dask.analysis.drift import compare_fits, measure_drift, measure_input_drift
    from kmeans_dask.analysis.duplicates import find_duplicates
    from kmeans_dask.analysis.evaluation import Assessment, assess, evaluate
    from kmeans_dask.analysis.incremental import open_incrementally
    from kmeans_dask.analysis.labels import check_export, export_labels, export_sample, write_labels
    from kmeans_dask.analysis.matching import match_clusters
    from kmeans_dask.analysis.memory import Projection, project_memory
    from kmeans_dask.analysis.plots import (
        Scene,
        label_maps,
        plot_clusters,
        plot_iterations,
        scene_of,
    )
    from kmeans_dask.engine.points import Points, ingest, open_points
    from kmeans_dask.engine.reductions import Traffic
    from kmeans_dask.estimators.balanced import BalancedKMeans
    from kmeans_dask.estimators.base import load_model
    from kmeans_dask.estimators.hierarchical import HierarchicalKMeans
    from kmeans_dask.estimators.kernel import KernelKMeans, Nystroem
    from kmeans_dask.estimators.kmeans import KMeans, MiniBatchKMeans
    from kmeans_dask.events import Listener
    from kmeans_dask.io.examples import write_example
    from kmeans_dask.io.formats import format_of
    from kmeans_dask.io.listing import fingerprint_files
    from kmeans_dask.io.opening import fingerprint_input, likely_categories
    from kmeans_dask.machine import available_memory
    from kmeans_dask.model.state import FitState, dump_state, load_state
    from kmeans_dask.preprocessing.prepare import Prepare


__version__ = "0.2.0"


#: The module of each public name, read from the imports above.
_HOMES = {
    alias.name: node.module
    for node in ast.walk(ast.parse(inspect.getsource(sys.modules[__name__])))
    if isinstance(node, ast.ImportFrom) and node.module and node.module.startswith(__name__)
    for alias in node.names
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def _unfitted(name: str) -> Any:
    """Return a new estimator of the named class. Pickles call this, so it must keep its name."""
    return __getattr__(name)()


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
