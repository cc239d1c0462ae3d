"""The runs in a job's folder: starting them, publishing one, and deleting old ones.

Each run has a folder with a manifest.json. The job's latest.json names the published run, which is
the one that other systems read. A run's `Fingerprint` says whether a new run would only repeat it.
docs/formats.md describes the files.
"""

import contextlib
import hashlib
import importlib.metadata
import json
import platform
import re
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, NamedTuple, Self

import kmeans_dask
from kmeans_dask.defaults import DIALECT, EXPORTS, PACKAGES, READERS
from kmeans_dask.errors import FormatError
from kmeans_dask.io import atomic, migrations
from kmeans_dask.io.runs import RUN_NAME, RunFolder, published_run, run_at, run_in
from kmeans_pipeline.config.schema import Job
from kmeans_pipeline.errors import JobError
from kmeans_pipeline.runs.files import Checkpoints, Folder

#: The version of the format of manifest.json.
FORMAT_VERSION = 1
#: The start of the manifest's `error` in a run that failed its checks. Stored runs depend on it.
FAILED_CHECKS = "Checks: "
#: The job keys that cannot change a run's results, and that its fingerprint leaves out. `date`
#: counts through the rows that it chooses.
_KEYS_WITHOUT_EFFECT: Any = dict.fromkeys(("name", "date", "compute", "schedule"), True)
_KEYS_WITHOUT_EFFECT["output"] = {"path", "keep_last", "incremental", "metrics_file"}
#: The files that are written again after the manifest, which therefore cannot record their sizes.
_REWRITTEN_FILES = ("run.log", "report.html")
#: The manifest's keys that `kmeans-dask runs --json` lists for each run.
_LISTED = ("status", "started", "finished", "n_rows", "n_clusters", "n_iter", "inertia", "error")
#: A run's folder is named by its start time in this format, and then its fingerprint.
_TIME_FORMAT = "%Y%m%dT%H%M%SZ"
#: The names of what a run writes besides its manifest, and of temporary files left by a kill.
_RUN_FILE = re.compile(
    r"\.?(job\.yaml|metrics\.json|report\.html|run\.log|clusters\.csv|(centers|kept|sample)\.parquet"
    rf"|labels\.(zarr|{'|'.join(EXPORTS.values())})|(model|previous)\.zarr|manifest\.json(?=\.))"
    r"(\.[0-9a-f]{8}\.partial(\.old)?|\.kmeans-dask)?"
)


def now() -> str:
    """Return the current UTC time in the ISO format that manifests use."""
    return datetime.now(UTC).isoformat(timespec="seconds")


def versions() -> dict[str, str]:
    """Return the versions of Python and of each installed package that can change a result."""
    found = {"kmeans-dask": kmeans_dask.__version__, "python": platform.python_version()}
    for name in (*PACKAGES, *READERS, "scikit-learn", "deltalake", "pyiceberg"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):  # Some are optional.
            found[name] = importlib.metadata.version(name)
    return found


def short_digest(values: Any) -> str:
    """Return 12 hexadecimal digits of the SHA-256 of `values`, written as JSON."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:12]


class Fingerprint(NamedTuple):
    """Digests of the three things that decide a run's result. `str` combines them into one."""

    settings: str
    versions: str
    input: str

    @classmethod
    def of(cls, job: Job, input_digest: str) -> Self:
        """Return the fingerprint that a run of `job` has with the installed packages."""
        settings = job.model_dump(exclude=_KEYS_WITHOUT_EFFECT)
        return cls(short_digest(settings), short_digest(versions()), input_digest)

    def __str__(self) -> str:
        return short_digest(self)


