"""One function for each scheduler, with that scheduler's quoting."""

import io
import os
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

import kmeans_dask
from kmeans_dask import Listener
from kmeans_dask.locations import is_url
from pipeline.config.cron import WEEKDAYS, Cron
from pipeline.errors import JobError
from pipeline.schedule.resources import resources_of
from pipeline.schedule.task import Task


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
