"""Models as trees of plain values and arrays, which is how they are saved and pickled.

The keys are those of format version 1. A key may be added only with a default for its absence.
"""

import dataclasses
from typing import Any

from kmeans_dask.engine.chunks import Step
from kmeans_dask.io.options import MissingMarkers
from kmeans_dask.model import assigners as offsets
from kmeans_dask.model import assigners as trees
from kmeans_dask.model.assigners import EUCLIDEAN, METRICS, Assigner, Metric, NearestCentre
from kmeans_dask.model.model import Baseline, FeatureMap, FitRecord, Model
from kmeans_dask.model.state import Descent
from kmeans_dask.model.transforms import STEPS

Tree = dict[str, Any]
_STRUCTURED: dict[str, Any] = {cls.kind: cls for cls in (trees.Tree, offsets.Offsets)}


def to_tree(model: FeatureMap) -> Tree:
    names = model.feature_names
    tree: Tree = {"n_features": model.n_features, "feature_names": names and list(names)}
    if model.markers != MissingMarkers():
        tree |= model.markers._asdict()
    if not isinstance(model, Model):
        [step] = model.steps
        return tree | {"step": _step_to_tree(step)}
    record = model.record
    tree |= record.descent.to_arrays()
    del tree["finished"]
    tree["steps"] = [_step_to_tree(step) for step in model.steps]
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
        return FeatureMap(**inputs, steps=(_step_from_tree(tree["step"]),))
    metric = METRICS[tree["metric"]] if "metric" in tree else METRICS.get(metric_setting or "")
    descent = Descent.from_arrays(tree)
    baseline = Baseline(**tree["baseline"]) if "baseline" in tree else None
    return Model(
        **inputs,
        steps=tuple(map(_step_from_tree, tree["steps"])),
        assigner=_assigner_from(tree, metric or EUCLIDEAN),
        record=FitRecord(
            descent,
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


def _step_to_tree(step: Step) -> Tree:
    kind = next(name for name, cls in STEPS.items() if type(step) is cls)
    return {"kind": kind} | {f.name: getattr(step, f.name) for f in dataclasses.fields(step)}


def _step_from_tree(tree: Tree) -> Step:
    return STEPS[tree["kind"]](**{key: value for key, value in tree.items() if key != "kind"})
