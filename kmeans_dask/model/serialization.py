"""Models as trees of plain values and arrays, which is how they are saved and pickled.

The keys are those of format version 1. A key may be added only with a default for its absence.
"""

import dataclasses
from typing import Any

from kmeans_dask.engine.chunks import Transform
from kmeans_dask.io.options import MissingMarkers
from kmeans_dask.model import assigners
from kmeans_dask.model.assigners import EUCLIDEAN, METRICS, Assigner, Metric, NearestCentre
from kmeans_dask.model.model import Baseline, FeatureMap, FitRecord, Model
from kmeans_dask.model.state import SolverState
from kmeans_dask.model.transforms import TRANSFORMS

Tree = dict[str, Any]
_STRUCTURED: dict[str, Any] = {cls.kind: cls for cls in (assigners.Tree, assigners.Offsets)}


def to_tree(model: FeatureMap) -> Tree:
    names = model.feature_names
    tree: Tree = {"n_features": model.n_features, "feature_names": names and list(names)}
    if model.markers != MissingMarkers():
        tree |= model.markers._asdict()
    if not isinstance(model, Model):
        [transform] = model.transforms
        return tree | {"step": _transform_to_tree(transform)}
    record = model.record
    tree |= record.solver_state.to_arrays()
    del tree["finished"]
    tree["steps"] = [_transform_to_tree(transform) for transform in model.transforms]
    tree |= {"metric": model.assigner.metric.name, "inertia": record.inertia, "sizes": record.sizes}
    if model.assigner.structure:
        tree |= {"assigner": model.assigner.kind, "structure": model.assigner.structure}
    if record.masses is not None:
        tree["masses"] = record.masses
    if record.baseline:
        tree["baseline"] = record.baseline._asdict()
    if model.has_kernel:
        tree |= {"representatives": model.representatives, "eigengap": record.eigengap}
    return tree


def from_tree(tree: Tree, metric_setting: str | None) -> FeatureMap:
    """`metric_setting` is the estimator's, which decides where the tree names no metric."""
    names = tree["feature_names"]
    inputs = {"n_features": tree["n_features"], "feature_names": names and tuple(names)}
    inputs["markers"] = MissingMarkers(tree.get("nodata"), tuple(tree.get("null_values", ())))
    if "step" in tree:
        return FeatureMap(**inputs, transforms=(_transform_from_tree(tree["step"]),))
    metric = METRICS[tree["metric"]] if "metric" in tree else METRICS.get(metric_setting or "")
    solver_state = SolverState.from_arrays(tree)
    baseline = Baseline(**tree["baseline"]) if "baseline" in tree else None
    return Model(
        **inputs,
        transforms=tuple(map(_transform_from_tree, tree["steps"])),
        assigner=_assigner_from(tree, metric or EUCLIDEAN),
        record=FitRecord(
            solver_state,
            tree["inertia"],
            tree["sizes"],
            tree.get("masses"),
            tree.get("eigengap"),
            baseline,
        ),
        representatives=tree.get("representatives"),
    )


def _assigner_from(tree: Tree, metric: Metric) -> Assigner:
    if "assigner" not in tree:
        return NearestCentre(tree["centres"], metric)
    return _STRUCTURED[tree["assigner"]](tree["centres"], metric, tree["structure"])


def _transform_to_tree(transform: Transform) -> Tree:
    kind = next(name for name, cls in TRANSFORMS.items() if type(transform) is cls)
    return {"kind": kind} | {
        f.name: getattr(transform, f.name) for f in dataclasses.fields(transform)
    }


def _transform_from_tree(tree: Tree) -> Transform:
    return TRANSFORMS[tree["kind"]](**{key: value for key, value in tree.items() if key != "kind"})
