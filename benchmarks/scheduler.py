"""The scheduler's CPU time for an iteration, by the number of workers and of their threads.

The scheduler has a process to itself. The workers share one, and have next to no rows.
"""

import asyncio
import contextlib
import logging
import multiprocessing
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import psutil
import zarr
from distributed import Client, Worker

from benchmarks.harness import print_header, print_row
from kmeans_dask import KMeans, open_points

WORKERS, THREADS = (2, 8, 32, 64), (1, 4)
FIRST, LAST = 5, 45  #: The iterations between which the time is taken.
CHUNK_ROWS, PROJECTED_WORKERS = 200, 1000


def _host(address: str, count: int, threads: int, folder: str) -> None:
    async def serve() -> None:
        options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "memory_limit": 0}
        workers = [
            await Worker(address, nthreads=threads, local_directory=folder, **options)
            for _ in range(count)
        ]
        await asyncio.gather(*(worker.finished() for worker in workers))

    logging.disable(logging.CRITICAL)
    asyncio.run(serve())


@contextlib.contextmanager
def _cluster(folder: str, count: int, threads: int) -> Iterator[psutil.Process]:
    notice = f"{folder}/scheduler.json"
    words = [sys.executable, "-m", "dask", "scheduler", "--host", "127.0.0.1", "--port", "0"]
    words += ["--no-dashboard", "--dashboard-address", "127.0.0.1:0", "--scheduler-file", notice]
    with contextlib.ExitStack() as stack:
        scheduler = stack.enter_context(psutil.Popen(words, stderr=subprocess.DEVNULL))
        stack.callback(scheduler.kill)
        client = stack.enter_context(Client(scheduler_file=notice, timeout=60))
        arguments = (client.scheduler.address, count, threads, folder)
        host = multiprocessing.get_context("spawn").Process(target=_host, args=arguments)
        host.start()
        stack.callback(host.kill)
        client.wait_for_workers(count, timeout=120)
        yield scheduler


def _measure(count: int, threads: int) -> tuple[float, float]:
    """CPU seconds for an iteration, with the heartbeats meanwhile, and for an idle second."""
    rows, marks = np.random.default_rng(0).random((2 * 64 * 4 * CHUNK_ROWS, 8)), {}
    with tempfile.TemporaryDirectory() as folder, _cluster(folder, count, threads) as scheduler:

        def spent() -> float:
            return sum(scheduler.cpu_times()[:2])

        def mark(state: Any) -> None:
            marks[state.current.iteration] = spent()

        zarr.create_array(f"{folder}/x.zarr", data=rows, chunks=(CHUNK_ROWS, 8))
        points = open_points(f"{folder}/x.zarr", chunk_rows=CHUNK_ROWS)
        KMeans(64, init=rows[:64], max_iter=LAST, tol=0).fit(points, callback=mark)
        time.sleep(1)
        before = spent()
        time.sleep(3)
        return (marks[LAST] - marks[FIRST]) / (LAST - FIRST), (spent() - before) / 3


def main() -> None:
    print_header(["Workers", "Threads each", "CPU for an iteration, ms", "For an idle second, ms"])
    for threads in THREADS:
        costs = []
        for count in WORKERS:
            busy, idle = _measure(count, threads)
            print_row([count, threads, 1e3 * busy, 1e3 * idle])
            costs.append(busy)
        projected = np.polyval(np.polyfit(WORKERS, costs, 1), PROJECTED_WORKERS)
        print_row([f"{PROJECTED_WORKERS:,}, on that line", threads, round(1e3 * projected), ""])


if __name__ == "__main__":
    main()
