"""What decides a run's result. Equal fingerprints mean that nothing needs to be done again.

A job's folder: its runs, and which of them is published.
"""

import contextlib
import dataclasses
import hashlib
import importlib.metadata
import json
import platform
import re
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

import kmeans_dask
from kmeans_dask.defaults import DIALECT, EXPORTS, PACKAGES, READERS
from kmeans_dask.errors import FormatError
from kmeans_dask.io.atomic import SCRATCH, file_sizes, lacks_chunks, sync_to_disk
from kmeans_dask.io.filesystems import absolute
from kmeans_pipeline.config.loader import job_text
from kmeans_pipeline.config.schema import Job
from kmeans_pipeline.errors import JobError
from kmeans_pipeline.runs.files import Folder

_NO_EFFECT: Any = {
    "name": True,
    "compute": True,
    "schedule": True,
    "output": {"path", "keep_last", "incremental", "metrics_file"},
}


def versions() -> dict[str, str]:
    found = {"kmeans-dask": kmeans_dask.__version__, "python": platform.python_version()}
    for name in (*PACKAGES, *READERS, "scikit-learn", "deltalake", "pyiceberg"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):  # An optional reader.
            found[name] = importlib.metadata.version(name)
    return found


def short_digest(values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:12]


@dataclass(frozen=True)
class Fingerprint:
    settings: str
    versions: str
    input: str

    @classmethod
    def of(cls, job: Job, input_digest: str) -> "Fingerprint":
        settings = job.model_dump(exclude=_NO_EFFECT)
        return cls(short_digest(settings), short_digest(versions()), input_digest)

    def __str__(self) -> str:
        return short_digest([self.settings, self.versions, self.input])


FORMAT_VERSION = 1
#: How the `error` of a run that failed its checks begins.
FAILED_CHECKS = "Checks: "
#: In 0.1.0, such a run's manifest lists no files.
_RESULTS = ("model.zarr", "labels.zarr", "metrics.json")
#: These are written again after the manifest, so their sizes are not recorded.
_REWRITTEN = ("run.log", "report.html")
_STAMP = "%Y%m%dT%H%M%SZ"
_RUN_NAME = re.compile(r"\d{8}T\d{6}Z-[0-9a-f]{12}")
#: What a run writes, and the drafts of it that a kill may leave.
_OURS = re.compile(
    r"\.?(job\.yaml|metrics\.json|report\.html|run\.log|clusters\.csv|sample\.parquet"
    rf"|labels\.(zarr|{'|'.join(EXPORTS.values())})|(model|previous)\.zarr|manifest\.json(?=\.))"
    r"(\.[0-9a-f]{8}\.partial(\.old)?|\.kmeans-dask)?"
)


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def _totals(sizes: list[int]) -> dict[str, int]:
    return {"files": len(sizes), "bytes": sum(sizes)}


