"""The format version of stored data, and the upgrades that are applied as old data is opened.

Stored data may lack a key, either because the release that wrote it did not have that key, or
because a key with its usual value is not written. The functions here add every such key, so the
code that builds models and states reads only one form. A new stored key needs a default here, and
a sample in tests/formats.
"""

from math import inf
from typing import Any

from kmeans_dask.errors import FormatError

#: The version of everything that the library stores, such as models and labels.
FORMAT_VERSION = 1
#: The optional keys of a stored model that are None when absent, and the values of the others.
_NONE_IF_ABSENT = ("nodata", "masses", "baseline", "representatives", "eigengap")
_MODEL_DEFAULTS: dict[str, Any] = {"null_values": (), "assigner": "nearest", "structure": {}}


def check_version(version: object, name: str) -> None:
    """Raise unless this release reads that format version. `name` is the stored object's path."""
    if version != FORMAT_VERSION:
        raise FormatError(
            f"{name} has format version {version}, and this release reads version "
            f"{FORMAT_VERSION}. Upgrade kmeans-dask."
        )


def upgrade_model(stored: dict[str, Any]) -> dict[str, Any]:
    """Return a saved or pickled model's dictionary with every optional key filled in."""
    stored = dict.fromkeys(_NONE_IF_ABSENT) | _MODEL_DEFAULTS | stored
    if "step" in stored:  # A `Nystroem` stores one transform, and no clusters.
        return stored
    if "metric" not in stored:
        # Release 0.1.0 stored only the estimator's setting. A kernel model has no such setting, and
        # "mahalanobis" is the Euclidean distance after a stored whitening transform.
        setting = stored["parameters"].get("metric")
        stored["metric"] = setting if setting in ("cosine", "manhattan") else "euclidean"
    return _solver_state_defaults(stored, "") | stored


def upgrade_checkpoint(arrays: dict[str, Any]) -> dict[str, Any]:
    """Return a checkpoint's named arrays with every optional array filled in."""
    defaults: dict[str, Any] = {"origin": "null"}  # JSON text. Release 0.1.0 stored no origin.
    for prefix in ("current.", "best."):
        if f"{prefix}history" in arrays:
            defaults |= _solver_state_defaults(arrays, prefix)
    return defaults | arrays


def upgrade_run_manifest(manifest: dict[str, Any]) -> dict[str, Any]:
    """Return a run's manifest.json in its current form, whichever release wrote it."""
    # In 0.1.0, a run that failed its checks wrote its results, but did not list them.
    if "files" not in manifest and str(manifest.get("error")).startswith("Checks: "):
        return manifest | {"files": ["model.zarr", "labels.zarr", "metrics.json"]}
    return manifest


def _solver_state_defaults(arrays: dict[str, Any], prefix: str) -> dict[str, Any]:
    """Return the optional arrays of the stored solver state whose names begin with `prefix`.

    Iteration numbers are stored only after `partial_fit` has dropped the earliest iterations. A
    model's fit has always finished, so models do not store that flag. Only checkpoints store the
    last two, which a fit needs to go on.
    """
    iterations = range(1, len(arrays[f"{prefix}history"]) + 1)
    found = {"iterations": iterations, "finished": True, "lookahead": None, "initial_inertia": inf}
    return {prefix + name: value for name, value in found.items()}
