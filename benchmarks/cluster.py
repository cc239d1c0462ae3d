"""A Dask cluster of two one-thread workers: beside dask-ml and threads."""

import logging
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import dask
import dask.array as da
import zarr
from distributed import Client, LocalCluster, wait

from benchmarks import contenders
from benchmarks.contenders import Array
from benchmarks.harness import inertia, print_header, print_row, run_sections, timed
from benchmarks.workloads import gaussians, starting_rows

ITERATIONS, CHUNK_ROWS = 20, 250_000
#: A limit that leaves no room to cache a chunk, so that rows spill or are read again.
NO_CACHE = "700MB"


@contextmanager
def workers(memory_limit: str = "8GB") -> Iterator[Client]:
    options = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            memory_limit=memory_limit,
            host="127.0.0.1",
            scheduler_kwargs=options,
            silence_logs=logging.ERROR,
        ) as cluster,
        Client(cluster) as client,
    ):
        yield client


@contextmanager
def workload() -> Iterator[tuple[Array, Array, str]]:
    rows = gaussians(4_000_000, 32, 128, 1.0)
    with tempfile.TemporaryDirectory() as folder:
        zstd = zarr.codecs.ZstdCodec()
        zarr.create_array(folder, data=rows, chunks=(CHUNK_ROWS, 32), compressors=zstd)
        yield rows, starting_rows(rows, 64), folder


def _persisted(path: str) -> da.Array:
    wait(array := da.from_zarr(path).persist())
    return array


def fit() -> None:
    """Reading and the final labels are included."""
    seconds = {}
    with workload() as (rows, start, path):

        def measure(
            name: str, contender: contenders.Contender, source: Callable[[str], object]
        ) -> None:
            contender(da.from_zarr(path)[: 2 * CHUNK_ROWS], start, 2)
            repeats = 3 if contender is contenders.ours else 1  # dask-ml takes a minute.
            work = lambda: contender(source(path), start, ITERATIONS)  # noqa: E731
            seconds[name], (centres, _) = timed(work, repeats)
            print_row([name, seconds[name], f"{inertia(rows, centres):.6g}"])

        print_header(["Contender", "Seconds", "Inertia"])
        measure("threads", contenders.ours, str)
        with workers():
            measure("cluster, cached", contenders.ours, str)
            measure("dask-ml, persisted", contenders.dask_ml, _persisted)
            measure("dask-ml, streaming", contenders.dask_ml, da.from_zarr)
        with workers(NO_CACHE):
            measure("cluster, streaming", contenders.ours, str)
            with dask.config.set({"kmeans-dask.spill": "none"}):
                measure("cluster, streaming without spill", contenders.ours, str)
    print_header(["Time of", "Over time of", "Ratio"])
    for slow, fast in (
        ("dask-ml, persisted", "cluster, cached"),
        ("dask-ml, streaming", "cluster, streaming"),
        ("dask-ml, streaming", "cluster, streaming without spill"),
        ("cluster, cached", "threads"),
    ):
        print_row([slow, fast, seconds[slow] / seconds[fast]])


if __name__ == "__main__":
    run_sections(__doc__, fit)
