"""What `schedule` prints, checked by the schedulers' own tools."""

import itertools
import json
import re
import shutil
import subprocess
from datetime import datetime, timedelta

import kubernetes_validate
import pytest
from ruamel.yaml import YAML

from kmeans_pipeline.config.cron import Cron
from support import EIGHT, cli, refusal, store, write_job

needs_systemd = pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd")


@pytest.fixture
def job(tmp_path, monkeypatch):
    folder = tmp_path / "it's 100% a $path"
    folder.mkdir()
    monkeypatch.setenv("DATA", str(store(folder / "x.zarr", EIGHT)))
    return write_job(folder, "${DATA}", schedule={"cron": "0 2 * * *", "timezone": "Asia/Tokyo"})


def test_the_crontab_command_runs_in_an_empty_environment(job):
    *_, zone, line = cli("schedule", job, "--as", "cron", "--set", "seed=3").stdout.splitlines()
    assert (zone, line[:10]) == ("CRON_TZ=Asia/Tokyo", "0 2 * * * ")
    assert not re.search(r"(?<!\\)%", line)
    command = line[10:].replace(r"\%", "%")  # As cron does.
    done = subprocess.run(["/bin/sh", "-c", command], env={}, cwd="/", capture_output=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")
    assert (job.parent / "runs/job/latest.json").exists()


@needs_systemd
def test_systemd_accepts_the_units(job, tmp_path):
    text = cli("schedule", job, "--as", "systemd", "--set", "seed=3").stdout
    _, *pieces = re.split(r"^# (\S+)\n", text, flags=re.MULTILINE)
    for name, content in zip(pieces[::2], pieces[1::2], strict=True):
        (tmp_path / name).write_text(content)
    units = [tmp_path / name for name in pieces[::2]]
    done = subprocess.run(["systemd-analyze", "verify", *units], capture_output=True, text=True)
    assert (done.returncode, done.stderr, len(units)) == (0, "", 2)
    assert "100%% a $$path/job.yaml" in text


@needs_systemd
@pytest.mark.parametrize(
    ("cron", "fires"),
    [
        ("0 2 * * *", lambda t: (t.minute, t.hour) == (0, 2)),
        (
            "*/25 9-17/4 * * mon-fri",
            lambda t: t.minute % 25 == 0 and t.hour in (9, 13, 17) and t.weekday() < 5,
        ),
        (
            "30 4 1,15 * 7",
            lambda t: (t.minute, t.hour) == (30, 4) and (t.day in (1, 15) or t.weekday() == 6),
        ),
        ("0 0 */2 * 1", lambda t: (t.minute, t.hour, t.day % 2, t.weekday()) == (0, 0, 1, 0)),
        ("@monthly", lambda t: (t.minute, t.hour, t.day) == (0, 0, 1)),
    ],
)
def test_the_timer_fires_when_cron_would(job, cron, fires):
    text = cli("schedule", job, "--as", "systemd", "--set", f"schedule.cron='{cron}'").stdout
    options = ["--iterations=12", "--base-time=2030-01-01 00:00:30 UTC"]
    words = ["systemd-analyze", "calendar", *options, *re.findall(r"OnCalendar=(.*)", text)]
    said = subprocess.check_output(words, text=True, env={"TZ": "UTC", "PATH": "/usr/bin:/bin"})
    found = sorted(set(re.findall(r"(?:elapse|#\d+): \w+ (\S+ \S+) UTC", said)))[:12]
    times = (datetime(2030, 1, 1) + timedelta(minutes=5 * i) for i in range(1, 120_000))
    assert found == [str(t) for t in times if fires(t + timedelta(hours=9))][:12]


def test_the_cron_job_is_valid(job):
    text = cli("schedule", job, "--as", "kubernetes", "--claim", "data").stdout
    document = YAML(typ="safe").load(text)
    kubernetes_validate.validate(document, kubernetes_validate.utils.latest_version(), strict=True)
    assert document["spec"]["timeZone"] == "Asia/Tokyo"
    assert document["spec"]["concurrencyPolicy"] == "Forbid"
    pod = document["spec"]["jobTemplate"]["spec"]["template"]["spec"]
    assert pod["securityContext"]["fsGroup"] == 10001


def test_the_pod_asks_for_what_the_plan_needs(job):
    def resources(*settings):
        flags = [word for setting in settings for word in ("--set", setting)]
        text = cli("schedule", job, "--as", "kubernetes", *flags).stdout
        pod = YAML(typ="safe").load(text)["spec"]["jobTemplate"]["spec"]["template"]["spec"]
        return pod["containers"][0]["resources"]["requests"]

    peak = json.loads(cli("run", job, "--dry-run", "--json").stdout)["most_memory"]
    assert peak < int(resources()["memory"].removesuffix("Mi")) * 2**20 < 2 * peak
    local = "compute={scheduler: local, workers: 3, memory_limit: 1GiB}"
    assert resources(local, "compute.spill=none") == {"cpu": "3", "memory": "4096Mi"}
    assert resources(local, "compute.spill_limit=2GiB")["ephemeral-storage"] == "6144Mi"
    assert resources()["ephemeral-storage"] == "1Mi"
    assert list(resources("input.path=elsewhere.zarr")) == ["cpu"]


def days_of(cron, either):
    pairs = itertools.product(range(1, 32), range(7))
    combine = any if either else all
    return {(d, w) for d, w in pairs if combine([d in cron.days, w in cron.weekdays])}


@pytest.mark.parametrize("day", ["*", "*/1", "*/2", "1-31", "1,15", "5,*", "*/2,2-30/2"])
def test_kubernetes_gets_crons_days_or_nothing(job, day):
    for weekday in ["*", "*/2", "1", "0-6", "1-7", "mon,*", "*/7"]:
        ours = Cron(text := f"0 2 {day} * {weekday}")
        words = "schedule", job, "--as", "kubernetes", "--set", f"schedule.cron='{text}'"
        if not ours.either_day and len(ours.days) < 31 and len(ours.weekdays) < 7:
            assert "days that match either" in refusal(*words, code=2)
            continue
        theirs = Cron(YAML(typ="safe").load(cli(*words).stdout)["spec"]["schedule"])
        # The rule of robfig/cron, which Kubernetes uses.
        has_star = {"*", "*/1"} & {*theirs.fields[2].split(","), *theirs.fields[4].split(",")}
        assert days_of(theirs, not has_star) == days_of(ours, ours.either_day), text
        assert "7" not in theirs.fields[4]


def test_a_schedule_that_never_fires_is_refused(job):
    words = "schedule", job, "--as", "cron", "--set"
    assert "never fires" in refusal(*words, "schedule.cron=0 0 30 2 *", code=2)
    cli(*words, "schedule.cron=0 0 29 2 *")
    cli(*words, "schedule.cron=0 0 30 2 mon")


@pytest.mark.parametrize("flag", ["--image", "--claim"])
@pytest.mark.parametrize("kind", ["cron", "systemd"])
def test_a_flag_for_kubernetes_is_not_dropped_in_silence(job, kind, flag):
    assert f"{flag} has no effect" in cli("schedule", job, "--as", kind, flag, "x").stderr


def test_a_job_without_a_schedule_is_told_to_add_one(tmp_path):
    assert "Add `schedule" in refusal("schedule", write_job(tmp_path, "x"), "--as", "cron", code=2)
