"""A job's command, made to work from any folder and in an empty environment."""

import os
import re
import shutil
import sys
import sysconfig
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pipeline.config.cron import Cron
from pipeline.config.documents import variables_in
from pipeline.config.loader import load_job
from pipeline.config.schema import Job
from pipeline.errors import JobError


@dataclass(frozen=True)
class Task:
    job: Job
    name: str  #: Fit for a unit or a CronJob.
    cron: Cron
    timezone: str
    files: list[str]
    command: list[str]
    environment: dict[str, str]  #: The variables that the job refers to, as they are now.
    folder: str | None  #: Where the paths in `--set` start.

    @classmethod
    def of(cls, files: Sequence[Path], settings: Sequence[str]) -> "Task":
        job = load_job(files, settings)
        if job.schedule is None:
            raise JobError(f'{files[0]} has no schedule. Add `schedule: {{cron: "0 2 * * *"}}`.')
        cron = Cron.parse(job.schedule.cron)
        if not cron.ever_fires:
            raise JobError(
                f"schedule.cron is {job.schedule.cron!r}, which never fires: none of those months "
                f"has a day {cron.days[0]}. Choose an earlier day."
            )
        paths = [str(file.absolute().parent.resolve() / file.name) for file in files]
        overrides = [word for setting in settings for word in ("--set", setting)]
        command = [_program(), "run", *paths, *overrides, "--quiet"]
        texts = [*(file.read_text("utf-8", "replace") for file in files), *settings]
        lines = (re.sub(r"(^|\s)#.*", "", text) for text in texts)
        names = sorted({name for text in lines for name in variables_in(text)} & set(os.environ))
        environment = {name: os.environ[name] for name in names}
        folder = str(Path.cwd()) if settings else None
        if any("\n" in word for word in (*command, *environment.values(), folder or "")):
            raise JobError("A path or a setting holds a line break, which cannot be scheduled.")
        plain = unicodedata.normalize("NFKD", job.name).encode("ascii", "ignore").decode().lower()
        name = f"kmeans-{re.sub('[^a-z0-9]+', '-', plain)}"[:52].strip("-")
        return cls(job, name, cron, job.schedule.timezone, paths, command, environment, folder)


def _program() -> str:
    called = Path(sys.argv[0])
    found = shutil.which(called) if called.name == "kmeans-dask" else None
    return str(Path(found or f"{sysconfig.get_path('scripts')}/kmeans-dask").absolute())
