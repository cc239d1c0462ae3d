"""A job's `sample_size` and `min_improvement`, and what it says about why its fit stopped."""

import json
import logging
import signal

import numpy as np
import pytest
from sklearn.datasets import make_circles

from kmeans_dask import KMeans, load_model
from kmeans_dask.model.state import STOP_REASONS
from processes import Command
from support import blobs, cli, refusal, run, store, write_job

X = blobs(6000, k=12, spread=1.5)[0]
#: A start and a stop that make a fit take many iterations.
SLOW = {"init": "random", "tol": 0}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return store(tmp_path_factory.mktemp("data") / "x.zarr", X, 1000)


@pytest.mark.parametrize(
    "keys",
    [
        {"sample_size": 500},
        {"sample_size": 0.1, "min_improvement": 0},
        {"sample_size": 1.0, "min_improvement": 0.01},
        {"sample_size": "auto", "min_improvement": "auto"},
        {"sample_size": 500, "min_improvement": 0.01, "algorithm": "hierarchical"},
    ],
    ids=str,
)
def test_the_keys_reach_the_estimator_and_every_row_is_labelled(keys, data, tmp_path):
    done = run(write_job(tmp_path, data, 8, model=keys))
    saved = load_model(done.folder / "model.zarr")
    settings = {key: value for key, value in keys.items() if key != "algorithm"}
    model = type(saved)(8, **settings).fit(X)
    assert saved.get_params().items() >= settings.items()
    assert (done.centres, done.summary["inertia"]) == (
        model.cluster_centers_.tolist(),
        model.inertia_,
    )
    np.testing.assert_array_equal(done.labels, model.predict(X))
    again = run(done.folder / "job.yaml", "--set", f"output.path={tmp_path}/elsewhere")
    assert again.bytes == done.bytes


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        *(
            ({"algorithm": algorithm, key: value}, f"{key} needs algorithm: lloyd or hierarchical")
            for algorithm in ("minibatch", "balanced")
            for key, value in (("sample_size", "auto"), ("min_improvement", 0))
        ),
        *(({"sample_size": bad}, "model.sample_size should") for bad in (0, 1.5, True, "half")),
        *(({"min_improvement": bad}, "model.min_improvement should") for bad in (-1, 1, None)),
        ({"sample_size": 7}, "too few rows for 8 clusters"),
        ({"sample_size": 1}, "too few rows for 8 clusters"),
        ({"sample_size": 7, "n_clusters": [9, 2]}, "too few rows for 9 clusters"),
        ({"sample_size": 7, "n_clusters": "auto"}, "too few rows for 20 clusters"),
    ],
    ids=str,
)
def test_values_that_are_refused_before_the_input_is_opened(keys, words, tmp_path):
    job = write_job(tmp_path, "absent.zarr", 8, model=keys)
    assert words in refusal("run", job, code=2)
    assert not (tmp_path / "runs").exists()


def test_a_sample_with_a_kernel(tmp_path):
    rows, truth = make_circles(3000, noise=0.04, factor=0.5, random_state=0)
    sections = {"features": {"nystroem": {"n_components": 200}}, "model": {"sample_size": 400}}
    done = run(write_job(tmp_path, store(tmp_path / "x.zarr", rows), **sections))
    assert load_model(done.folder / "model.zarr").sample_size == 400
    assert (done.labels == truth).mean() in (0, 1)


def test_a_sample_with_a_choice_of_k(tmp_path):
    rows = blobs(3000, k=4, spread=20)[0]
    job = write_job(tmp_path, store(tmp_path / "x.zarr", rows), "auto", model={"sample_size": 300})
    done = run(job)
    assert done.centres == KMeans(4, sample_size=300).fit(rows).cluster_centers_.tolist()
    assert done.read("manifest.json")["warnings"] == []


