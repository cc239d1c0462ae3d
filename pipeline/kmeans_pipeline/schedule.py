"""Writes the files with which cron, systemd or Kubernetes runs a job, for `kmeans-dask schedule`.

The scheduled command has absolute paths and carries the environment variables that the job refers
to, so it works from any folder and in an empty environment.
"""

import math
import os
import re
import shlex
import shutil
import sys
import sysconfig
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dask.utils import parse_bytes

from kmeans_dask import Listener, __version__
from kmeans_dask.errors import DataError
from kmeans_dask.io.filesystems import is_url
from kmeans_pipeline.attempt import plan
from kmeans_pipeline.compute import processes_of
from kmeans_pipeline.config import loader
from kmeans_pipeline.config.cron import WEEKDAYS, Cron
from kmeans_pipeline.config.loader import Document, dotted, read_file, read_setting
from kmeans_pipeline.config.schema import Job, may_be_secret
from kmeans_pipeline.errors import JobError

#: A pod asks for this multiple of the job's estimated peak memory and spill. Caches may use only a
#: fraction of the pod's limit, and the input will grow.
_HEADROOM = 1.5
#: The group of the user in the Dockerfile.
_IMAGE_GROUP = 10001
#: The longest name that Kubernetes allows for a CronJob.
_MAX_NAME_LENGTH = 52


def schedule_text(files: Sequence[Path], settings: Sequence[str], kind: str, **pod: str) -> str:
    """Return the text of a file with which a scheduler runs the job on its schedule.

    `files` and `settings` are the job files and the `--set` values. `kind` is "cron", "systemd" or
    "kubernetes". `pod` has the flags that only Kubernetes uses: `image` and `claim`.
    """
    task = _ScheduledJob(files, settings)
    if kind == "kubernetes":
        return _kubernetes(task, **pod)
    for flag in pod:
        Listener().warning(f"--{flag} has no effect with --as {kind}. It is for Kubernetes.")
    return _crontab(task) if kind == "cron" else _systemd(task)


class _ScheduledJob:
    """What any scheduler needs to know about a job: its name, times, command and environment."""

    def __init__(self, files: Sequence[Path], settings: Sequence[str]) -> None:
        self.job = job = loader.load_job(files, settings)
        if job.schedule is None:
            raise JobError(f'{files[0]} has no schedule. Add `schedule: {{cron: "0 2 * * *"}}`.')
        self.cron, self.timezone = Cron(job.schedule.cron), job.schedule.timezone
        if not self.cron.ever_fires:
            problem = f"schedule.cron is {job.schedule.cron!r}, which never fires"
            reason = f"none of those months has a day {self.cron.days[0]}"
            raise JobError(f"{problem}: {reason}. Choose an earlier day.")
        plain = unicodedata.normalize("NFKD", job.name).encode("ascii", "ignore").decode().lower()
        #: A name that is valid for a systemd unit and for a Kubernetes CronJob.
        self.name = f"kmeans-{re.sub('[^a-z0-9]+', '-', plain)}"[:_MAX_NAME_LENGTH].strip("-")
        self.files = [str(file.absolute().parent.resolve() / file.name) for file in files]
        overrides = [word for setting in settings for word in ("--set", setting)]
        self.command = [_program_path(), "run", *self.files, *overrides, "--quiet"]
        documents = [*map(read_file, files), *map(read_setting, settings)]
        if job.input.uses_date and any(("date",) in d.origins for d in documents):
            Listener().warning("The job sets date, so every scheduled run has that $date.")
        #: The current values of the environment variables that the job refers to.
        self.environment = _environment_of(documents, len(files))
        #: The working folder, from which relative paths in `--set` start. None if none is needed.
        self.folder = str(Path.cwd()) if settings else None
        if "\n" in "".join([*self.command, *self.environment.values(), self.folder or ""]):
            raise JobError("A path or a setting holds a line break, which cannot be scheduled.")


def _environment_of(documents: list[Document], n_files: int) -> dict[str, str]:
    """Return the variables that the job's files and then its `--set` flags use, but no secret."""
    names, secrets = set[str](), set[str]()
    for number, document in enumerate(documents):
        for key, origin in document.origins.items():
            (secrets if may_be_secret(key) else names).update(origin.variables)
            if may_be_secret(key) and number >= n_files and origin.text and not origin.variables:
                raise JobError(f"{dotted(key)} may be a secret. Set it in the job's file instead.")
    for name in sorted(secrets - names):
        Listener().warning(f"{name} may be a secret, so it is left out. Add it to the output.")
    return {name: os.environ[name] for name in sorted(names & set(os.environ))}


