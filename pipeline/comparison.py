"""What differs between two runs: settings, data, scores and clusters."""

import glob
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from pipeline.config.loader import job_from
from pipeline.errors import JobError
from pipeline.runs.history import Run, find_run

_DATA = ("n_rows", "n_skipped", "n_features", "feature_names")


def compare(first: str, second: str) -> dict[str, Any]:
    """Each section holds only what differs, as pairs of the first run's value and the second's."""
    runs = _run_at(first), _run_at(second)
    before, after = (run.folder.read_json("metrics.json") for run in runs)
    return {
        "runs": [run.folder.location for run in runs],
        "status": [run.status for run in runs],
        "settings": _differences(*map(_settings_of, runs)),
        "versions": _differences(*(run.manifest.get("versions", {}) for run in runs)),
        "data": _differences(_data_of(runs[0], before), _data_of(runs[1], after)),
        "scores": _differences(_scores_of(before), _scores_of(after)),
        "clusters": _differences(_clusters_of(before), _clusters_of(after)),
    }


def _run_at(location: str) -> Run:
    # A run's bare name, as `runs` prints it, is sought where jobs put their runs by default.
    found = [*Path().glob(f"runs/*/{glob.escape(location)}")] if "/" not in location else []
    if (run := find_run(str(found[0]) if len(found) == 1 else location)) is None:
        raise JobError(f"{location} is no run. Give a run's folder, or a job's for its latest run.")
    return run


def _differences(before: dict[str, Any], after: dict[str, Any]) -> dict[str, list[Any]]:
    pairs = {key: [before.get(key), after.get(key)] for key in before | after}
    return {key: pair for key, pair in pairs.items() if not _are_alike(*pair)}


def _are_alike(before: Any, after: Any) -> bool:
    """But for rounding."""
    if isinstance(before, float) and isinstance(after, float):
        return math.isclose(before, after)
    return bool(before == after)


def _settings_of(run: Run) -> dict[str, Any]:
    if "job.yaml" not in run.folder.names():
        return {}
    given = YAML(typ="safe").load(run.folder.read("job.yaml"))
    # With the defaults of keys that an earlier release did not have.
    settings = dict(_flattened(job_from(given).model_dump(), ""))
    settings.pop("model.previous", None)  # It only names the run's own copy of a model.
    return settings


def _flattened(values: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _data_of(run: Run, metrics: dict[str, Any]) -> dict[str, Any]:
    facts = {"fingerprint": run.manifest.get("fingerprints", {}).get("input", "")[:12]}
    facts |= {key: metrics.get(key) for key in _DATA}
    for column in metrics.get("columns", ()):
        facts |= {f"{key} of {column['name']}": column[key] for key in ("mean", "spread")}
    return facts


def _scores_of(metrics: dict[str, Any]) -> dict[str, Any]:
    scores = {key: metrics.get(key) for key in ("n_clusters", "n_iter", "inertia")}
    scores |= metrics.get("scores", {})
    checks = metrics.get("checks", ())
    return scores | {f"check {c['name']}": "passed" if c["passed"] else "failed" for c in checks}


def _clusters_of(metrics: dict[str, Any]) -> dict[str, Any]:
    keys = ("size", "share", "name", "centre")
    return {
        str(c["cluster"]): {key: c.get(key) for key in keys} for c in metrics.get("clusters", ())
    }
