"""Whole jobs under a limit: each stays under it or is refused, and `--dry-run` foresees it."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import anndata
import numpy as np
import pandas
import scipy.sparse
import zarr

from benchmarks.harness import COMMAND, print_header, print_row, usage_of
from kmeans_dask import write_example

LIMIT = 10**9
#: Memory is at its peak within the first iterations.
ITERATIONS = 3


class Shape(NamedTuple):
    rows: int
    features: int
    k: int
    chunks: tuple[int, int]
    scale: str = "none"
    nights: int = 1
    limit: int = LIMIT


GRID = [
    Shape(1000, 2, 2, (1000, 2)),
    Shape(40_000_000, 2, 2, (2_000_000, 2)),
    Shape(8_000_000, 2, 200, (10_000, 1), "standard"),
    Shape(100_000, 2, 20_000, (100_000, 2)),
    Shape(300_000, 32, 20, (300_000, 32), "standard"),
    Shape(5_000_000, 32, 20, (250_000, 32)),
    Shape(5_000_000, 32, 20, (5_000_000, 4)),
    Shape(1_000_000, 32, 2000, (50_000, 32), "standard"),
    Shape(60_000, 32, 20_000, (5000, 32)),
    Shape(300_000, 768, 2, (10_000, 768), "standard"),
    Shape(100_000, 768, 200, (2000, 128)),
    Shape(20_000, 768, 2000, (2000, 768)),
    Shape(40_000, 768, 20_000, (2000, 768)),
    Shape(30_000, 5000, 20, (500, 5000), "standard"),
    Shape(10_000, 20_000, 2, (100, 20_000), "standard"),
    Shape(4000, 20_000, 200, (1000, 2000)),
    Shape(20_000, 20_000, 20_000, (100, 20_000)),
]
CASES = [
    Shape(200_000, 8, 10_000, (50_000, 8), nights=2),
    Shape(10_000, 20_000, 8, (250, 20_000)),
    Shape(150_000, 16, 50_000, (50_000, 16)),
    Shape(60_000, 128, 50_000, (10_000, 128), limit=4 * LIMIT),
]


def _write(path: str, shape: Shape) -> None:
    """Blobs of float32, made a slab at a time. Those that will be scaled are compressed too."""
    rng, (n, d) = np.random.default_rng(0), shape[:2]
    centres = rng.normal(0, 3, (min(shape.k, 200), d)).astype(np.float32)
    codecs = None if shape.scale == "none" else "auto"
    array = zarr.create_array(
        path, shape=(n, d), chunks=shape.chunks, dtype="f4", compressors=codecs
    )
    step = shape.chunks[0] * max(1, 2**24 // (shape.chunks[0] * d))
    for start in range(0, n, step):
        size = min(step, n - start)
        noise = rng.standard_normal((size, d), np.float32)
        array[start : start + size] = centres[rng.integers(len(centres), size=size)] + noise


def _measure(folder: str, shape: Shape, data: str = "x.zarr", **sections: Any) -> list[Any]:
    job = sections | {
        "input": {"path": data},
        "features": {"scale": shape.scale},
        "model": {"n_clusters": shape.k, "max_iter": ITERATIONS},
        "compute": {"memory_limit": f"{shape.limit}B"},
    }
    (path := Path(folder, "job.yaml")).write_text(json.dumps(job))
    run = [COMMAND, "run", str(path), "--json", "--quiet", "--force"]
    plan = subprocess.run([*run, "--dry-run"], capture_output=True)
    if plan.returncode:
        assert plan.returncode == subprocess.run(run, capture_output=True).returncode == 2
        return ["refused", "", "", "yes"]
    projected = json.loads(plan.stdout)["most_memory"] / 1e6
    peak = max(usage_of(*run, "--set", f"seed={night}").peak_mb for night in range(shape.nights))
    holds = peak < shape.limit / 1e6 and abs(projected / peak - 1) <= 1 / 4
    return [round(peak), round(projected), projected / peak, "yes" if holds else "NO"]


def _table(shapes: list[Shape]) -> None:
    with tempfile.TemporaryDirectory() as folder:  # Compiling takes memory of its own.
        write_example("blobs", f"{folder}/x.zarr", rows=20_000, features=64)
        for scale in ("none", "standard"):
            _measure(folder, Shape(20_000, 64, 100, (0, 0), scale))
    print_header([*Shape._fields, "Peak MB", "--dry-run", "Ratio", "Holds"])
    for shape in shapes:
        with tempfile.TemporaryDirectory() as folder:
            _write(f"{folder}/x.zarr", shape)
            print_row([*shape, *_measure(folder, shape)])


def grid() -> None:
    _table(GRID)


def cases() -> None:
    """A second night at k = 10,000, very wide rows, and the projection at k = 50,000."""
    _table(CASES)


#: A fit of sparse rows that the caller holds in memory, or as a Dask array.
_LIBRARY_FIT = """
import sys, dask, dask.array, scipy.sparse, zarr
from kmeans_dask import KMeans

