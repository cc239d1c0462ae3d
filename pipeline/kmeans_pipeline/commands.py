"""The commands that work with what a run has stored: predict, promote, pin, unpin and compare.

`files` and `settings` are a command's job files and its `--set` values.
"""

import contextlib
import glob
import math
import shlex
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

import kmeans_dask
from kmeans_dask import Listener, Points, defaults
from kmeans_dask.errors import AbsentColumnError, DataError, EmptyInputError
from kmeans_dask.io.atomic import remove_folder, scratch_name
from kmeans_dask.io.filesystems import absolute
from kmeans_pipeline.compute import computing
from kmeans_pipeline.config.loader import job_from, load_job
from kmeans_pipeline.config.schema import LAYOUT_KEYS, ComputeSection, Job
from kmeans_pipeline.errors import JobError
from kmeans_pipeline.report.page import update_headline
from kmeans_pipeline.runs.history import FAILED_CHECKS, History, StoredRun, find_run, now
from kmeans_pipeline.runs.lock import locked
from kmeans_pipeline.stages import checks, fit, load


def label_with(saved: str, data: list[str], out: str, listener: Listener, **flags: Any) -> int:
    """Label `data` with the model at `saved`, write the labels to `out`, and return the row count.

    The extension of `out` chooses the format. `flags` are the command's, as keys of a job.
    """
    # The command has no flags for limits.
    with ComputeSection().limited():
        saved, out = absolute(saved), absolute(out)
        model, export = fit.saved_clusterer(saved), defaults.export_for(out) or "none"
        implied = {"path": [*map(absolute, data)], "missing": model.missing, "export": export}
        job = job_from(implied | flags, model={"path": saved})
        model.set_params(missing=job.input.missing)
        for source in (*job.input.paths, saved):
            if f"{out}/".startswith(f"{source}/"):
                raise JobError(f"Writing {out} would change {source}. Write the labels elsewhere.")
        # Scratch files go beside the output, where the workers can reach them.
        scratch = f"{out.rpartition('/')[0]}/{scratch_name()}"
        try:
            with computing(job.compute, listener):
                return _write_labels(job, model, out, scratch, listener)
        except DataError as error:
            if hint := _dialect_flags(saved, flags):
                raise DataError(f"{error} The run read its own table with {hint}") from error
            raise
        finally:
            remove_folder(scratch)


def _dialect_flags(saved: str, flags: dict[str, Any]) -> str:
    """Return as flags the CSV settings of the run that made the model, less those in `flags`.

    They are only a hint: applying them could misread a number such as 1.500 in another file.
    """
    dialect = run.manifest.get("dialect", {}) if (run := find_run(saved)) else {}
    keys = [key for key in dialect if key not in flags]
    return " ".join(f"--{key.replace('_', '-')} {shlex.quote(str(dialect[key]))}" for key in keys)


def _write_labels(job: Job, model: Any, out: str, scratch: str, listener: Listener) -> int:
    """Write the labels, and warn if the rows differ from those of the fit. It takes one scan."""
    if exports := job.output.export != "none":
        points, labels = _open_with_ids(job, scratch, listener), f"{scratch}/labels.zarr"
        kmeans_dask.check_export(points, out)
    else:
        points, labels = load.open_input(job, listener, convert_in=scratch), out
    with points:
        kmeans_dask.write_labels(model, points, labels, distances=exports)
        with contextlib.suppress(EmptyInputError):  # Every row has the label -1.
            checks.warn_of_drift(kmeans_dask.measure_input_drift(model, points), model, points)
    if exports:
        layout = job.output.model_dump(include=LAYOUT_KEYS)
        kmeans_dask.export_labels(labels, out, data=points, **layout)
    return points.n_rows


def _open_with_ids(job: Job, scratch: str, listener: Listener) -> Points:
    """Open the input, and choose the column of row ids for the exported labels.

    If the job names none, use the id column of the run that made the model, provided that the table
    has it. A text table is converted in the folder `scratch`.
    """
    run = find_run(str(job.model.path))
    name = run and run.manifest.get("id_column")
    if name and load.is_table(job) and not job.input.id_column:
        try:
            with_ids = job.with_keys("input", id_column=name)
            return load.open_input(with_ids, listener, convert_in=scratch)
        except AbsentColumnError as error:
            if error.name != name:
                raise
    if not job.input.id_column and job.output.export in ("csv", "parquet"):
        listener.notice("Unless the data carries ids, they count rows from 0. See --id-column.")
    return load.open_input(job, listener, convert_in=scratch)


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
        has_failed_checks = str(run.manifest.get("error")).startswith(FAILED_CHECKS)
        has_succeeded = run.status == "succeeded"
        if not ((has_succeeded or has_failed_checks) and run.is_intact):
            why = "files are missing or damaged" if has_succeeded else f"it ended as {run.status}"
            remedy = "Choose another from `kmeans-dask runs`."
            raise JobError(f"{name} is not complete: {why}. {remedy}")
        # Later runs must be able to load the model.
        kmeans_dask.load_model(run.folder.of("model.zarr"))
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