@dataclass
class StoredRun:
    """One run of a job, as it is stored: its folder, and the content of its manifest.json."""

    folder: Folder
    manifest: dict[str, Any]

    @classmethod
    def of(cls, found: RunFolder | None) -> Self | None:
        """Return a run that was found, if any. Raise if a later release wrote it."""
        if not found:
            return None
        if (version := found.manifest.get("format")) != FORMAT_VERSION:
            problem = f"format version {version}, and this release reads version {FORMAT_VERSION}"
            raise FormatError(f"{found.location} has {problem}. Upgrade kmeans-dask.")
        return cls(Folder(found.location), migrations.upgrade_run_manifest(found.manifest))

    @property
    def status(self) -> str:
        """How the run ended: succeeded, failed, interrupted or killed. Until then, running."""
        return str(self.manifest.get("status"))

    @property
    def is_intact(self) -> bool:
        """Whether the run wrote all its files, and none has since been lost or changed in size."""
        return "files" in self.manifest and not any(map(self.has_lost, self.manifest["files"]))

    @property
    def is_accepted(self) -> bool:
        """Whether the run succeeded, or was accepted with `kmeans-dask promote`."""
        return self.status == "succeeded" or bool(self.promotions)

    @property
    def promotions(self) -> list[dict[str, Any]]:
        """One record for each time that `kmeans-dask promote` published this run, oldest first."""
        return list(self.manifest.get("promotions", ()))

    def published_at(self) -> str:
        """Return the time at which this run, which must be an accepted one, was last published."""
        return self.promotions[-1]["time"] if self.promotions else self.manifest["finished"]

    def has_lost(self, name: str) -> bool:
        """Return whether the run's file or folder `name` is missing or damaged.

        Only the number of files and their sizes are checked, and not their content.
        """
        sizes = self._file_sizes(name)
        if recorded := self.manifest.get("sizes", {}).get(name):
            return recorded != _totals(sizes)
        # No size is recorded for the rewritten files, or in runs of release 0.2.0 and before.
        # Look for what cannot be right: an empty file other than the log, or a missing chunk.
        if not sizes or (0 in sizes and name != "run.log"):
            return True
        return name.endswith(".zarr") and atomic.lacks_chunks(self.folder.of(name))

    def _file_sizes(self, name: str) -> list[int]:
        """Return the sizes of a result's files, without hidden ones such as .DS_Store."""
        sizes = atomic.file_sizes(self.folder.of(name))
        return [size for file, size in sizes.items() if "/." not in f"/{file}"]

    def record(self, **facts: Any) -> None:
        """Add `facts` to the run's manifest, and write manifest.json."""
        self.manifest |= facts
        self.folder.write_json("manifest.json", self.manifest)

    def finish(self, **facts: Any) -> None:
        """Add `facts` to manifest.json, with the names and sizes of the files that the run wrote.

        Call it once all the results are written. `is_intact` later compares the files with this
        record.
        """
        files = [n for n in self.folder.names() if _RUN_FILE.fullmatch(n) and n[0] != "."]
        sizes = {n: _totals(self._file_sizes(n)) for n in files if n not in _REWRITTEN_FILES}
        self.record(files=files, sizes=sizes, **facts)


def _totals(sizes: list[int]) -> dict[str, int]:
    return {"files": len(sizes), "bytes": sum(sizes)}


