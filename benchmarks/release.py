"""This checkout beside an earlier commit, on the fit and cluster benchmarks.

Both stay loaded in processes of their own and take turns, so the host's load falls on them alike.
"""

import argparse
import contextlib
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks import contenders
from benchmarks.harness import print_header, print_row, released
from benchmarks.workloads import WORKLOADS, starting_rows

ROOT = Path(__file__).parent.parent
#: In a contender's process: the case that it has set up, and what must be closed after it.
_case: Callable[[], Any]
_resources = contextlib.ExitStack()


def _use(folder: str) -> None:
    """Import the library from there, also in the workers that this process starts."""
    sys.path.insert(0, folder)
    os.environ["PYTHONPATH"] = folder


def _prepare(kind: str, name: str) -> None:
    global _case
    from benchmarks import cluster
    from kmeans_dask import KMeans

    _resources.close()
    if kind == "cluster":
        _, start, path = _resources.enter_context(cluster.workload())
        if name != "threads":
            _resources.enter_context(cluster.workers("8GB" if name == "held" else cluster.NO_CACHE))
        _case = lambda: contenders.ours(path, start, cluster.ITERATIONS)  # noqa: E731
    else:
        rows, k = WORKLOADS[name]()
        start = starting_rows(rows, k)
        given = lambda: contenders.ours(rows, start, 50)  # noqa: E731
        _case = given if kind == "fit" else lambda: KMeans(k).fit(rows)
    _case()


def _seconds() -> float:
    began = time.perf_counter()
    _case()
    return time.perf_counter() - began


def _close() -> None:
    _resources.close()


@contextlib.contextmanager
def _contender(folder: str) -> Iterator[ProcessPoolExecutor]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _use, (folder,)) as process:
        yield process
        process.submit(_close).result()


def _round(ours: ProcessPoolExecutor, theirs: ProcessPoolExecutor, turn: int) -> list[float]:
    """Each goes first in every other round."""
    order = (theirs, ours) if turn % 2 else (ours, theirs)
    seconds = {process: process.submit(_seconds).result() for process in order}
    return [seconds[ours], seconds[theirs]]


def main(commit: str, rounds: int, kinds: list[str]) -> None:
    cases = {"fit": WORKLOADS, "default": WORKLOADS, "cluster": ("threads", "held", "streamed")}
    print_header(["Median seconds", "This checkout", commit, "Median ratio"])
    with released(commit) as folder, _contender(str(ROOT)) as ours, _contender(folder) as theirs:
        for kind in kinds or cases:
            for name in cases[kind]:
                for ready in [p.submit(_prepare, kind, name) for p in (ours, theirs)]:
                    ready.result()
                pairs = [_round(ours, theirs, turn) for turn in range(rounds)]
                medians = map(statistics.median, zip(*pairs, strict=True))
                print_row([f"{kind}, {name}", *medians, statistics.median(a / b for a, b in pairs)])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("kinds", nargs="*", metavar="fit|default|cluster")
    parser.add_argument("--rounds", type=int, default=7)
    main(**vars(parser.parse_args()))
