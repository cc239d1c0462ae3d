"""Conversion of models to and from nested dictionaries of plain values and arrays.

Saved models and pickles both hold these dictionaries. The keys are those of format version 1 and
must not change. A new key needs a default in `migrations`, for models that lack it.
"""

from typing import Any

from kmeans_dask.engine.chunks import Transform
from kmeans_dask.io import migrations, options
from kmeans_dask.model.assigners import METRICS, NearestCentre, Offsets, Tree
from kmeans_dask.model.model import Baseline, FeatureMap, FitRecord, Model
from kmeans_dask.model.state import SolverState
from kmeans_dask.model.transforms import TRANSFORMS

#: The assigners, by the names under which models store them.
_ASSIGNERS = {assigner.kind: assigner for assigner in (NearestCentre, Tree, Offsets)}


def model_to_dict(model: FeatureMap) -> dict[str, Any]:
    """Return the stored form of a model. Optional keys that have their default are left out."""
    names = model.feature_names
    stored: dict[str, Any] = {"n_features": model.n_features}
    stored["feature_names"] = names and list(names)
    if model.markers != options.MissingMarkers():
        stored |= model.markers._asdict()
    if not isinstance(model, Model):
        [transform] = model.transforms
        return stored | {"step": _transform_to_dict(transform)}
    record, assigner = model.record, model.assigner
    stored |= record.solver_state.to_arrays()
    del stored["finished"]
    stored["steps"] = [_transform_to_dict(transform) for transform in model.transforms]
    stored |= {"metric": assigner.metric.name, "inertia": record.inertia, "sizes": record.sizes}
    if not assigner.needs_only_centres:
        stored |= {"assigner": assigner.kind, "structure": assigner.structure}
    if record.total_weights is not None:
        stored["masses"] = record.total_weights
    if record.baseline:
        stored["baseline"] = record.baseline._asdict()
    if model.representatives is not None:
        stored |= {"representatives": model.representatives, "eigengap": record.eigengap}
    return stored


def model_from_dict(stored: dict[str, Any]) -> FeatureMap:
    """Rebuild a model from the stored form that this release, or any earlier one, wrote."""
    stored = migrations.upgrade_model(stored)
    names = stored["feature_names"]
    inputs = {"n_features": stored["n_features"], "feature_names": names and tuple(names)}
    inputs["markers"] = options.MissingMarkers(stored["nodata"], tuple(stored["null_values"]))
    if "step" in stored:
        return FeatureMap(**inputs, transforms=(_transform_from_dict(stored["step"]),))
    state, inertia, sizes = SolverState.from_arrays(stored), stored["inertia"], stored["sizes"]
    baseline = None if stored["baseline"] is None else Baseline(**stored["baseline"])
    record = FitRecord(state, inertia, sizes, stored["masses"], stored["eigengap"], baseline)
    assigner_type, metric = _ASSIGNERS[stored["assigner"]], METRICS[stored["metric"]]
    assigner = assigner_type(stored["centres"], metric, stored.get("structure", {}))
    steps, rows = tuple(map(_transform_from_dict, stored["steps"])), stored["representatives"]
    return Model(**inputs, transforms=steps, assigner=assigner, record=record, representatives=rows)


def _transform_to_dict(transform: Transform) -> dict[str, Any]:
    kind = next(name for name, cls in TRANSFORMS.items() if type(transform) is cls)
    return {"kind": kind} | transform.parameters()


def _transform_from_dict(stored: dict[str, Any]) -> Transform:
    fields = dict(stored)
    return TRANSFORMS[fields.pop("kind")](**fields)
