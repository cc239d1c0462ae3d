"""Every pair of options gives the plain result, or is refused with the reason before any work."""

import itertools
import json
import logging
import random
import warnings

import numpy as np
import pandas as pd
import pytest
import rasterio
import scipy.sparse
import xarray as xr
from sklearn.base import clone

from file_samples import cells, raster
from kmeans_dask import load_model
from processes import Cluster
from support import NO_CACHE, blobs, cli, run, write_job

#: Columns go by number, which every kind of input has. The last holds categories.
PREPARATIONS = {
    "none": {},
    "standard": {"scale": "standard"},
    "columns": {"impute": "median", "log": [0], "one_hot": [2], "scale": "robust"},
    "pca": {"impute": "mean", "column_weights": {1: 2}, "pca": 2},
}
CACHES = {
    "memory": {},
    "spill": {"memory_limit": NO_CACHE},
    "none": {"memory_limit": NO_CACHE, "spill": "none"},
}
OPTIONS = {
    "kind": ["zarr", "npy", "csv", "parquet", "geotiff", "netcdf", "h5ad", "npz"],
    "preparation": list(PREPARATIONS),
    "estimator": ["lloyd", "minibatch", "hierarchical", "balanced", "adaptive", "rbf"],
    "metric": ["euclidean", "cosine", "manhattan", "mahalanobis"],
    "export": ["csv", "parquet", "geotiff", "netcdf"],
    "cache": list(CACHES),
    "cluster": [False, True],
    "k": [3, (2, 3, 4)],
    "weights": [False, True],
    "missing": [False, True],
    "resume": [False, True],
}
KERNELS, GRIDS = ("adaptive", "rbf"), ("geotiff", "netcdf")


def reasons_to_refuse(case):
    estimator, metric = case["estimator"], case["metric"]
    is_structured = estimator in ("hierarchical", "balanced")
    suits_sparse_rows = (
        estimator in ("lloyd", "minibatch")
        and metric in ("euclidean", "cosine")
        and case["preparation"] in ("none", "standard")
    )
    reasons = {
        f"{estimator} does not support metric: manhattan": (
            metric == "manhattan" and (is_structured or estimator == "minibatch")
        ),
        "one n_clusters": is_structured and case["k"] != 3,
        "a kernel sets the distance itself": estimator in KERNELS and metric != "euclidean",
        "Remove input.weights": estimator == "balanced" and case["weights"],
        "sparse": case["kind"] == "npz" and not suits_sparse_rows,
        "GeoTIFF needs rows on a grid": case["export"] == "geotiff" and case["kind"] not in GRIDS,
    }
    return [reason for reason, holds in reasons.items() if holds]


def pairwise_cover():
    """Cases that run cover every pair they can. Refused ones cover the rest."""
    rng, cases, covered = random.Random(0), [], set()
    pool = [{name: rng.choice(values) for name, values in OPTIONS.items()} for _ in range(8000)]
    for refused in (False, True):
        left = [
            (c, {*itertools.combinations(c.items(), 2)})
            for c in pool
            if bool(reasons_to_refuse(c)) == refused
        ]
        while (best := max(left, key=lambda entry: len(entry[1] - covered)))[1] - covered:
            cases.append(best[0])
            covered |= best[1]
    assert len(covered) == sum(
        len(a) * len(b) for a, b in itertools.combinations(OPTIONS.values(), 2)
    )
    return cases


def write_input(kind, folder, rows, weights):
    """Returns the keys of `input` that read it."""
    path, cube = folder / f"x.{'tif' if kind == 'geotiff' else kind}", rows.T.reshape(3, 30, 30)
    np.save(folder / "w.npy", weights.reshape(30, 30) if kind in GRIDS else weights)
    table = pd.DataFrame(rows, columns=list("abc")).assign(w=weights)
    if kind in ("csv", "parquet"):
        getattr(table, f"to_{kind}")(path, index=False)
        return {"path": path.name, "columns": list("abc"), "weights": "w"}
    if kind == "zarr":
        arrays = xr.Dataset({"v": (("row", "band"), rows), "w": ("row", weights)})
        arrays.chunk(200).to_zarr(path, consolidated=False)
        return {"path": path.name, "array": "v", "weights": "w"}
    writers = {
        "npy": lambda: np.save(path, rows),
        "npz": lambda: scipy.sparse.save_npz(path, scipy.sparse.csr_array(rows)),
        "geotiff": lambda: raster(path, cube),
        "netcdf": lambda: xr.Dataset({"v": (("band", "y", "x"), cube)}).to_netcdf(path),
        "h5ad": lambda: cells(path, rows),
    }
    writers[kind]()
    if kind == "geotiff":  # Its bands would be named by numbers from 1.
        with rasterio.open(path, "r+") as file:
            file.descriptions = tuple("abc")
    return {"path": path.name, "format": kind, "weights": "w.npy"}