class Run:
    def __init__(self, folder: Folder, manifest: dict[str, Any]) -> None:
        self.folder, self.manifest = folder, manifest

    @classmethod
    def open(cls, folder: Folder) -> "Run | None":
        """The run in a folder, if we wrote it."""
        manifest = folder.read_json("manifest.json")
        if manifest.get("tool") != "kmeans-dask":
            return None
        if manifest.get("format") != FORMAT_VERSION:
            raise FormatError(
                f"{folder.location} has format version {manifest.get('format')}, and this release "
                f"reads version {FORMAT_VERSION}. Upgrade kmeans-dask."
            )
        return cls(folder, manifest)

    @property
    def status(self) -> str:
        return str(self.manifest.get("status"))

    @property
    def is_whole(self) -> bool:
        return not any(map(self.has_lost, self.manifest.get("files", _RESULTS)))

    def has_lost(self, name: str) -> bool:
        """Whether a result is missing, in whole or in part. It lists files, and reads no data."""
        sizes = self._sizes_of(name)
        if recorded := self.manifest.get("sizes", {}).get(name):
            return recorded != _totals(sizes)
        # Runs of 0.2.0 and before recorded no sizes. Only a log can be empty in a whole run.
        if not sizes or (0 in sizes and name != "run.log"):
            return True
        return name.endswith(".zarr") and lacks_chunks(self.folder.of(name))

    def _sizes_of(self, name: str) -> list[int]:
        """Hidden files, such as .DS_Store and Hadoop's checksums, are not part of a result."""
        sizes = file_sizes(self.folder.of(name))
        return [size for file, size in sizes.items() if "/." not in f"/{file}"]

    @property
    def is_complete(self) -> bool:
        """Whether it got as far as its checks."""
        has_failed_checks = str(self.manifest.get("error")).startswith(FAILED_CHECKS)
        return (self.status == "succeeded" or has_failed_checks) and self.is_whole

    @property
    def is_good(self) -> bool:
        return self.status == "succeeded" or bool(self.promotions)

    @property
    def promotions(self) -> list[dict[str, Any]]:
        return list(self.manifest.get("promotions", ()))

    @property
    def published_at(self) -> str:
        """When a good run was last published."""
        return self.promotions[-1]["time"] if self.promotions else self.manifest["finished"]

    def finish(self, **facts: Any) -> None:
        """For a run that has written all its files."""
        files = [n for n in self.folder.names() if _OURS.fullmatch(n) and not n.startswith(".")]
        sizes = {name: _totals(self._sizes_of(name)) for name in files if name not in _REWRITTEN}
        self.record(files=files, sizes=sizes, **facts)

    def delete(self) -> None:
        """Whatever someone else has put in the folder stays. The manifest goes last."""
        for name in [*filter(_OURS.fullmatch, self.folder.names()), "manifest.json"]:
            self.folder.remove(name)
        if self.folder.is_local and not self.folder.names():
            self.folder.fs.rmdir(self.folder.path)

    def record(self, **facts: Any) -> None:
        self.manifest |= facts
        self.folder.write_json("manifest.json", self.manifest)


