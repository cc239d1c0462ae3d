"""Every pair of options either runs and gives a true model, or is refused with the reason."""

import itertools
import json
import logging
import random
import shutil

import numpy as np
import pytest
import xarray as xr

from kmeans_dask import load_model
from processes import Cluster
from support import blobs, cli, run, write_job

OPTIONS = {
    "kind": ["zarr", "npy", "raster", "csv"],
    "scale": ["none", "standard"],
    "kernel": [None, "adaptive", "rbf"],
    "metric": ["euclidean", "cosine", "manhattan", "mahalanobis"],
    "algorithm": ["lloyd", "minibatch", "hierarchical", "balanced"],
    "k": [3, (2, 3, 4), "auto"],
    "weights": [False, True],
    "missing": [False, True],
    "cluster": [False, True],
    "resume": [False, True],
}


def reason_to_refuse(case):
    if case["algorithm"] == "minibatch" and case["metric"] == "manhattan":
        return "a median has no running form"
    if case["algorithm"] in ("hierarchical", "balanced"):
        if case["metric"] == "manhattan":
            return "needs means"
        if case["k"] != 3:
            return "one n_clusters"
    if case["kernel"] and case["metric"] != "euclidean":
        return "a kernel sets the distance itself"
    if case["kernel"] and case["algorithm"] != "lloyd":
        return "algorithm: lloyd"
    return "Remove input.weights" if case["weights"] and case["algorithm"] == "balanced" else None


def pairwise_cover():
    """Cases that run cover every pair they can. Refused ones cover the rest."""
    rng, cases, covered = random.Random(0), [], set()
    pool = [{name: rng.choice(values) for name, values in OPTIONS.items()} for _ in range(4000)]
    for refused in (False, True):
        left = [
            (c, {*itertools.combinations(c.items(), 2)})
            for c in pool
            if bool(reason_to_refuse(c)) == refused
        ]
        while (best := max(left, key=lambda entry: len(entry[1] - covered)))[1] - covered:
            cases.append(best[0])
            covered |= best[1]
    assert len(covered) == sum(
        len(a) * len(b) for a, b in itertools.combinations(OPTIONS.values(), 2)
    )
    return cases


def write_input(kind, folder, rows, weights):
    """The path, the settings that read it, and the weights' name."""
    if kind == "npy":
        np.save(folder / "x.npy", rows)
        np.save(folder / "w.npy", weights)
        return "x.npy", {}, "w.npy"
    if kind == "csv":
        table = np.column_stack([rows, weights])
        np.savetxt(folder / "x.csv", table, delimiter=",", header="a,b,c,w", comments="")
        return "x.csv", {"columns": list("abc")}, "w"
    variables = {"v": (("row", "band"), rows), "w": ("row", weights)}
    if kind == "raster":
        cube, grid = rows.T.reshape(3, 30, 30), weights.reshape(30, 30)
        variables = {"v": (("band", "y", "x"), cube), "w": (("y", "x"), grid)}
    xr.Dataset(variables).chunk(11 if kind == "raster" else 200).to_zarr(
        folder / "x.zarr", consolidated=False
    )
    return "x.zarr", {"array": "v", "feature_dim": "band"}, "w"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as started:
        yield started


def interrupt(record):
    if record.getMessage().startswith("Iteration 1:"):
        raise KeyboardInterrupt
    return True


@pytest.mark.parametrize(
    "case", pairwise_cover(), ids=lambda case: "-".join(map(str, case.values()))
)
def test_options_combine(case, tmp_path, request):
    rows, _ = blobs(900, 3, 3)
    weights = np.random.default_rng(0).integers(0, 4, 900).astype(float)
    if case["missing"]:
        rows[::50, 1] = np.nan
    path, settings, name = write_input(case["kind"], tmp_path, rows, weights)
    settings |= {"missing": "skip" if case["missing"] else "error", "chunk_rows": 300}
    kernel = case["kernel"] and {"kernel": case["kernel"], "n_components": 80}
    job = write_job(
        tmp_path,
        path,
        case["k"],
        input=settings | {"weights": name if case["weights"] else None},
        features={"scale": case["scale"], "nystroem": kernel},
        model={"metric": case["metric"], "algorithm": case["algorithm"], "batch_size": 128},
        output={"report": True, "export": "csv"},
    )
    if reason := reason_to_refuse(case):
        assert reason in cli("run", job, code=2).stderr
        return
    plain = run(job)
    assert (plain.labels == -1).sum() == 18 * case["missing"]
    model = load_model(plain.folder / "model.zarr").set_params(missing="skip")
    np.testing.assert_array_equal(model.predict(rows), plain.labels.ravel())

    expected, flags = (plain.bytes, plain.read("metrics.json")), []
    iterations = plain.iterations
    shutil.rmtree(tmp_path / "runs")
    if case["cluster"]:
        flags = [
            "--set",
            f"compute.scheduler={json.dumps(request.getfixturevalue('cluster').address)}",
        ]
    if case["resume"]:
        logging.getLogger("kmeans_dask").addFilter(interrupt)
        try:
            cli("run", job, code=130)
        finally:
            logging.getLogger("kmeans_dask").removeFilter(interrupt)
    again = run(job, *flags)
    assert again.summary["resumed_from"] == (1 if case["resume"] else None)
    assert again.iterations == iterations[case["resume"] :]
    assert (again.bytes, again.read("metrics.json")) == expected