def exported_labels(done, export):
    [path] = {*done.folder.glob("labels.*")} - {done.folder / "labels.zarr"}
    if export == "geotiff":
        with warnings.catch_warnings(action="ignore"), rasterio.open(path) as file:
            return file.read(1, masked=True).astype(int).filled(-1)
    if export == "netcdf":
        return xr.load_dataset(path, mask_and_scale=False)["labels"]
    return getattr(pd, f"read_{export}")(path)["label"]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as started:
        yield started


def interrupt(record):
    if record.getMessage().startswith("Iteration 1:"):
        raise KeyboardInterrupt
    return True


@pytest.mark.filterwarnings("ignore:Column 0 has negative values")
@pytest.mark.parametrize(
    "case", pairwise_cover(), ids=lambda case: "-".join(map(str, case.values()))
)
def test_options_combine(case, tmp_path, request):
    rows, groups = blobs(900, 3, 3)
    rows[:, 2] = groups + (np.arange(900) % 7 == 0)
    weights = np.random.default_rng(0).integers(0, 4, 900).astype(float)
    if case["missing"]:
        rows[::50, 1] = np.nan
    settings = write_input(case["kind"], tmp_path, rows, weights)
    settings |= {"missing": "skip" if case["missing"] else "error", "chunk_rows": 300}
    is_kernel = case["estimator"] in KERNELS
    kernel = {"kernel": case["estimator"], "n_components": 80} if is_kernel else None
    algorithm = "lloyd" if is_kernel else case["estimator"]
    job = write_job(
        tmp_path,
        settings["path"],
        case["k"],
        input=settings | ({} if case["weights"] else {"weights": None}),
        features=PREPARATIONS[case["preparation"]] | {"nystroem": kernel},
        model={"metric": case["metric"], "algorithm": algorithm, "batch_size": 128},
        output={"report": True, "export": case["export"]},
        compute=CACHES[case["cache"]],
    )
    if reasons := reasons_to_refuse(case):
        for flags in ([], ["--dry-run"]):
            said = cli("run", job, *flags, code=2).stderr
            assert any(reason in said for reason in reasons) and "teration" not in said
        return

    if case["resume"]:
        logging.getLogger("kmeans_dask").addFilter(interrupt)
        try:
            cli("run", job, code=130)
        finally:
            logging.getLogger("kmeans_dask").removeFilter(interrupt)
    scheduler = request.getfixturevalue("cluster").address if case["cluster"] else "threads"
    done = run(job, "--set", f"compute.scheduler={json.dumps(scheduler)}")
    assert done.summary["resumed_from"] == (1 if case["resume"] else None)
    imputes = "impute" in PREPARATIONS[case["preparation"]]
    assert (done.labels == -1).sum() == 18 * (case["missing"] and not imputes)
    np.testing.assert_array_equal(
        np.ravel(exported_labels(done, case["export"])), done.labels.ravel()
    )

    saved = load_model(done.folder / "model.zarr")
    X = scipy.sparse.csr_array(rows) if case["kind"] == "npz" else rows
    np.testing.assert_array_equal(saved.predict(X), done.labels.ravel())
    plain = clone(saved).fit(X, sample_weight=weights if case["weights"] else None)
    assert plain.cluster_centers_.tobytes() == saved.cluster_centers_.tobytes()
    assert (plain.inertia_, plain.n_iter_) == (done.summary["inertia"], done.summary["n_iter"])
