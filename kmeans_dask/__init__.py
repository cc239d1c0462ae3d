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
    from .analysis.choice import Choice, choose_k
    from .analysis.curation import find_duplicates, sample_clusters
    from .analysis.drift import compare_fits, match_clusters, measure_drift, measure_input_drift
    from .analysis.evaluation import Assessment, assess, evaluate
    from .analysis.incremental import open_incrementally
    from .analysis.labels import check_export, export_labels, export_sample, write_labels
    from .analysis.memory import Projection, project_memory
    from .analysis.plots import Scene, label_maps, plot_clusters, plot_iterations, scene_of
    from .engine.points import Points, ingest, open_points
    from .engine.reductions import Traffic
    from .estimators.base import load_model
    from .estimators.kernel import KernelKMeans, Nystroem
    from .estimators.kmeans import BalancedKMeans, HierarchicalKMeans, KMeans, MiniBatchKMeans
    from .events import Listener
    from .io.examples import write_example
    from .io.formats import format_of
    from .io.listing import fingerprint_files
    from .io.opening import fingerprint_input, likely_categories
    from .machine import available_memory
    from .model.state import FitState, dump_state, load_state
    from .preprocessing.prepare import Prepare


__version__ = "0.3.0"


#: The module of each public name, read from the imports above.
_HOMES = {
    alias.name: f"{__name__}.{node.module}"
    for node in ast.walk(ast.parse(inspect.getsource(sys.modules[__name__])))
    if isinstance(node, ast.ImportFrom) and node.level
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
