"""Timing, memory and tables."""

import argparse
import contextlib
import inspect
import multiprocessing
import platform
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import psutil
from dask.system import CPU_COUNT
from llvmlite.binding import get_host_cpu_name
from numpy.typing import NDArray

T = TypeVar("T")
#: Seconds.
LONG_RUN = 10
#: Release 0.2.0.
RELEASE = "80cb0dc"
COMMAND = str(Path(sys.executable).with_name("kmeans-dask"))


def timed(work: Callable[[], T], repeats: int = 3) -> tuple[float, T]:
    """The median seconds, and the last result. A long run is steady, and is not repeated."""
    seconds: list[float] = []
    while len(seconds) < repeats and min(seconds, default=0) < LONG_RUN:
        began = time.perf_counter()
        result = work()
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds), result


def apart(function: Callable[..., T], *arguments: Any) -> T:
    """Call in a new process, so that no library's idle threads slow another's."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


@contextlib.contextmanager
def released(commit: str = RELEASE) -> Iterator[str]:
    """A folder that holds the source of a commit."""
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", commit], cwd=Path(__file__).parents[1])
        subprocess.run(["tar", "-xC", folder, "--exclude=benchmarks"], input=archive, check=True)
        yield folder


class Usage(NamedTuple):
    seconds: float
    peak_mb: float
    processes: int
    output: str


def _peak_bytes(process: psutil.Process) -> int:
    """Linux keeps each process's high-water mark, so no spike between two looks is missed."""
    with contextlib.suppress(OSError, IndexError):
        return 1024 * int(
            Path(f"/proc/{process.pid}/status").read_text().split("VmHWM:")[1].split()[0]
        )
    return process.memory_info().rss


def usage_of(*command: Any) -> Usage:
    """Run a command, and watch the peak resident memory of its largest process."""
    began, peak, seen = time.perf_counter(), 0, set()
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True) as child:
        while child.poll() is None:
            with contextlib.suppress(psutil.Error):
                family = [parent := psutil.Process(child.pid), *parent.children(True)]
                seen.update(process.pid for process in family)
                peak = max(peak, *map(_peak_bytes, family))
            time.sleep(0.05)
        output = child.communicate()[0]
    if child.returncode:
        raise subprocess.CalledProcessError(child.returncode, child.args, output)
    return Usage(time.perf_counter() - began, peak / 1e6, len(seen), output)


def inertia(rows: NDArray[Any], centres: NDArray[Any]) -> float:
    """Recomputed in float64, because each library reports something else."""
    centres, total = np.asarray(centres, float), 0.0
    for start in range(0, len(rows), 8192):
        block = rows[start : start + 8192].astype(float)
        labels = (np.square(centres).sum(axis=1) - 2 * block @ centres.T).argmin(axis=1)
        total += np.square(block - centres[labels]).sum()
    return total


def run_sections(description: str | None, *sections: Callable[..., None]) -> None:
    """Run those that the command line names, or all. Some take the clustering suite's folder."""
    named = {section.__name__: section for section in sections}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("sections", nargs="*", metavar="|".join(named))
    parser.add_argument("--suite", type=Path, help="the folder that holds fcps/, sipu/ and so on")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")  # Warm-ups on a few rows leave clusters empty.
    print(f"{CPU_COUNT} cores ({get_host_cpu_name()}), Python {platform.python_version()}")
    for name in arguments.sections or named:
        if not inspect.signature(named[name]).parameters:
            named[name]()
        elif arguments.suite:
            named[name](arguments.suite)
        else:
            print(f"\nLeaving out {name}, which needs --suite.")


def print_row(cells: Iterable[Any]) -> None:
    texts = (f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in cells)
    print(f"| {' | '.join(texts)} |", flush=True)


def print_header(names: Sequence[str]) -> None:
    print()
    print_row(names)
    print(f"|{'---|' * len(names)}")
