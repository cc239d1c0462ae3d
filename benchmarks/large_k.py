"""Very many clusters and even sizes, beside the peers that have them."""

import functools
import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import zarr

import kmeans_dask
from benchmarks.contenders import Array
from benchmarks.embeddings import embeddings
from benchmarks.harness import (
    COMMAND,
    apart,
    inertia,
    print_header,
    print_row,
    run_sections,
    timed,
    usage_of,
)
from benchmarks.workloads import gaussians, photo_patches

K = 4096
WORKLOADS: dict[str, Callable[[], Array]] = {
    "patches": lambda: photo_patches(400_000, 6),
    "tokens": lambda: embeddings("tokens"),
}
#: Rows in a stored chunk.
CHUNK_ROWS = 50_000


def _tree(rows: Array, k: int) -> Array:
    return kmeans_dask.HierarchicalKMeans(k).fit(rows).cluster_centers_


def _flat(rows: Array, k: int) -> Array:
    return kmeans_dask.KMeans(k).fit(rows).cluster_centers_


def _faiss(rows: Array, k: int) -> Array:
    from faiss import Kmeans

    model = Kmeans(rows.shape[1], k, niter=10, max_points_per_centroid=len(rows))
    model.train(rows)
    model.assign(rows)
    return model.centroids


def _superkmeans(rows: Array, k: int) -> Array:
    """Without labels, which would take it a flat search."""
    from superkmeans import SuperKMeans

    return SuperKMeans(k, rows.shape[1], hierarchical=True).train(rows)


def _fit(fit: Callable[[Array, int], Array], workload: str, repeats: int) -> tuple[float, float]:
    """Seconds, and the mean squared distance to the nearest of all the centres."""
    rows = WORKLOADS[workload]()
    fit(rows[:20_000], 256)
    seconds, centres = timed(lambda: fit(rows, K), repeats)
    return seconds, inertia(rows, centres) / len(rows)


def peers() -> None:
    fits = {"HierarchicalKMeans": (_tree, 3), "KMeans": (_flat, 1), "FAISS": (_faiss, 1)}
    fits["SuperKMeans"] = (_superkmeans, 3)
    print_header(["Seconds (error)", *fits, "FAISS over the tree", "Over KMeans"])
    for workload in WORKLOADS:
        found = [apart(_fit, fit, workload, repeats) for fit, repeats in fits.values()]
        tree, flat, faiss, _ = (seconds for seconds, _ in found)
        cells = (f"{seconds:.3g} ({error:.4f})" for seconds, error in found)
        print_row([workload, *cells, faiss / tree, faiss / flat])


def growth() -> None:
    print_header(["The tree's seconds", f"k = {K:,}", f"k = {16 * K:,}", "Ratio"])
    for workload, make in WORKLOADS.items():
        _tree((rows := make())[:20_000], 256)
        few, many = (timed(functools.partial(_tree, rows, k), 1)[0] for k in (K, 16 * K))
        print_row([workload, few, many, many / few])


def _write(path: Path, n_rows: int, make: Callable[[int], Array]) -> None:
    """`make` gives the chunk that has a number."""
    first = make(0)
    array = zarr.create_array(
        path, shape=(n_rows, first.shape[1]), chunks=first.shape, dtype=first.dtype
    )
    for number, start in enumerate(range(0, n_rows, CHUNK_ROWS)):
        array[start : start + CHUNK_ROWS] = make(number)


def _jittered(rows: Array, number: int, noise: float) -> Array:
    rng = np.random.default_rng(number)
    chosen = rows[rng.integers(len(rows), size=CHUNK_ROWS)]
    return chosen + noise * rng.standard_normal(chosen.shape, np.float32)


def _job(folder: str, name: str, *settings: str, **sections: Any) -> Path:
    """Run a job on the folder's x.zarr, print its row, and return its run folder."""
    (path := Path(folder, "job.yaml")).write_text(
        json.dumps({"input": {"path": "x.zarr"}} | sections)
    )
    flags = [word for setting in settings for word in ("--set", setting)]
    usage = usage_of(COMMAND, "run", path, "--json", "--quiet", "--force", *flags)
    summary = json.loads(usage.output)
    run = Path(summary["run_dir"])
    sizes = [(run / name).stat().st_size / 1e6 for name in ("metrics.json", "report.html")]
    figures = summary["n_iter"], f"{summary['inertia']:.8g}"
    print_row([name, usage.seconds, round(usage.peak_mb), *figures, *sizes])
    return run


_JOB_COLUMNS = ["Seconds", "Peak MB", "Iterations", "Inertia", "metrics.json, MB", "Report, MB"]


def job() -> None:
    """Five million rows of 128 float16: token vectors' first features, with noise."""
    tokens = embeddings("tokens")[:, :128]
    tree = {"n_clusters": 100_000, "algorithm": "hierarchical"}
    sections = {"model": tree, "compute": {"memory_limit": "4GB"}}
    print_header(["k = 100,000 under 4 GB", *_JOB_COLUMNS])
    with tempfile.TemporaryDirectory() as folder:
        _write(Path(folder, "x.zarr"), 5_000_000, lambda i: _jittered(tokens, i, 0.01).astype("f2"))
        workers = "compute={scheduler: local, workers: 2}"
        _job(folder, "On threads", **sections)
        _job(folder, "On two workers", workers, "name=workers", **sections)
        _job(folder, "Its second night, on threads", "seed=1", **sections)


def _balanced(is_ours: bool, workload: str) -> tuple[float, float, str]:
    from k_means_constrained import KMeansConstrained

    n, k = 20_000, 40
    rows = gaussians(n, 16, 60, 2.0) if workload == "Gaussians" else WORKLOADS[workload]()[:n]
    rows = rows.astype(float)
    if is_ours:
        model = kmeans_dask.BalancedKMeans(k)
        model.fit(rows[:2000])
    else:
        model = KMeansConstrained(k, size_min=n // k, size_max=n // k, n_init=1, random_state=0)
    seconds, _ = timed(lambda: model.fit(rows), 3 if is_ours else 1)
    sizes = np.bincount(model.labels_)
    cost = np.square(rows - model.cluster_centers_[model.labels_]).sum()
    return seconds, cost, f"{sizes.min()} to {sizes.max()}"


def balance() -> None:
    """20,000 rows in 40 equal clusters. k-means-constrained gets one start."""
    print_header(["Seconds (sizes)", "BalancedKMeans", "k-means-constrained", "Ratio", "Inertia"])
    for workload in ("Gaussians", *WORKLOADS):
        ours, theirs = (apart(_balanced, is_ours, workload) for is_ours in (True, False))
        cells = (f"{seconds:.3g} ({sizes})" for seconds, _, sizes in (ours, theirs))
        print_row([workload, *cells, theirs[0] / ours[0], f"{ours[1] / theirs[1] - 1:+.2%}"])


def balanced_job() -> None:
    groups, model = gaussians(100_000, 16, 100, 2.0), {"n_clusters": 64, "algorithm": "balanced"}
    print_header(["Under 1 GB", *_JOB_COLUMNS])
    with tempfile.TemporaryDirectory() as folder:
        _write(Path(folder, "x.zarr"), 20_000_000, lambda i: _jittered(groups, i, 0.5))
        run = _job(folder, "20 million × 16", model=model, compute={"memory_limit": "1GB"})
        sizes = np.bincount(zarr.open(run / "labels.zarr")["labels"][...])
    print(f"\nSizes: {sizes.min():,} to {sizes.max():,}.")


if __name__ == "__main__":
    run_sections(__doc__, peers, growth, job, balance, balanced_job)