def test_a_start_from_previous_centres_stops_when_it_gains_little(tmp_path):
    rows = np.random.default_rng(0).random((110_000, 8), np.float32)
    job = write_job(tmp_path, store(tmp_path / "x.zarr", rows), 100, model={"init": "previous"})
    first = run(job)
    settings = "--set", f"model.previous={first.folder}", "--set", "model.max_iter=9", "--force"

    def reason(*more):
        return run(job, *settings, *more).read("metrics.json")["stop_reason"]

    assert reason() == "min_improvement"
    assert reason("--set", "model.min_improvement=0") == "max_iter"
    assert reason("--set", "model.tol=1e-5") == "max_iter"


@pytest.mark.parametrize(
    ("reason", "keys"),
    [
        ("converged", SLOW),
        ("tol", SLOW | {"tol": 0.1}),
        ("min_improvement", SLOW | {"min_improvement": 0.01}),
        ("max_iter", SLOW | {"max_iter": 2}),
        ("stalled", SLOW | {"algorithm": "minibatch", "batch_size": 64}),
    ],
)
def test_the_metrics_the_log_and_the_report_say_why_a_fit_stopped(reason, keys, data, tmp_path):
    job = write_job(tmp_path, data, 8, model=keys, output={"report": True})
    # The second run renumbers its clusters, which must not lose the reason.
    for done in (run(job), run(job, "--set", "seed=1")):
        log, report = ((done.folder / name).read_text() for name in ("run.log", "report.html"))
        assert done.read("metrics.json")["stop_reason"] == reason
        assert f"stopped after {done.summary['n_iter']} iterations, {STOP_REASONS[reason]}." in log
        assert ("The fit did not converge" in report) == (reason == "max_iter")
        assert (f"The fit stopped {STOP_REASONS[reason]}." in report) == (reason != "max_iter")


def test_a_saved_model_has_no_reason_to_stop(data, tmp_path):
    KMeans(8, max_iter=1).fit(X).save(tmp_path / "model.zarr")
    job = write_job(tmp_path, data, None, model={"path": "model.zarr"}, output={"report": True})
    done = run(job)
    assert done.read("metrics.json")["stop_reason"] is None
    for name in ("run.log", "report.html"):
        assert "The fit " not in (done.folder / name).read_text()


@pytest.mark.parametrize("sample_size", [None, 2000])
@pytest.mark.parametrize("moment", ["first", "second", "last"])
def test_an_interrupted_fit_with_momentum_resumes_to_the_same_bytes(moment, sample_size, tmp_path):
    rows = np.random.default_rng(0).random((30_000, 4))
    keys = {"sample_size": sample_size, "min_improvement": 1e-9, "tol": 0, "max_iter": 15}
    job = write_job(tmp_path, store(tmp_path / "x.zarr", rows, 10_000), 8, model=keys)
    unbroken = run(job, "--set", "name=unbroken")
    iteration = {"first": 1, "second": 2, "last": unbroken.summary["n_iter"]}[moment]
    iteration = min(iteration, unbroken.summary["n_iter"])

    def interrupt(record):
        if record.getMessage().startswith(f"Iteration {iteration}:"):
            raise KeyboardInterrupt
        return True

    logging.getLogger("kmeans_dask").addFilter(interrupt)
    try:
        cli("run", job, code=130)
    finally:
        logging.getLogger("kmeans_dask").removeFilter(interrupt)
    resumed = run(job)
    assert (resumed.summary["resumed_from"], resumed.bytes) == (iteration, unbroken.bytes)
    assert resumed.read("metrics.json") == unbroken.read("metrics.json")


def test_a_killed_fit_on_a_sample_resumes_to_the_same_bytes(tmp_path):
    rows = np.random.default_rng(0).random((60_000, 4))
    keys = {"sample_size": 0.5, "min_improvement": 1e-6, "n_init": 4}
    job = write_job(tmp_path, store(tmp_path / "x.zarr", rows, 10_000), 30, model=keys)
    unbroken = run(job, "--set", "name=unbroken")
    command = Command(job).until("Initialisation 2, iteration 1:")
    command.process.kill()
    command.end(-signal.SIGKILL)
    resumed = run(job)
    assert resumed.summary["resumed_from"] is not None
    assert resumed.bytes == unbroken.bytes
    assert json.loads(cli("runs", job, "--json").stdout)[0]["status"] == "killed"