class History:
    """All the runs of one job, in the job's folder. Hold the job's lock while changing them."""

    def __init__(self, job: Job) -> None:
        self.job, self.folder = job, Folder(f"{job.output.path}/{job.name}")

    def _find(self, name: str) -> StoredRun | None:
        return StoredRun.of(run_in(self.folder.of(name))) if RUN_NAME.fullmatch(name) else None

    def runs(self) -> list[StoredRun]:
        """Return the job's runs, oldest first."""
        return [run for name in self.folder.names() if (run := self._find(name))]

    def named(self, name: str) -> StoredRun:
        """Return the run whose folder has this name or path. Raise JobError if there is none."""
        if run := self._find(name.rstrip("/").rpartition("/")[2]):
            return run
        raise JobError(f"{self.folder.location} has no run {name}. `kmeans-dask runs` lists them.")

    def published_name(self) -> Any:
        """Return the run name that latest.json holds, or None. The run itself is not opened."""
        return self.folder.read_json("latest.json").get("run")

    def latest(self) -> StoredRun | None:
        """Return the published run, or None if there is none or its folder has been removed."""
        return StoredRun.of(published_run(self.folder.location))

    def listing(self) -> list[dict[str, Any]]:
        """Return a summary of each run, oldest first, as `kmeans-dask runs --json` prints it."""
        published = self.published_name()
        return [
            {"run": run.folder.name, "run_dir": run.folder.location}
            | {"latest": run.folder.name == published}
            | {"pinned": bool(run.manifest.get("pinned")), "promoted": bool(run.promotions)}
            | {name: run.manifest.get(name) for name in _LISTED}
            for run in self.runs()
        ]

    def reason_to_run(self, fingerprint: Fingerprint, force: bool) -> str | None:
        """Return why a new run is needed, or None if the published run already has the result.

        `fingerprint` is the one that the new run would have, and `force` always gives a reason. A
        run that the latest `promote` rolled back is not repeated.
        """
        latest = self.latest()
        if force or latest is None:
            return "--force is given" if force else "there is no earlier success"
        # Repeating a run that `promote` rolled back would undo the rollback.
        is_rolled_back = any(str(fingerprint) in p["rolled_back"] for p in latest.promotions[-1:])
        before = latest.manifest.get("fingerprints", {})
        changed = [name for name, new in fingerprint._asdict().items() if new != before.get(name)]
        if changed and not is_rolled_back:
            return f"the {' and '.join(changed)} changed since {latest.folder.name}"
        return None if latest.is_intact else f"files are missing or damaged in {latest.folder.name}"

    def begin(self, fingerprint: Fingerprint) -> StoredRun:
        """Create the folder and the manifest of a new run, and return the run."""
        self._unpublish_lost_model(fingerprint)
        job, time = self.job, datetime.now(UTC)
        # Folder names must sort by age, even if two runs start in the same second.
        if earlier := [name for name in self.folder.names() if RUN_NAME.fullmatch(name)]:
            last = datetime.strptime(earlier[-1][:16], _TIME_FORMAT).replace(tzinfo=UTC)
            time = max(time, last + timedelta(seconds=1))
        run = StoredRun(Folder(self.folder.of(f"{time:{_TIME_FORMAT}}-{fingerprint}")), {})
        run.record(
            tool="kmeans-dask",
            format=FORMAT_VERSION,
            status="running",
            name=job.name,
            started=now(),
            seed=job.seed,
            id_column=job.input.id_column,
            nodata=job.input.nodata,
            dialect=job.input.model_dump(include=set(DIALECT), exclude_none=True),
            fingerprint=str(fingerprint),
            fingerprints=fingerprint._asdict(),
            versions=versions(),
        )
        return run

    def _unpublish_lost_model(self, fingerprint: Fingerprint) -> None:
        """Withdraw the published run if its model is lost and it has this `fingerprint`.

        The intact run that was published most recently takes its place, so that a repeat run gets
        its cluster numbers from the same model as the lost run did. If there is no such run,
        latest.json is removed, unless the lost run took its numbers from an earlier model. In that
        case it stays published, and opening its model raises an error.
        """
        lost = self.latest()
        is_repeated = lost and lost.manifest.get("fingerprint") == str(fingerprint)
        if not (lost and is_repeated and lost.has_lost("model.zarr")):
            return
        if others := [run for run in self.runs() if run.is_accepted and run.is_intact]:
            self.publish(max(reversed(others), key=StoredRun.published_at))
        elif "previous.zarr" not in lost.manifest.get("files", ()):
            self.folder.remove("latest.json")

    def publish(self, run: StoredRun) -> None:
        """Make `run` the published run, by writing its name to latest.json."""
        if self.folder.is_local:  # The run's files are synced already, but its folder's name isn't.
            atomic.sync_to_disk(Path(self.folder.path))
        self.folder.write_json("latest.json", {"run": run.folder.name})

    def mark_abandoned(self) -> list[StoredRun]:
        """Mark each run that is still "running" as killed, and remove its temporary files.

        Return those runs. The caller holds the job's lock, so none of them can really be running.
        """
        abandoned = [run for run in self.runs() if run.status == "running"]
        for run in abandoned:
            run.record(status="killed", error="The process ended before it could record why.")
            for name in run.folder.names():
                if atomic.SCRATCH.fullmatch(name) or (name[0] == "." and _RUN_FILE.fullmatch(name)):
                    run.folder.remove(name)
        return abandoned

    def tidy(self) -> None:
        """Remove the job's checkpoints, and the runs that `output.keep_last` no longer keeps."""
        Checkpoints(self.folder, "").clear()
        self.prune()

    def prune(self) -> None:
        """Delete old runs, but keep the newest `output.keep_last` successes and as many failures.

        A promoted run counts as successful. Failed runs are counted separately, so that they never
        push out a run that a rollback needs. The published run, pinned runs and symbolic links are
        always kept, and so are files that others added. Without `keep_last`, nothing is deleted.
        """
        if not (keep_last := self.job.output.keep_last):
            return
        latest = self.latest()
        runs = [run for run in self.runs() if not run.manifest.get("pinned")]
        accepted = [run for run in runs if run.is_accepted]
        failed = [run for run in runs if not run.is_accepted]
        for run in accepted[:-keep_last] + failed[:-keep_last]:
            is_link = run.folder.is_local and Path(run.folder.path).is_symlink()
            if not is_link and not (latest and latest.folder.name == run.folder.name):
                own_files = filter(_RUN_FILE.fullmatch, run.folder.names())
                run.folder.remove_entries([*own_files, "manifest.json"])  # The manifest goes last.


def find_run(location: str) -> StoredRun | None:
    """Return the run in a run's folder, or the published run of a job's folder, or else None."""
    return StoredRun.of(run_at(location))


#: The keys of metrics.json that a `Result` repeats.
_FIGURES = ("n_rows", "n_clusters", "n_iter", "inertia")


@dataclass
class Result:
    """The outcome of `run_job`. It is filled in step by step, so a failure has one too."""

    status: str = "failed"  #: "succeeded", "skipped", "planned" or "failed".
    run_dir: str | None = None
    n_rows: int | None = None
    n_clusters: int | None = None
    n_iter: int | None = None
    inertia: float | None = None
    resumed_from: int | None = None  #: The iteration of the checkpoint that the fit resumed from.
    metrics: dict[str, Any] = field(default_factory=dict, repr=False)  #: From metrics.json.
    plan: dict[str, Any] = field(default_factory=dict, repr=False)  #: What a dry run found.

    def set_metrics(self, metrics: dict[str, Any]) -> None:
        """Keep the content of metrics.json, and copy its main figures."""
        vars(self).update({name: metrics.get(name) for name in _FIGURES}, metrics=metrics)

    def facts(self) -> dict[str, Any]:
        """Return the main figures of the run, as its manifest stores them."""
        return {name: getattr(self, name) for name in (*_FIGURES, "resumed_from")}

    def summary(self) -> dict[str, Any]:
        """Return the object that `kmeans-dask run --json` prints."""
        return {"status": self.status, "run_dir": self.run_dir} | self.facts()
