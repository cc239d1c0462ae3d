"""A job's folder: its runs, and which of them is published."""

import dataclasses
import re
from datetime import UTC, datetime, timedelta
from typing import Any

from kmeans_dask.errors import FormatError
from kmeans_dask.locations import absolute
from pipeline.config.loader import job_text
from pipeline.config.schema import Job
from pipeline.runs.files import Folder
from pipeline.runs.fingerprint import Fingerprint, versions

FORMAT_VERSION = 1
_STAMP = "%Y%m%dT%H%M%SZ"
_RUN_NAME = re.compile(r"\d{8}T\d{6}Z-[0-9a-f]{12}")


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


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
        name = str(self.folder.read_json("latest.json").get("run"))
        return Run.open(self.folder / name) if _RUN_NAME.fullmatch(name) else None

    def begin(self, job: Job, fingerprint: Fingerprint) -> Run:
        """Start a run's folder. Names sort by age, also for two runs in one second."""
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
            fingerprint=str(fingerprint),
            fingerprints=dataclasses.asdict(fingerprint),
            versions=versions(),
        )
        return run

    def publish(self, run: Run) -> None:
        self.folder.write_json("latest.json", {"run": run.folder.name})


def write_job(run: Run, job: Job) -> None:
    run.folder.write("job.yaml", job_text(job))


def find_model(location: str) -> str:
    """The model that a path stands for: itself, a run's, or that of a job's latest run."""
    folder = Folder(absolute(location))
    run = Run.open(folder) or History(folder).latest()
    return run.folder.of("model.zarr") if run else folder.location
