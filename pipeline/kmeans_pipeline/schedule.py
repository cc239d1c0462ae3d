"""Files for cron, systemd and Kubernetes.

A job's command, made to work from any folder and in an empty environment.

What a job's pod should ask Kubernetes for, from the memory plan.

One function for each scheduler, with that scheduler's quoting.
"""

import io
import math
import os
import re
import shlex
import shutil
import sys
import sysconfig
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dask.utils import parse_bytes
from ruamel.yaml import YAML

import kmeans_dask
from kmeans_dask import Listener
from kmeans_dask.errors import DataError
from kmeans_dask.io.filesystems import is_url
from kmeans_pipeline.compute import processes_of
from kmeans_pipeline.config.cron import WEEKDAYS, Cron
from kmeans_pipeline.config.documents import variables_in
from kmeans_pipeline.config.loader import load_job
from kmeans_pipeline.config.schema import Job
from kmeans_pipeline.errors import JobError
from kmeans_pipeline.planning import plan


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


#: The plan keeps its caches to a share of the limit, and the input will grow.
_HEADROOM = 1.5


def resources_of(job: Job, listener: Listener) -> dict[str, Any]:
    """Limits equal requests, since the job takes its threads and its caches' size from them."""
    n_processes, threads, _ = processes_of(job.compute)
    is_local = job.compute.scheduler == "local"
    amounts = {
        "cpu": str(n_processes * threads if job.compute.scheduler == "threads" or is_local else 1)
    }
    if each := _bytes_per_process(job, listener):
        in_the_pod = 1 + n_processes * is_local
        amounts["memory"] = f"{math.ceil(each * in_the_pod / 2**20)}Mi"
    return {"requests": amounts, "limits": dict(amounts)}


def _bytes_per_process(job: Job, listener: Listener) -> float | None:
    if job.compute.memory_limit:
        return parse_bytes(job.compute.memory_limit)
    try:
        return _HEADROOM * plan(job, force=False, listener=listener)["most_memory"]
    except DataError as error:
        listener.warning(f"The pod asks for no memory. Set compute.memory_limit, since: {error}")
        return None


def schedule_text(
    files: Sequence[Path], settings: Sequence[str], kind: str, image: str | None, claim: str | None
) -> str:
    task = Task.of(files, settings)
    if kind == "kubernetes":
        return _kubernetes(task, image or f"kmeans-dask:{kmeans_dask.__version__}", claim)
    for flag, value in (("--image", image), ("--claim", claim)):
        if value is not None:
            Listener().warning(f"{flag} has no effect with --as {kind}. It is for Kubernetes.")
    return _crontab(task) if kind == "cron" else _systemd(task)


def _cron_word(word: str) -> str:
    """Cron ends a command at a bare %. Escaped outside the quotes, it suits a plain shell too."""
    return r"\%".join(shlex.quote(part) if part else "" for part in word.split("%"))


def _crontab(task: Task) -> str:
    words = [f"cd {_cron_word(task.folder)} &&"] if task.folder else []
    words += [f"{name}={_cron_word(value)}" for name, value in task.environment.items()]
    command = " ".join([*words, *map(_cron_word, task.command)])
    return (
        "# The job's own lock prevents overlap. A cron that ignores CRON_TZ, as Debian's does,\n"
        "# uses the machine's time zone.\n"
        f"CRON_TZ={task.timezone}\n{' '.join(task.cron.fields)} {command}\n"
    )


def _unit_word(word: str) -> str:
    return '"' + word.replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%") + '"'


def _calendars(cron: Cron) -> list[str]:
    def listed(values: list[int], every: int) -> str:
        return "*" if len(values) == every else ",".join(f"{value:02}" for value in values)

    weekdays = ",".join(WEEKDAYS[day].title() for day in cron.weekdays) + " "
    month, day = f"*-{listed(cron.months, 12)}", listed(cron.days, 31)
    time = f"{listed(cron.hours, 24)}:{listed(cron.minutes, 60)}:00"
    if cron.either_day:
        return [f"{month}-{day} {time}", f"{weekdays}{month}-* {time}"]
    return [f"{'' if cron.has_every_weekday else weekdays}{month}-{day} {time}"]


