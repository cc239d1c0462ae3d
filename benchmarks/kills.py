"""At seeded random moments, kill a job's command, or kill, freeze, add or remove a worker.

A job that does not finish by itself runs again.
"""

import argparse
import contextlib
import hashlib
import json
import logging
import random
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil
from distributed import Client

from benchmarks.harness import COMMAND, print_header, print_row
from kmeans_dask import write_example

JOB = {
    "input": {"path": "x.zarr"},
    "model": {"n_clusters": 40, "init": "random", "n_init": 2, "max_iter": 60, "tol": 0},
    "output": {"export": "parquet"},
    # The limit leaves room for no rows, so they spill.
    "compute": {"timeout": 10, "memory_limit": "560MB", "spill": "spill"},
}
#: In turn. The command runs on threads when it is the victim, and on a local cluster otherwise.
EVENTS = ("kill the command", "kill a worker", "freeze a worker") * 2 + (
    "add a worker",
    "remove a worker",
)
#: Seconds after which a job counts as hung: many times its length, and all of its own waits.
HUNG = 240
FILES = {"job.yaml", "model.zarr", "labels.zarr", "labels.parquet", "metrics.json", "report.html"}


def published(folder: Path) -> str | None:
    """A digest of the model and the labels that latest.json names. It raises unless whole."""
    if not (latest := folder / "runs/job/latest.json").exists():
        return None
    run = latest.with_name(json.loads(latest.read_text())["run"])
    status = json.loads((run / "manifest.json").read_text())["status"]
    if status != "succeeded" or not all((run / name).exists() for name in FILES):
        raise SystemExit(f"A half-written run is published: {run}")
    files = sorted(file for file in run.glob("*.zarr/**/*") if file.is_file())
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def start(folder: Path, scheduler: str) -> psutil.Popen:
    words = [COMMAND, "run", "job.yaml", "--json", "-q", "--set", f"compute.scheduler={scheduler}"]
    return psutil.Popen(words, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)


def _workers_of(command: psutil.Popen) -> list[psutil.Process]:
    with contextlib.suppress(psutil.Error):
        return [child for child in command.children() if "spawn_main" in " ".join(child.cmdline())]
    return []


def _logs(folder: Path) -> str:
    return "".join(log.read_text() for log in folder.glob("runs/job/*/run.log"))


def _address_of(folder: Path) -> str | None:
    found = re.search(r"tcp://127\.0\.0\.1:\d+", _logs(folder))
    return found[0] if found else None


def _cause(
    event: str, command: psutil.Popen, folder: Path, rng: random.Random
) -> psutil.Process | None:
    """The process that was struck or added, or None if the moment was missed."""
    workers, address = _workers_of(command), _address_of(folder)
    if event == "kill the command":
        command.kill()
        return command
    if event == "add a worker" and address:
        options = ["--nthreads", "1", "--no-nanny", "--no-dashboard", "--host", "127.0.0.1"]
        options += ["--dashboard-address", "127.0.0.1:0", "--local-directory", str(folder)]
        words = [sys.executable, "-m", "dask", "worker", address, *options]
        return psutil.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    if event == "remove a worker" and address:
        with Client(address, timeout=5, set_as_default=False) as client:
            retiring = [rng.choice(sorted(client.nthreads()))]
            client.retire_workers(retiring, callback_timeout=20)
        return command
    if event in ("kill a worker", "freeze a worker") and workers:
        victim = rng.choice(workers)
        victim.kill() if event == "kill a worker" else victim.suspend()
        return victim
    return None


def strike(folder: Path, event: str, seconds: float, rng: random.Random) -> str | None:
    """Cause one event and let the job end. Returns how it ended, or None if it came too late."""
    command, struck = start(folder, _scheduler_for(event)), None
    with contextlib.suppress(psutil.TimeoutExpired):
        command.wait(rng.uniform(0, seconds))
    # The job may be shutting its cluster down.
    with contextlib.suppress(psutil.NoSuchProcess, OSError, IndexError):
        struck = _cause(event, command, folder, rng) if command.poll() is None else None
    try:
        code = command.wait(HUNG)
    except psutil.TimeoutExpired:
        raise SystemExit(f"The job hangs after the event '{event}'.\n{_logs(folder)}") from None
    finally:
        for process in filter(None, (command, struck)):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
                process.wait(HUNG)
        command.stdout.close()
    if code == 0:
        return "finished by itself" if struck else None
    if event != "kill the command" and code != 75:
        raise SystemExit(f"The job exits {code} after the event '{event}'.")
    published(folder)
    again = json.loads(start(folder, "threads").communicate()[0])
    return f"a rerun {'resumed' if again['resumed_from'] is not None else again['status']}"


def _scheduler_for(event: str) -> str:
    return "threads" if event == "kill the command" else "local"


def main(kills: int, seed: int) -> None:
    logging.getLogger("distributed").setLevel(logging.CRITICAL)
    rng, endings = random.Random(seed), Counter[tuple[str, str]]()
    with tempfile.TemporaryDirectory() as name:
        folder, seconds, digests = Path(name), {}, set()
        write_example("blobs", folder / "x.zarr", rows=1_500_000, features=8, clusters=10)
        (folder / "job.yaml").write_text(json.dumps(JOB))
        for scheduler in ("threads", "local") * 2:
            began = time.monotonic()  # The second round has compiled code to load.
            start(folder, scheduler).communicate()
            seconds[scheduler] = time.monotonic() - began
            digests.add(published(folder))
            shutil.rmtree(folder / "runs")
        while endings.total() < kills:
            event = EVENTS[endings.total() % len(EVENTS)]
            scheduler, began = _scheduler_for(event), time.monotonic()
            if ending := strike(folder, event, seconds[scheduler], rng):
                endings[event, ending] += 1
                print(f"{endings.total()}: {event}, {ending}", file=sys.stderr, flush=True)
            else:  # The job may be quicker than it was.
                seconds[scheduler] = min(seconds[scheduler], time.monotonic() - began)
            digests.add(published(folder))
            if len(digests) > 1 or None in digests:
                raise SystemExit(f"The event '{event}' changed the result.")
            shutil.rmtree(folder / "runs")
        start(folder, "threads").communicate()
        if left := list(folder.glob("spill/*")):
            raise SystemExit(f"Spilled files outlive the next start: {left}")
    print_header(["Event", "Then", "Times"])
    for (event, ending), count in sorted(endings.items()):
        print_row([event, ending, count])
    print("\nEvery result has the bytes of an unbroken run.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    main(**vars(parser.parse_args()))
