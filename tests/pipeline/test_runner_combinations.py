"""Every pair of options gives the plain result, or is refused with the reason before any work."""

import itertools
import json
import logging
import random
import warnings

import duckdb
import numpy as np
import onnxruntime
import pandas as pd
import pyarrow as pa
import pytest
import rasterio
import scipy.sparse
import xarray as xr
from deltalake import write_deltalake
from pyiceberg.catalog.sql import SqlCatalog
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
CURATIONS = {
    "none": {},
    "duplicates": {"duplicates": {"threshold": 1e-20, "n_probe": 2}, "export": True},
    "exclude": {"exclude": {"near": "others.npy", "threshold": 1e-20}, "export": True},
    "sample": {"sample": {"n_rows": 60, "export": True}},
}
TABLES = ("csv", "parquet", "delta", "iceberg", "arrow", "jsonl")
KERNELS, GRIDS = ("adaptive", "rbf"), ("geotiff", "tiles", "netcdf")
TOP = 4_100_000  #: The northern edge of the rasters.
OPTIONS = {
    "kind": [*TABLES, *GRIDS, "zarr", "npy", "h5ad", "npz"],
    "filtered": [False, True],
    "sample_size": [None, 400],
    "curation": list(CURATIONS),
    "model_export": ["sql", "onnx", "npy"],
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


def reasons_to_refuse(case):
    estimator, metric = case["estimator"], case["metric"]
    is_structured = estimator in ("hierarchical", "balanced")
    compares_rows = case["curation"] in ("duplicates", "exclude")
    suits_sparse_rows = (
        estimator in ("lloyd", "minibatch")
        and metric in ("euclidean", "cosine")
        and case["preparation"] in ("none", "standard")
        and case["curation"] == "none"
    )
    reasons = {
        f"{estimator} does not support metric: manhattan": (
            metric == "manhattan" and (is_structured or estimator == "minibatch")
        ),
        "one n_clusters": is_structured and case["k"] != 3,
        "a kernel sets the distance itself": estimator in KERNELS and metric != "euclidean",
        "no raster": case["curation"] != "none" and case["kind"] in ("geotiff", "netcdf"),
        "look alike": estimator in KERNELS and compares_rows,
        "sample_size": case["sample_size"] and estimator in ("minibatch", "balanced"),
        "where": case["filtered"] and case["kind"] in ("npy", "npz"),
        "Remove input.weights": estimator == "balanced" and case["weights"],
        "sparse": case["kind"] == "npz" and not suits_sparse_rows,
        "GeoTIFF needs rows on a grid": case["export"] == "geotiff" and case["kind"] not in GRIDS,
    }
    return [reason for reason, holds in reasons.items() if holds]


def pairwise_cover():
    """Cases that run cover every pair they can. Refused ones cover the rest."""
    rng, cases, covered = random.Random(0), [], set()
    pool = [{name: rng.choice(values) for name, values in OPTIONS.items()} for _ in range(12_000)]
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


def write_table(kind, path, table):
    if kind == "delta":
        write_deltalake(path, pa.table(table))
    elif kind == "iceberg":
        catalog = SqlCatalog("c", uri="sqlite://", warehouse=path.parent.as_uri())
        catalog.create_namespace("n")
        catalog.create_table("n.t", pa.table(table).schema, path.as_uri()).append(pa.table(table))
    elif kind == "jsonl":
        path.write_text("".join(f"{json.dumps(row)}\n" for row in pa.table(table).to_pylist()))
    elif kind == "arrow":
        table.to_feather(path)
    else:
        getattr(table, f"to_{kind}")(path, index=False)


def write_raster(path, cube, first_line=0):
    raster(path, cube, transform=rasterio.Affine(30, 0, 500_000, 0, -30, TOP - 30 * first_line))
    with rasterio.open(path, "r+") as file:  # Its bands would be named by numbers from 1.
        file.descriptions = tuple("abc")


def write_input(kind, folder, rows, weights, is_filtered):
    """Returns the keys of `input` that read the rows. A filter must leave out 90 further ones."""
    path = folder / f"x.{'tif' if kind == 'geotiff' else kind}"
    np.save(folder / "w.npy", weights.reshape(30, 30) if kind in ("geotiff", "netcdf") else weights)
    rows = np.vstack([rows, np.full((90 * is_filtered, 3), 77.0)])
    weights, numbers = np.resize(weights, len(rows)), np.arange(len(rows))
    cube = rows.T.reshape(3, -1, 30)
    keys, chosen = {"path": path.name, "weights": "w.npy"}, {"where": "n < 900"}
    if kind in TABLES:
        write_table(
            kind, path, pd.DataFrame(rows, columns=list("abc")).assign(w=weights, n=numbers)
        )
        keys |= {"columns": list("abc"), "weights": "w"}
    elif kind == "zarr":
        arrays = xr.Dataset({"v": (("row", "band"), rows), "w": ("row", weights)}, {"row": numbers})
        arrays.chunk(200).to_zarr(path, consolidated=False)
        keys, chosen = keys | {"array": "v", "weights": "w"}, {"select": {"row": [0, 899]}}
    elif kind == "netcdf":
        places = {"y": np.arange(cube.shape[1])}
        xr.Dataset({"v": (("band", "y", "x"), cube)}, places).to_netcdf(path)
        keys, chosen = keys | {"format": kind}, {"select": {"y": [0, 29]}}
    elif kind == "tiles":
        path.mkdir()
        write_raster(path / "1.tif", cube[:, :12])
        write_raster(path / "2.tif", cube[:, 12:], 12)
    elif kind == "geotiff":
        write_raster(path, cube)
    elif kind == "h5ad":
        cells(path, rows, {"n": numbers})
    elif kind == "npz":
        scipy.sparse.save_npz(path, scipy.sparse.csr_array(rows))
    else:
        np.save(path, rows)
    if kind in ("geotiff", "tiles"):
        chosen = {"select": {"y": [TOP - 900, TOP]}}
    return keys | (chosen if is_filtered else {})


def exported_labels(done, export):
    [path] = {*done.folder.glob("labels.*")} - {done.folder / "labels.zarr"}
    if export == "geotiff":
        maps = []
        for tile in sorted(path.glob("*.tif")) or [path]:
            with warnings.catch_warnings(action="ignore"), rasterio.open(tile) as file:
                maps.append(file.read(1, masked=True).astype(int).filled(-1))
        return np.vstack(maps)
    if export == "netcdf":
        return xr.load_dataset(path, mask_and_scale=False)["labels"]
    return getattr(pd, f"read_{export}")(path)["label"]


def check_curation(done, curation, rows):
    """The last 20 rows repeat the first, and rows 1 to 9 are also in others.npy."""
    is_labelled = done.labels.ravel() >= 0
    if curation == "sample":
        assert len(pd.read_parquet(done.folder / "sample.parquet")) == 60
    elif curation != "none":
        removed = is_labelled[880:].sum() if curation == "duplicates" else 18
        assert len(pd.read_parquet(done.folder / "kept.parquet")) == len(rows) - removed


def check_model_export(done, case, saved, rows):
    path = done.folder.parent / f"model.{case['model_export']}"
    names = list(getattr(saved, "feature_names_in_", ["x0", "x1", "x2"]))
    table = ["--table", "rows"] if path.suffix == ".sql" else []
    if path.suffix != ".npy" and case["estimator"] in (*KERNELS, "hierarchical"):
        assert "cannot express" in cli("export", done.folder, path, *table, code=2).stderr
        return
    cli("export", done.folder, path, *table)
    if path.suffix == ".npy":
        np.testing.assert_allclose(np.load(path), done.centres)
        return
    if path.suffix == ".sql":
        with duckdb.connect() as database:
            database.register("rows", pd.DataFrame(rows, columns=names))
            labels = database.sql(path.read_text()).df()["label"]
    else:
        labels = onnxruntime.InferenceSession(path).run(None, {"X": rows})[0]
    np.testing.assert_array_equal(labels, done.labels.ravel())


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as started:
        yield started


def interrupt(record):
    if record.getMessage().startswith("Iteration 1:"):
        raise KeyboardInterrupt
    return True


@pytest.mark.filterwarnings("ignore:Column 0 has negative values", "ignore:The data falls into")
@pytest.mark.parametrize(
    "case", pairwise_cover(), ids=lambda case: "-".join(map(str, case.values()))
)
def test_options_combine(case, tmp_path, request):
    rows, groups = blobs(900, 3, 3)
    rows[:, 2] = groups + (np.arange(900) % 7 == 0)
    weights = np.random.default_rng(0).integers(0, 4, 900).astype(float)
    if case["missing"]:
        rows[::50, 1] = np.nan
    rows[880:] = rows[:20]
    np.save(tmp_path / "others.npy", rows[1:10])
    settings = write_input(case["kind"], tmp_path, rows, weights, case["filtered"])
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
        model={"metric": case["metric"], "algorithm": algorithm, "batch_size": 128}
        | {"sample_size": case["sample_size"]},
        curate=CURATIONS[case["curation"]],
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
    assert (done.labels == -1).sum() == (0 if imputes else np.isnan(rows).sum())
    np.testing.assert_array_equal(
        np.ravel(exported_labels(done, case["export"])), done.labels.ravel()
    )

    saved = load_model(done.folder / "model.zarr")
    X = scipy.sparse.csr_array(rows) if case["kind"] == "npz" else rows
    np.testing.assert_array_equal(saved.predict(X), done.labels.ravel())
    plain = clone(saved).fit(X, sample_weight=weights if case["weights"] else None)
    assert plain.cluster_centers_.tobytes() == saved.cluster_centers_.tobytes()
    assert (plain.inertia_, plain.n_iter_) == (done.summary["inertia"], done.summary["n_iter"])
    check_curation(done, case["curation"], rows)
    check_model_export(done, case, saved, rows)
