"""The work of the commands that manage existing runs: `promote`, `pin`, `unpin` and `compare`.

`files` and `settings` are a command's job files and its `--set` values.
"""

import contextlib
import glob
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from kmeans_dask import load_model
from kmeans_pipeline.config.loader import job_from, load_job
from kmeans_pipeline.config.schema import Job
from kmeans_pipeline.errors import JobError
from kmeans_pipeline.report.page import update_headline
from kmeans_pipeline.runs.history import History, StoredRun, find_run, now
from kmeans_pipeline.runs.lock import locked


@contextlib.contextmanager
def _locked_run(job: Job, name: str) -> Iterator[tuple[StoredRun, Callable[[], None]]]:
    """Hold the job's lock, and yield the run called `name` and a function that checks the lock.

    The function raises LockedError if the lock has since been lost.
    """
    with job.compute.limited():
        history = History(job)
        history.named(name)  # Refuse a wrong name before the lock creates the job's folder.
        with locked(history.folder, job.compute.timeout) as confirm_lock:
            yield history.named(name), confirm_lock


def promote(files: Sequence[Path], settings: Sequence[str], name: str) -> str:
    """Publish the job's run called `name`, and return a message that says what was done."""
    with _locked_run(job := load_job(files, settings), name) as (run, confirm_lock):
        history, name = History(job), run.folder.name
        if not run.is_complete:
            has_succeeded = run.status == "succeeded"
            why = "files are missing or damaged" if has_succeeded else f"it ended as {run.status}"
            remedy = "Choose another from `kmeans-dask runs`."
            raise JobError(f"{name} is not complete: {why}. {remedy}")
        # Later runs must be able to load the model.
        load_model(run.folder.of("model.zarr"))
        if (replaced := history.published_name()) == name:
            return f"{name} is published already."
        later = (other for other in history.runs() if other.folder.name > name)
        rolled_back = [other.manifest["fingerprint"] for other in later if other.is_accepted]
        confirm_lock()
        promotion = {"time": now(), "replaced": replaced, "rolled_back": rolled_back}
        run.record(promotions=[*run.promotions, promotion])
        history.publish(run)
        update_headline(run)
    return f"Published {name}" + (f" in place of {replaced}." if replaced else ".")


def pin(files: Sequence[Path], settings: Sequence[str], name: str, is_pinned: bool) -> str:
    """Set whether a run is protected from `output.keep_last`, and return a message that says so."""
    with _locked_run(load_job(files, settings), name) as (run, _):
        run.record(pinned=is_pinned)
    return f"output.keep_last {'will not' if is_pinned else 'may now'} remove {run.folder.name}."


def compare(first: str, second: str) -> dict[str, Any]:
    """Return the differences between two runs, as `kmeans-dask compare --json` prints them.

    `first` and `second` are each a run's folder, or a job's folder for its published run. Each
    section of the result maps a key whose value differs to [first value, second value].
    """
    runs = _run_at(first), _run_at(second)
    before, after = map(_compared_values, runs)
    found = {"runs": [run.folder.location for run in runs], "status": [run.status for run in runs]}
    return found | {section: _differences(before[section], after[section]) for section in before}


def _run_at(location: str) -> StoredRun:
    """Return the run in a run's folder, or the published run of a job's folder.

    A run's name without a path is also looked for under `runs/*/`. Raise JobError if there is no
    such run.
    """
    found = [*Path().glob(f"runs/*/{glob.escape(location)}")] if "/" not in location else []
    if run := find_run(str(found[0]) if len(found) == 1 else location):
        return run
    raise JobError(f"{location} is not a run. Give a run's folder, or a job's for its latest run.")


def _compared_values(run: StoredRun) -> dict[str, dict[str, Any]]:
    """Return the values of one run that `compare` looks at, as a flat dict for each section."""
    metrics = run.folder.read_json("metrics.json")
    data = {"fingerprint": run.manifest.get("fingerprints", {}).get("input", "")[:12]}
    data |= {k: metrics.get(k) for k in ("n_rows", "n_skipped", "n_features", "feature_names")}
    for column in metrics.get("columns", ()):
        data |= {f"{key} of {column['name']}": column[key] for key in ("mean", "spread")}
    scores = {key: metrics.get(key) for key in ("n_clusters", "n_iter", "inertia")}
    scores |= metrics.get("scores", {})
    for check in metrics.get("checks", ()):
        scores[f"check {check['name']}"] = "passed" if check["passed"] else "failed"
    clusters = {
        str(cluster["cluster"]): {k: cluster.get(k) for k in ("size", "share", "name", "centre")}
        for cluster in metrics.get("clusters", ())
    }
    setup = {"settings": _settings_of(run), "versions": run.manifest.get("versions", {})}
    return setup | {"data": data, "scores": scores, "clusters": clusters}


def _settings_of(run: StoredRun) -> dict[str, Any]:
    """Return a run's settings as a flat dict, with keys such as "model.n_clusters".

    Keys that its job.yaml lacks have their defaults. A run without that file gives an empty dict.
    """
    if "job.yaml" not in run.folder.names():
        return {}
    job = job_from({}, **YAML(typ="safe").load(run.folder.read("job.yaml")))
    # A saved `model.previous` only names the run's own copy of a model.
    return dict(_flattened(job.model_dump(exclude={"model": {"previous"}})))


def _flattened(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield (dotted key, value) for each value in nested dicts."""
    for key, value in values.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _differences(before: dict[str, Any], after: dict[str, Any]) -> dict[str, list[Any]]:
    """Return [before, after] for each key whose value differs by more than rounding error."""
    pairs = {key: [before.get(key), after.get(key)] for key in before | after}
    return {key: pair for key, pair in pairs.items() if not _are_equal(*pair)}


def _are_equal(old: Any, new: Any) -> bool:
    are_floats = isinstance(old, float) and isinstance(new, float)
    return math.isclose(old, new) if are_floats else old == new
