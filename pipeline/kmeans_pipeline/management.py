"""Choosing by hand which run is published, and which are kept.

What differs between two runs: settings, data, scores and clusters.
"""

import contextlib
import glob
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

import kmeans_dask
from kmeans_pipeline.compute import limited
from kmeans_pipeline.config.loader import job_from
from kmeans_pipeline.config.schema import Job
from kmeans_pipeline.errors import JobError
from kmeans_pipeline.report.page import restate_outcome
from kmeans_pipeline.runs.history import History, Run, find_run, now
from kmeans_pipeline.runs.lock import locked


@contextlib.contextmanager
def _locked_run(job: Job, name: str) -> Iterator[tuple[Run, Callable[[], None]]]:
    with limited(job.compute):
        history = History.of(job)
        history.named(name)  # A slip should not make the job's folder.
        with locked(history.folder, job.compute.timeout) as confirm_lock:
            yield history.named(name), confirm_lock


def promote(job: Job, name: str) -> str:
    """Returns what it did, in words."""
    with _locked_run(job, name) as (run, confirm_lock):
        history, name = History.of(job), run.folder.name
        if not run.is_complete:
            state = (
                f"it ended as {run.status}"
                if run.status != "succeeded"
                else "files are missing or damaged"
            )
            raise JobError(f"{name} is not complete: {state}. Choose another from `runs`.")
        kmeans_dask.load_model(run.folder.of("model.zarr"))  # The next run will need it.
        replaced = history.published_name()
        if replaced == name:
            return f"{name} is published already."
        later = (own for own in history.runs() if own.is_good and own.folder.name > name)
        rolled_back = [own.manifest["fingerprint"] for own in later]
        confirm_lock()
        promotion = {"time": now(), "replaced": replaced, "rolled_back": rolled_back}
        run.record(promotions=[*run.promotions, promotion])
        history.publish(run)
        restate_outcome(run)
    return f"Published {name}" + (f" in place of {replaced}." if replaced else ".")


def pin(job: Job, name: str, is_pinned: bool) -> str:
    with _locked_run(job, name) as (run, _):
        run.record(pinned=is_pinned)
    return f"keep_last {'leaves' if is_pinned else 'may remove'} {run.folder.name}."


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