def _systemd(task: Task) -> str:
    program, *arguments = map(_unit_word, task.command)
    lines = [
        f"# {task.name}.service",
        "[Unit]",
        f"Description=kmeans-dask job {task.name}",
        "",
        "[Service]",
        "Type=oneshot",
        *([f"WorkingDirectory={task.folder.replace('%', '%%')}"] if task.folder else []),
        *(f"Environment={_unit_word(f'{k}={v}')}" for k, v in task.environment.items()),
        f"ExecStart={program} {' '.join(arguments).replace('$', '$$')}",
        "",
        f"# {task.name}.timer",
        "[Unit]",
        f"Description=Schedule of {task.name}",
        "",
        "[Timer]",
        *(f"OnCalendar={calendar} {task.timezone}" for calendar in _calendars(task.cron)),
        "Persistent=true",
        "",
        "[Install]",
        "WantedBy=timers.target",
    ]
    return "\n".join(lines) + "\n"


def _kubernetes_schedule(cron: Cron) -> str:
    """Kubernetes takes either day field as enough, unless one of them is a star without a step.

    So a field that leaves nothing out is written as a bare star, on which the two agree.
    """
    minute, hour, day, month, weekday = cron.fields
    if "7" in weekday:  # Kubernetes knows Sunday only as 0.
        weekday = ",".join(map(str, cron.weekdays))
    if cron.either_day:
        if cron.has_every_day or cron.has_every_weekday:
            day = weekday = "*"
    elif cron.has_every_day or cron.has_every_weekday:
        day = "*" if cron.has_every_day else day
        weekday = "*" if cron.has_every_weekday else weekday
    else:
        raise JobError(
            f"schedule.cron is {' '.join(cron.fields)!r}. Cron runs it on days that match both "
            "the day and the weekday, but Kubernetes would on days that match either. "
            "Set one of the two to *, or use --as cron or --as systemd."
        )
    return " ".join([minute, hour, day, month, weekday])


def _kubernetes(task: Task, image: str, claim: str | None) -> str:
    def text(word: str) -> str:
        return word.replace("$", "$$")

    container: dict[str, Any] = {
        "name": "kmeans-dask",
        "image": image,
        "command": ["kmeans-dask", *map(text, task.command[1:])],
        "env": [{"name": name, "value": text(value)} for name, value in task.environment.items()],
        "resources": resources_of(task.job, Listener()),
    } | ({"workingDir": task.folder} if task.folder else {})
    pod: dict[str, Any] = {"restartPolicy": "Never", "containers": [container]}
    if claim:
        paths = [*task.files, task.job.input.path, task.job.output.path]
        root = os.path.commonpath([path for path in paths if not is_url(path)])
        root = str(Path(root).parent) if root in task.files else root
        if root == "/":
            raise JobError("--claim needs the job, its input and its output under one folder.")
        container["volumeMounts"] = [{"name": "data", "mountPath": root}]
        pod["volumes"] = [{"name": "data", "persistentVolumeClaim": {"claimName": claim}}]
    # Trying again cannot mend a bad job, bad data or a failed check.
    final = {"action": "FailJob", "onExitCodes": {"operator": "In", "values": [2, 3, 4]}}
    run = {"backoffLimit": 3, "podFailurePolicy": {"rules": [final]}, "template": {"spec": pod}}
    timing = {
        "schedule": _kubernetes_schedule(task.cron),
        "timeZone": task.timezone,
        "concurrencyPolicy": "Forbid",
    }
    document = {"apiVersion": "batch/v1", "kind": "CronJob", "metadata": {"name": task.name}}
    yaml, out = YAML(), io.StringIO()
    yaml.width, yaml.version = 4096, (1, 1)  # Kubernetes reads YAML 1.1, where `no` is false.
    yaml.dump(document | {"spec": timing | {"jobTemplate": {"spec": run}}}, out)
    return out.getvalue().partition("---\n")[2]