def _program_path() -> str:
    """Return the absolute path of the `kmeans-dask` executable."""
    called = Path(sys.argv[0])
    found = shutil.which(called) if called.name == "kmeans-dask" else None
    return str(Path(found or f"{sysconfig.get_path('scripts')}/kmeans-dask").absolute())


def _crontab(task: _ScheduledJob) -> str:
    """Return the crontab lines that run the job."""

    def quote(word: str) -> str:
        """Quote a word for cron and the shell. Cron ends a command at a % that is not escaped."""
        return r"\%".join(shlex.quote(piece) if piece else "" for piece in word.split("%"))

    words = [f"cd {quote(task.folder)} &&"] if task.folder else []
    words += [f"{name}={quote(value)}" for name, value in task.environment.items()]
    command = " ".join([*words, *map(quote, task.command)])
    return (
        "# The job's own lock stops runs from overlapping. Some crons, such as Debian's, ignore\n"
        "# CRON_TZ and use the machine's time zone.\n"
        f"CRON_TZ={task.timezone}\n{' '.join(task.cron.fields)} {command}\n"
    )


def _systemd(task: _ScheduledJob) -> str:
    """Return a systemd service and its timer, each after a comment that gives its file name."""

    def quote(word: str) -> str:
        return '"' + word.replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%") + '"'

    def unit(kind: str, description: str, lines: list[str]) -> str:
        head = f"# {task.name}.{kind}\n[Unit]\nDescription={description} {task.name}\n"
        return "\n".join([head, f"[{kind.title()}]", *lines, ""])

    program, *arguments = map(quote, task.command)
    service = ["Type=oneshot"]
    service += [f"WorkingDirectory={task.folder.replace('%', '%%')}"] if task.folder else []
    service += [f"Environment={quote(f'{k}={v}')}" for k, v in task.environment.items()]
    service += [f"ExecStart={program} {' '.join(arguments).replace('$', '$$')}"]
    timer = [f"OnCalendar={times} {task.timezone}" for times in _systemd_calendars(task.cron)]
    timer += ["Persistent=true", "", "[Install]", "WantedBy=timers.target"]
    return unit("service", "kmeans-dask job", service) + "\n" + unit("timer", "Schedule of", timer)


def _systemd_calendars(cron: Cron) -> list[str]:
    """Return the `OnCalendar` values that together fire at the same times as `cron`."""

    def listed(values: list[int], n_possible: int) -> str:
        return "*" if len(values) == n_possible else ",".join(f"{value:02}" for value in values)

    weekdays = ",".join(WEEKDAYS[day].title() for day in cron.weekdays) + " "
    month, day = f"*-{listed(cron.months, 12)}", listed(cron.days, 31)
    time = f"{listed(cron.hours, 24)}:{listed(cron.minutes, 60)}:00"
    if cron.either_day:  # One value requires both the day and the weekday, so two are needed.
        return [f"{month}-{day} {time}", f"{weekdays}{month}-* {time}"]
    return [f"{'' if len(cron.weekdays) == 7 else weekdays}{month}-{day} {time}"]


