"""Choosing by hand which run is published, and which are kept."""

import contextlib
from collections.abc import Callable, Iterator

import kmeans_dask
from pipeline.config.limits import limited
from pipeline.config.schema import Job
from pipeline.errors import JobError
from pipeline.report.outcome import restate_outcome
from pipeline.runs.history import History, Run, now
from pipeline.runs.lock import locked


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