class History:
    def __init__(self, folder: Folder) -> None:
        self.folder = folder

    @classmethod
    def of(cls, job: Job) -> "History":
        return cls(Folder(job.output.path) / job.name)

    def runs(self) -> list[Run]:
        """Oldest first."""
        names = filter(_RUN_NAME.fullmatch, self.folder.names())
        return [run for name in names if (run := Run.open(self.folder / name))]

    def latest(self) -> Run | None:
        """None if there is none, or if its folder has been removed."""
        if "latest.json" not in self.folder.names():
            return None
        name = str(self.folder.read_json("latest.json").get("run"))
        if _RUN_NAME.fullmatch(name):
            run = Run.open(folder := self.folder / name)
            if run or not folder.names():
                return run
        broken = f"{name}/manifest.json" if _RUN_NAME.fullmatch(name) else "latest.json"
        raise FormatError(
            f"{self.folder.of(broken)} is damaged. Restore it from a copy, or remove latest.json "
            "to number the clusters afresh."
        )

    def published_name(self) -> Any:
        return self.folder.read_json("latest.json").get("run")

    def listing(self) -> list[dict[str, Any]]:
        published = self.published_name()
        facts = (
            "status",
            "started",
            "finished",
            "n_rows",
            "n_clusters",
            "n_iter",
            "inertia",
            "error",
        )
        return [
            {"run": run.folder.name, "run_dir": run.folder.location}
            | {"latest": run.folder.name == published}
            | {"pinned": bool(run.manifest.get("pinned")), "promoted": bool(run.promotions)}
            | {name: run.manifest.get(name) for name in facts}
            for run in self.runs()
        ]

    def named(self, name: str) -> Run:
        """By its folder's name or path."""
        own = name.rstrip("/").rpartition("/")[2]
        run = Run.open(self.folder / own) if _RUN_NAME.fullmatch(own) else None
        if run is None:
            raise JobError(f"{self.folder.location} has no run {name}. `runs` lists them.")
        return run

    def begin(self, job: Job, fingerprint: Fingerprint) -> Run:
        """Start a run's folder. Names sort by age, also for two runs in one second."""
        self._withdraw_lost_model(fingerprint)
        time = datetime.now(UTC)
        if earlier := [name for name in self.folder.names() if _RUN_NAME.fullmatch(name)]:
            last = datetime.strptime(earlier[-1][:16], _STAMP).replace(tzinfo=UTC)
            time = max(time, last + timedelta(seconds=1))
        run = Run(self.folder / f"{time.strftime(_STAMP)}-{fingerprint}", {})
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
            fingerprints=dataclasses.asdict(fingerprint),
            versions=versions(),
        )
        return run

    def _withdraw_lost_model(self, fingerprint: Fingerprint) -> None:
        """If this run repeats a published one whose model is lost, go back to the run before that.

        The new run then gets the cluster numbers that the lost one had. Where that cannot be done,
        the run stays published, and opening its model gives an error.
        """
        lost = self.latest()
        if not lost or lost.manifest.get("fingerprint") != str(fingerprint):
            return
        if not lost.has_lost("model.zarr"):
            return
        others = [run for run in self.runs() if run.is_good and run.is_whole]
        if others:
            self.publish(max(reversed(others), key=lambda run: run.published_at))
        elif "previous.zarr" not in lost.manifest.get("files", ()):
            self.folder.remove("latest.json")

    def reason_to_run(self, fingerprint: Fingerprint, force: bool) -> str | None:
        """None if the latest success already holds the result."""
        latest = self.latest()
        if force or latest is None:
            return "--force is given" if force else "there is no earlier success"
        # Making the same run again would undo the rollback.
        is_rolled_back = any(str(fingerprint) in p["rolled_back"] for p in latest.promotions[-1:])
        theirs, ours = latest.manifest.get("fingerprints", {}), dataclasses.asdict(fingerprint)
        changed = [name for name in ours if ours[name] != theirs.get(name)]
        if changed and not is_rolled_back:
            return f"the {' and '.join(changed)} changed since {latest.folder.name}"
        return None if latest.is_whole else f"files are missing or damaged in {latest.folder.name}"

    def mark_abandoned(self) -> list[Run]:
        """Call it under the lock, when no run can be under way."""
        abandoned = [run for run in self.runs() if run.status == "running"]
        for run in abandoned:
            run.record(status="killed", error="The process ended without a trace.")
            for name in run.folder.names():
                if SCRATCH.fullmatch(name) or (name.startswith(".") and _OURS.fullmatch(name)):
                    run.folder.remove(name)
        return abandoned

    def prune(self, keep_last: int | None) -> None:
        """Failures are counted apart, so that they never push out what a rollback needs."""
        if not keep_last:
            return
        latest = self.latest()
        runs = [run for run in self.runs() if not run.manifest.get("pinned")]
        good, failed = [r for r in runs if r.is_good], [r for r in runs if not r.is_good]
        for run in good[:-keep_last] + failed[:-keep_last]:
            linked = run.folder.is_local and Path(run.folder.path).is_symlink()
            if not linked and not (latest and latest.folder.name == run.folder.name):
                run.delete()

    def publish(self, run: Run) -> None:
        if self.folder.is_local:  # The run's files are synced already, but not its folder's name.
            sync_to_disk(Path(self.folder.path))
        self.folder.write_json("latest.json", {"run": run.folder.name})


def write_job(run: Run, job: Job, has_previous: bool) -> None:
    """The job, tied to this run's own copies of the models that it depends on."""
    pinned = {"previous": "previous.zarr" if has_previous else "none"}
    model = job.model.model_copy(update={"path": "model.zarr"} if job.model.path else pinned)
    run.folder.write("job.yaml", job_text(job.model_copy(update={"model": model})))


def find_run(location: str) -> Run | None:
    """The run in a folder, or the latest one of a job's folder."""
    folder = Folder(absolute(location))
    return Run.open(folder) or History(folder).latest()


def find_model(location: str) -> str:
    """The model that a path stands for: itself, or a run's."""
    run = find_run(location)
    return run.folder.of("model.zarr") if run else absolute(location)