def _kubernetes(task: _ScheduledJob, image: str = "", claim: str = "") -> str:
    """Return a Kubernetes CronJob that runs the job in `image`, with the volume `claim` mounted."""
    # Kubernetes expands $(NAME) in these values, unless the $ is doubled.
    container: dict[str, Any] = {
        "name": "kmeans-dask",
        "image": image or f"kmeans-dask:{__version__}",
        "command": ["kmeans-dask", *(word.replace("$", "$$") for word in task.command[1:])],
        "env": [{"name": k, "value": v.replace("$", "$$")} for k, v in task.environment.items()],
        "resources": _pod_resources(task.job),
    } | ({"workingDir": task.folder} if task.folder else {})
    pod: dict[str, Any] = {"restartPolicy": "Never", "containers": [container]}
    # A volume belongs to root unless a group is named. Only its top is checked at each start.
    pod["securityContext"] = {"fsGroup": _IMAGE_GROUP, "fsGroupChangePolicy": "OnRootMismatch"}
    if claim:
        paths = [*task.files, *task.job.input.paths, task.job.output.path]
        root = os.path.commonpath([path for path in paths if not is_url(path)])
        root = str(Path(root).parent) if root in task.files else root
        if root == "/":
            raise JobError("--claim needs the job, its input and its output under one folder.")
        container["volumeMounts"] = [{"name": "data", "mountPath": root}]
        pod["volumes"] = [{"name": "data", "persistentVolumeClaim": {"claimName": claim}}]
    # A retry cannot fix a bad job (exit code 2), bad data (3) or a failed check (4).
    no_retry = {"action": "FailJob", "onExitCodes": {"operator": "In", "values": [2, 3, 4]}}
    run = {"backoffLimit": 3, "podFailurePolicy": {"rules": [no_retry]}, "template": {"spec": pod}}
    timing = {"schedule": _kubernetes_schedule(task.cron), "timeZone": task.timezone}
    spec = timing | {"concurrencyPolicy": "Forbid", "jobTemplate": {"spec": run}}
    document = {"apiVersion": "batch/v1", "kind": "CronJob", "metadata": {"name": task.name}}
    # Kubernetes reads YAML 1.1, where `no` is false.
    return loader.dump_yaml(document | {"spec": spec}, version=(1, 1)).partition("---\n")[2]


def _kubernetes_schedule(cron: Cron) -> str:
    """Return an expression that Kubernetes reads as the same times that cron reads in `cron`.

    Kubernetes runs on a date that matches either the day or the weekday, unless one of the two is a
    plain `*`. Cron requires both if one merely starts with `*`. A field that matches every value is
    therefore rewritten as a plain `*`, on which the two agree.

    Raise JobError if a date must match both fields, which Kubernetes cannot express.
    """
    minute, hour, day, month, weekday = cron.fields
    if "7" in weekday:  # Kubernetes accepts only 0 for Sunday.
        weekday = ",".join(map(str, cron.weekdays))
    has_every_day, has_every_weekday = len(cron.days) == 31, len(cron.weekdays) == 7
    if has_every_day or has_every_weekday:
        day = "*" if has_every_day or cron.either_day else day
        weekday = "*" if has_every_weekday or cron.either_day else weekday
    elif not cron.either_day:
        raise JobError(
            f"schedule.cron is {' '.join(cron.fields)!r}. Cron runs it on days that match both "
            "the day and the weekday, but Kubernetes would run it on days that match either. "
            "Set one of the two to *, or use --as cron or --as systemd."
        )
    return " ".join([minute, hour, day, month, weekday])


def _pod_resources(job: Job) -> dict[str, Any]:
    """Return the CPU, the memory and the disk for spill that the job's pod asks for.

    The first two are also limits, because the job sizes its threads and caches from the limits.
    """
    compute, (n_processes, n_threads, _) = job.compute, processes_of(job.compute)
    n_in_pod = 1 + n_processes if compute.scheduler == "local" else 1
    spills = compute.spill != "none" and not compute.is_remote
    memory = compute.memory_limit and parse_bytes(compute.memory_limit)
    disk = spills and compute.spill_limit and n_processes * parse_bytes(compute.spill_limit)
    try:
        if not memory or (spills and not disk):
            facts = plan(job, force=False, listener=Listener())
            memory = memory or _HEADROOM * facts["most_memory"]
            # The pod may have less memory than this machine, and then spills up to all the rows.
            spilled = facts["spilled_bytes"] if compute.memory_limit else facts["data_bytes"]
            disk = disk or spills * _HEADROOM * max(spilled, 1)
    except DataError as error:
        unknown, key = ("disk", "spill_limit") if memory else ("memory", "memory_limit")
        Listener().warning(f"The pod has no {unknown} request. Set compute.{key}. {error}")
    limits = {"cpu": str(1 if compute.is_remote else n_processes * n_threads)}
    limits |= {"memory": f"{math.ceil(n_in_pod * memory / 2**20)}Mi"} if memory else {}
    storage = {"ephemeral-storage": f"{math.ceil(disk / 2**20)}Mi"} if disk else {}
    return {"requests": limits | storage, "limits": limits}
