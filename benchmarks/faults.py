"""Run whole jobs against a loopback store that fails at seeded random reads."""

import argparse
import hashlib
import json
import os
import random
import shutil
import tempfile
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from click.testing import CliRunner

from benchmarks.harness import print_header, print_row
from kmeans_pipeline.cli.main import main as command
from tests.servers import Answer, Served

#: What the server does: to one read, or from that read on.
FAULTS = ("drop", "remove", "cut reply", "truncate", "delay", "replace", "404", "503")
#: Chunks whose decoders notice the least, and a fill value that would pass for missing rows.
LAYOUTS: dict[str, dict[str, Any]] = {
    "zstd": {},
    "plain": {"compressors": None, "fill_value": np.nan},
    "blosc": {"compressors": zarr.codecs.BloscCodec(shuffle="noshuffle"), "fill_value": np.nan},
    "shards": {"shards": (1000, 4)},
}
#: The lower limit leaves no room for a cache.
MEMORY = {
    "cached": {"memory_limit": "2GB"},
    "spilled": {"memory_limit": "450MB"},
    "streamed": {"memory_limit": "450MB", "spill": "none"},
}
#: Seconds. A run that meets a lasting outage takes about three times this.
TIMEOUT = 0.3


class Striker:
    """Counts the requests for chunks, and spoils the chosen one."""

    def __init__(self, server: Served, fault: str, lasts: bool, number: int) -> None:
        self.server, self.fault, self.lasts, self.number = server, fault, lasts, number
        self.count = 0
        self.victim: str | None = None

    def __call__(self, request: Any, answer: Answer) -> Answer | None:
        if "/c/" not in request.path:
            return None
        self.count += request.command == "GET"
        if self.victim is None and self.count == self.number:
            self.victim = request.path
        elif not (self.lasts and request.path == self.victim):
            return None
        return self._spoiled(request, answer)

    def _spoiled(self, request: Any, answer: Answer) -> Answer:
        match self.fault:
            case "drop":
                return Answer(None)
            case "remove" | "404":
                # A file that is removed is absent for every later request, and a 404 for reads.
                is_spared = self.fault == "404" and request.command == "HEAD"
                return answer if is_spared else Answer(404)
            case "503":
                return Answer(503)
            case "cut reply":
                return replace(answer, cut=True)
            case "delay":
                return replace(answer, delay=2 * TIMEOUT)
            case "truncate":
                return replace(answer, body=answer.body[: len(answer.body) // 2])
        other = self.server.folder / request.path.lstrip("/").replace(".zarr", "-other.zarr")
        return self.server.holding(other.read_bytes(), time.time())


def write_stores(folder: Path) -> None:
    """Each layout, and beside it the sound chunks of other rows."""
    rng = np.random.default_rng(0)
    for ending in ("", "-other"):
        rows = rng.normal(0, 4, (5, 4))[rng.integers(5, size=4000)] + rng.normal(size=(4000, 4))
        for name, layout in LAYOUTS.items():
            zarr.create_array(folder / f"{name}{ending}.zarr", data=rows, chunks=(500, 4), **layout)
    for file in folder.rglob("*"):
        os.utime(file, (1e9, 1e9))  # A fingerprint waits for files that were just written.


def run_job(server: Served, layout: str, memory: str, timeout: float) -> tuple[int, str | None]:
    """The exit code, and a digest of the model and the labels that are published."""
    job = {
        "input": {"path": f"{server.url}/{layout}.zarr", "missing": "skip", "chunk_rows": 1000},
        "model": {"n_clusters": 5, "init": "random", "max_iter": 3},
        "output": {"report": False},
        "compute": {"timeout": timeout, "workers": 2, **MEMORY[memory]},
    }
    file, runs = server.folder / "job.yaml", server.folder / "runs"
    file.write_text(json.dumps(job))
    code = CliRunner().invoke(command, ["run", str(file), "--quiet"]).exit_code
    digest = None
    if (latest := runs / "job/latest.json").exists():
        run = latest.with_name(json.loads(latest.read_text())["run"])
        files = sorted(file for file in run.glob("*.zarr/**/*") if file.is_file())
        digest = hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
    shutil.rmtree(runs, ignore_errors=True)
    return code, digest


def endings_of(seeds: range) -> Counter[tuple[str, str, str]]:
    """By fault, kind of job and ending. A wrong ending begins with WRONG."""
    endings = Counter[tuple[str, str, str]]()
    clean: dict[tuple[str, str], tuple[str | None, int]] = {}
    with tempfile.TemporaryDirectory() as folder, Served(folder) as server:
        write_stores(Path(folder))
        for seed in seeds:
            rng = random.Random(seed)
            job = (rng.choice(list(LAYOUTS)), rng.choice(list(MEMORY)))
            server.mark = rng.choice(("ETag", "Last-Modified"))
            if job not in clean:
                server.fault = counter = Striker(server, "", False, -1)
                clean[job] = run_job(server, *job, timeout=60)[1], counter.count
            expected, reads = clean[job]
            fault, lasts = FAULTS[seed % len(FAULTS)], rng.random() < 0.5
            server.fault = striker = Striker(server, fault, lasts, rng.randint(1, reads))
            code, digest = run_job(server, *job, TIMEOUT)
            ending = "clean bytes" if code == 0 else f"exit {code}"
            if striker.victim is None:
                ending += ", before the fault"
            if not expected or digest != (expected if code == 0 else None):
                ending = f"WRONG with seed {seed}"
            endings[f"{fault}, {'lasting' if lasts else 'once'}", job[1], ending] += 1
    return endings


def main(runs: int, seed: int) -> None:
    endings = endings_of(range(seed, seed + runs))
    print_header(["Fault", "Job", "Ending", "Times"])
    for key, count in sorted(endings.items()):
        print_row([*key, count])
    if any(ending.startswith("WRONG") for *_, ending in endings):
        raise SystemExit("A fault changed a result.")
    print("\nEvery run has the bytes of a clean run, or failed and published nothing.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    main(**vars(parser.parse_args()))
