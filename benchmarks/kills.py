"""SIGKILL a job's command or one of its workers at seeded random moments, and run it again."""

import argparse
import contextlib
import hashlib
import json
import random
import shutil
import subprocess
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

from benchmarks.harness import COMMAND, print_header, print_row
from kmeans_dask import write_example

JOB = {
    "input": {"path": "x.zarr"},
    "model": {"n_clusters": 40, "init": "random", "n_init": 2, "max_iter": 60, "tol": 0},
    "output": {"export": "parquet"},
}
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


def strike(folder: Path, victim: str, seconds: float, rng: random.Random) -> str | None:
    """Kill once and let the job end. Returns how it ended, or None if the moment was missed."""
    command = start(folder, "threads" if victim == "command" else "local")
    time.sleep(rng.uniform(0, seconds))
    targets = [command] if victim == "command" else _workers_of(command)
    struck = bool(targets) and command.poll() is None
    try:
        if struck:
            rng.choice(targets).kill()
    except psutil.NoSuchProcess:
        struck = False
    command.communicate()
    if command.returncode == 0:
        return "finished by itself" if struck else None
    published(folder)
    again = json.loads(start(folder, "threads").communicate()[0])
    return f"a rerun {'resumed' if again['resumed_from'] is not None else again['status']}"


def main(kills: int, seed: int) -> None:
    rng, endings = random.Random(seed), Counter[tuple[str, str]]()
    with tempfile.TemporaryDirectory() as name:
        folder, seconds, digests = Path(name), {}, set()
        write_example("blobs", folder / "x.zarr", rows=1_500_000, features=8, clusters=10)
        (folder / "job.yaml").write_text(json.dumps(JOB))
        for victim, scheduler in (("command", "threads"), ("worker", "local")) * 2:
            began = time.monotonic()  # The second round has compiled code to load.
            start(folder, scheduler).communicate()
            seconds[victim] = time.monotonic() - began
            digests.add(published(folder))
            shutil.rmtree(folder / "runs")
        while endings.total() < kills:
            victim = "worker" if endings.total() % 3 == 2 else "command"
            if ending := strike(folder, victim, seconds[victim], rng):
                endings[victim, ending] += 1
            digests.add(published(folder))
            if len(digests) > 1 or None in digests:
                raise SystemExit(f"Kill {endings.total()}, of a {victim}, changed the result.")
            shutil.rmtree(folder / "runs")
    print_header(["Killed", "Then", "Times"])
    for (victim, ending), count in sorted(endings.items()):
        print_row([victim, ending, count])
    print("\nEvery result has the bytes of an unbroken run.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    main(**vars(parser.parse_args()))
