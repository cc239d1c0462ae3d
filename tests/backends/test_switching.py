"""The device `auto`: NumPy for small inputs, and the compiled code once that saves time."""

import itertools
import json
import subprocess
import sys
from types import SimpleNamespace

import dask
import numpy as np
import pytest

from kmeans_dask import (
    BalancedKMeans,
    HierarchicalKMeans,
    KernelKMeans,
    KMeans,
    MiniBatchKMeans,
    backends,
)
from kmeans_dask.backends import NumpyAtFirst, backend_named
from kmeans_dask.backends.interface import Backend
from kmeans_dask.errors import SettingError
from support import EIGHT, bits_of, blobs, documents, store, write_job

X = blobs(1000, k=12, spread=2)[0]


@pytest.fixture
def new_process(monkeypatch):
    """The state of a process that has computed nothing. Each call of NumPy takes a nanosecond."""
    clock = SimpleNamespace(perf_counter=itertools.count(0, 1e-9).__next__)
    monkeypatch.setattr(backends, "time", clock)
    monkeypatch.setattr(backends, "_is_cached", lambda: False)
    monkeypatch.setattr(NumpyAtFirst, "seconds", 0.0)
    backends._compiled.cache_clear()
    with dask.config.set({"kmeans-dask.device": "auto"}):
        yield


def uses_compiled_code():
    return bool(backends._compiled.cache_info().currsize)


@pytest.mark.parametrize(
    "model",
    [
        KMeans(12, scale="standard"),
        KMeans(12, init="random", metric="manhattan"),
        KMeans(12, init="random", tol=0),
        MiniBatchKMeans(12, batch_size=100),
        HierarchicalKMeans(24, branching=6, n_probe=2),
        BalancedKMeans(6, max_iter=4),
        KernelKMeans(3, kernel="rbf", n_components=40),
    ],
    ids=lambda model: type(model).__name__,
)
def test_a_switch_at_any_point_of_a_fit_changes_no_byte(model, new_process, monkeypatch):
    expected, asked = bits_of(model.fit(X)), itertools.count()
    assert not uses_compiled_code()
    monkeypatch.setattr(NumpyAtFirst, "has_switched", lambda *_: next(asked) < 0)
    model.fit(X)
    for point in np.linspace(2, next(asked) - 3, 5):
        backends._compiled.cache_clear()
        is_after = map(point.__le__, itertools.count())
        monkeypatch.setattr(NumpyAtFirst, "has_switched", lambda *_, it=is_after: next(it))
        assert bits_of(model.fit(X)) == expected
        assert uses_compiled_code()


@pytest.mark.parametrize(
    ("seconds", "is_cached", "switches"),
    [(0.1, True, False), (1, True, True), (1, False, False), (9, False, True)],
)
def test_the_switch_comes_sooner_if_the_code_is_cached(
    seconds, is_cached, switches, new_process, monkeypatch
):
    monkeypatch.setattr(backends, "_is_cached", lambda: is_cached)
    NumpyAtFirst.seconds = seconds
    KMeans(2).fit(EIGHT)
    assert uses_compiled_code() == switches


@pytest.mark.parametrize("rows", [np.ones((2**15 + 1, 8)), documents(20)], ids=["large", "sparse"])
def test_other_inputs_take_the_compiled_code_at_once(rows, new_process):
    KMeans.from_centers(np.ones((1, rows.shape[1]))).predict(rows)
    assert uses_compiled_code()


@pytest.mark.parametrize("is_tree", [False, True])
def test_a_long_search_of_a_small_input_is_not_begun_in_numpy(is_tree, new_process, monkeypatch):
    rows = np.random.default_rng(0).random((100_000, 2))
    centres, parents = rows[:2000], np.arange(2000) % 50
    monkeypatch.setattr(backends, "_is_cached", lambda: True)
    monkeypatch.setattr(Backend, "costs", None)

    def search(backend):
        if not is_tree:
            return backend.centre_index(centres).nearest(rows)
        probes = np.zeros((len(rows), 1), np.int32)
        return backend.inverted_lists(centres, parents, 1).nearest_among(rows, probes, 1)

    found = search(backend_named("auto"))
    assert uses_compiled_code()
    np.testing.assert_array_equal(found, search(backend_named("cpu")))


@pytest.mark.parametrize(("device", "rows"), [("gpu", EIGHT), ("numpy", documents(20))])
def test_a_device_that_cannot_take_the_rows_is_refused(device, rows):
    with dask.config.set({"kmeans-dask.device": device}), pytest.raises(SettingError, match="auto"):
        KMeans(2).fit(rows)


#: Small fits and jobs. Their time is not counted, because it depends on the machine's load.
SMALL = """
import json, sys, numpy as np, kmeans_dask as kd
from kmeans_dask.backends import NumpyAtFirst
from kmeans_pipeline.cli.main import main
NumpyAtFirst.seconds = -float("inf")
X = np.random.default_rng(0).random((500, 4))
for kind in "", "MiniBatch", "Hierarchical", "Balanced", "Kernel":
    kd.evaluate(getattr(kd, kind + "KMeans")(3, max_iter=3).fit(X), X)
for job in sys.argv[1:]:
    main(["run", job, "--quiet"], standalone_mode=False)
print(json.dumps(list(sys.modules)))
"""


def test_small_fits_and_jobs_do_not_import_numba(tmp_path):
    data = store(tmp_path / "x.zarr", X)
    jobs = [
        write_job(tmp_path, data, "auto", "chosen", output={"report": True, "export": "csv"}),
        write_job(tmp_path, data, 3, "curated", curate={"duplicates": {"threshold": 0.1}}),
    ]
    output = subprocess.check_output([sys.executable, "-c", SMALL, *jobs])
    assert len(list(tmp_path.glob("runs/*/latest.json"))) == 2
    assert not {"numba", "llvmlite"} & set(json.loads(output))