def block(first):
    starts = stored["indptr"][first : first + 1001]
    values, columns = (stored[name][starts[0] : starts[-1]] for name in ("data", "indices"))
    return scipy.sparse.csr_array((values, columns, starts - starts[0]), (1000, 10_000))

path, limit = sys.argv[1:]
dask.config.set({"kmeans-dask.memory-limit": limit})
if path.endswith(".npz"):
    X = scipy.sparse.load_npz(path)
else:
    stored = zarr.open_group(path, mode="r")["X"]
    graph = {("x", i, 0): (block, 1000 * i) for i in range(1020)}
    X = dask.array.Array(graph, "x", ((1000,) * 1020, (10_000,)), meta=block(0)[:0, :0])
KMeans(8, max_iter=3).fit(X)
"""


def _short_then_long(length: int) -> Any:
    """A million rows of two values, and then 20,000 of `length` values, in 10,000 features."""
    rng, blocks = np.random.default_rng(0), []
    for n_rows, n_values in ((1_000_000, 2), (20_000, length)):
        stride = 10_000 // n_values
        columns = rng.integers(stride, size=(n_rows, n_values), dtype=np.int32)
        columns += np.arange(n_values, dtype=np.int32) * stride
        starts = np.arange(n_rows + 1, dtype=np.int32) * n_values
        arrays = rng.random(columns.size, np.float32), columns.ravel(), starts
        blocks.append(scipy.sparse.csr_array(arrays, (n_rows, 10_000)))
    return scipy.sparse.vstack(blocks, "csr")


def uneven() -> None:
    """Under 700 MB: sparse rows of very unequal length, and a million known classes.

    An .npz file and a SciPy matrix are held whole, so their long rows are shorter.
    """
    shape = Shape(0, 0, 8, (0, 0), limit=700 * 10**6)
    print_header(["Input", "Peak MB", "--dry-run"])
    with tempfile.TemporaryDirectory() as folder:
        for data, length in (("x.npz", 100), ("held.npz", 200)):
            scipy.sparse.save_npz(f"{folder}/{data}", _short_then_long(length), compressed=False)
        with pandas.option_context("future.infer_string", False):  # anndata cannot write those.
            matrix = anndata.AnnData(_short_then_long(2000))
            matrix.write_zarr(f"{folder}/x.zarr")
            matrix.write_h5ad(f"{folder}/x.h5ad")
        _measure(folder, shape, "x.npz")  # Compiling takes memory of its own.
        for data in ("x.zarr", "x.h5ad", "x.npz"):
            print_row([f"CSR in {data}", *_measure(folder, shape, data)[:2]])
        for name, data in (("SciPy", "held.npz"), ("Dask", "x.zarr")):
            fit = sys.executable, "-Pc", _LIBRARY_FIT, f"{folder}/{data}", shape.limit
            print_row([name, round(usage_of(*fit).peak_mb), ""])
        group = zarr.open_group(f"{folder}/classes.zarr")
        group["points"] = np.tile(np.random.default_rng(0).random((1_000_000, 2)), (4, 1))
        group["labels"] = np.tile(np.arange(1_000_000), 4)
        found = _measure(folder, shape, "classes.zarr", evaluate={"reference": "labels"})
        print_row(["A million classes", *found[:2]])
