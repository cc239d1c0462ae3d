"""Spill, distance bounds and samples. They change how much is read, and no bit of a result."""

import contextlib
import resource
import shutil
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import dask
import dask.array as da
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.base import clone

from kmeans_dask import KernelKMeans, KMeans, open_points, project_memory
from kmeans_dask.backends.reference.arrays import frozen, recycled
from kmeans_dask.engine.executor import drop_caches
from kmeans_dask.engine.memory import MemoryEstimate
from kmeans_dask.engine.spill import is_in_memory
from kmeans_dask.errors import DataWarning, SettingError
from support import CountingStore, bits_of, blobs, store

X = blobs(40_000, k=12, spread=1.5)[0].astype("f4")
MODEL = KMeans(8, scale="standard", init="random", n_init=1, tol=0, max_iter=40)
pytestmark = pytest.mark.filterwarnings("ignore:Rows spill to .* which is in memory")


@pytest.fixture(scope="module")
def expected():
    return bits_of(clone(MODEL).fit(X))


@contextlib.contextmanager
def cramped(data, spill, cache=0, config=None, **options):
    """Open points whose cache holds no chunk, and so many bytes of distance bounds."""
    with (
        dask.config.set({"kmeans-dask.spill": spill} | (config or {})),
        open_points(data, **options) as points,
    ):
        points.executor.set_cache(cache)
        yield points


def reads_of(points):
    return points.traffic().rows_read / points.n_rows


def spilled_in(folder):
    return sorted(file for file in Path(folder).glob("*/*") if len(file.name) == 32)


def flip_a_bit(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 8 * 4] ^= 1
    file.write_bytes(content)


DAMAGE = {
    "a bit": flip_a_bit,
    "NaN": lambda file: file.write_bytes(b"\xff" * file.stat().st_size),
    "cut short": lambda file: file.write_bytes(file.read_bytes()[:-3]),
    "removed": Path.unlink,
}


@pytest.mark.filterwarnings("ignore::kmeans_dask.errors.DataWarning")
@settings(max_examples=30)
@given(seed=st.integers(0, 9999))
def test_no_bit_depends_on_what_is_kept_or_dropped(seed, tmp_path_factory):
    rng, folder = np.random.default_rng(seed), tmp_path_factory.mktemp("kept")
    rows = blobs(6000, int(rng.choice([2, 3, 40])), k=9, spread=rng.choice([0.7, 3]), seed=seed)[0]
    dtype = rng.choice(["f4", "f8", "u1", "i2"])
    if dtype[0] == "f":
        rows = rows * (10.0 ** rng.choice([-160, -20, 0, 100]) if dtype == "f8" else 1)
    else:
        rows = np.abs(rows * 4)  # Many rows repeat, and many tie.
    rows, options = rows.astype(dtype), {"missing": "skip", "chunk_rows": 500}
    if dtype[0] == "f" and rng.random() < 0.5:
        rows[490:1010] = np.nan
    if rng.random() < 0.4:
        options["weights"] = store(folder / "w.zarr", rng.pareto(2, 6000).round(1), 1000)
    model = KMeans(int(rng.choice([1, 5, 70])), init="k-means++", tol=0, max_iter=15)
    model.set_params(scale=str(rng.choice(["none", "standard"])), random_state=seed)
    model.set_params(metric=str(rng.choice(["euclidean", "euclidean", "cosine"])))
    path = store(folder / "x.zarr", rows, 1000)

    def result(points, callback=None):
        model.fit(points, callback=callback)
        return bits_of(model), [entry.inertia for entry in model.history_]

    def mishap(_):
        if rng.random() < 0.15:
            drop_caches()
        for file in spilled_in(folder / "spill"):
            if rng.random() < 0.15 and file.stat().st_size > 8:
                DAMAGE[rng.choice(list(DAMAGE))](file)

    roomy = result(open_points(path, **options))
    cache = int(rng.uniform(0.1, 2) * rows.nbytes) + model.n_clusters * rows.shape[1] * 500
    for spill in ("none", folder / "spill"):
        for callback in (None, mishap):
            with cramped(path, spill, cache, **options) as points:
                assert result(points, callback) == roomy


@pytest.mark.parametrize("backend", ["cpu", "numpy"])
def test_bounds_keep_to_the_cache_when_nothing_spills(backend, expected):
    counted = CountingStore(X, 2000)
    with cramped(counted.array, "none", X.nbytes // 4, {"kmeans-dask.device": backend}) as points:
        model = clone(MODEL).fit(points)
        assert model.n_iter_ < reads_of(points) == counted.reads <= model.n_iter_ + 3
        assert points.traffic().state_bytes <= X.nbytes // 4
    assert bits_of(model) == expected


@pytest.mark.parametrize("sample_size", [None, 5000])
def test_kernel_features_that_are_not_kept_give_the_same_bits(sample_size, tmp_path):
    model = KernelKMeans(6, kernel="rbf", n_components=24, max_iter=9, sample_size=sample_size)
    with cramped(store(tmp_path / "x.zarr", X, 2000), "none", 3_000_000) as points:
        model.fit(points)
        assert points.traffic().cached_bytes == 0
    assert bits_of(model) == bits_of(clone(model).fit(X))


def test_spilled_rows_are_private_keep_their_type_and_go_with_the_fit(tmp_path):
    rows, seen = (np.abs(X) * 999).astype("u2"), []

    def look(_):
        modes = {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")}
        seen.append((sum(file.stat().st_size for file in spilled_in(tmp_path)), modes))

    counted = CountingStore(rows, 2000)
    with cramped(counted.array, tmp_path) as points:
        model = clone(MODEL).fit(points, callback=look)
    assert counted.reads == 1
    assert seen[-1] == (rows.nbytes, {0o700, 0o600})
    assert not list(tmp_path.iterdir())
    assert bits_of(model) == bits_of(clone(MODEL).fit(rows))


def test_a_dask_array_that_has_spilled_is_not_computed_again(expected, tmp_path):
    computed = []
    lazy = da.from_array(X, chunks=4000).map_blocks(lambda b: computed.append(1) or b, meta=X[:0])

    def lose_files_once(state):
        for file in spilled_in(tmp_path) if state.current.iteration == 5 else ():
            file.unlink()

    with dask.config.set({"kmeans-dask.memory-limit": "450MB", "kmeans-dask.spill": tmp_path}):
        model = clone(MODEL).fit(lazy, callback=lose_files_once)
    assert len(computed) == 2 * 10
    assert bits_of(model) == expected


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_costs_one_read(damage, expected, tmp_path):
    def strike(state):
        for file in spilled_in(tmp_path) if state.current.iteration == 2 else ():
            DAMAGE[damage](file)

    with cramped(CountingStore(X, 2000).array, tmp_path) as points:
        assert bits_of(clone(MODEL).fit(points, callback=strike)) == expected
        assert 1 < reads_of(points) <= 2


def test_a_folder_that_is_cleaned_away_is_only_a_warning(expected, tmp_path):
    def clean(state):
        shutil.rmtree(tmp_path / "spill", ignore_errors=True)

    with (
        cramped(CountingStore(X, 2000).array, tmp_path / "spill") as points,
        pytest.warns(DataWarning, match="cannot spill"),
    ):
        assert bits_of(clone(MODEL).fit(points, callback=clean)) == expected


def test_a_disk_that_fills_costs_only_reads(expected, tmp_path):
    array, before = CountingStore(X, 2000).array, resource.getrlimit(resource.RLIMIT_FSIZE)
    with cramped(array, tmp_path) as points, pytest.warns(DataWarning, match="cannot spill"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (X.nbytes // 5, before[1]))
        try:
            model = clone(MODEL).fit(points)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)
        assert 1 < reads_of(points) < model.n_iter_
    assert bits_of(model) == expected
    assert not list(tmp_path.iterdir())


def test_a_spill_folder_that_is_a_file(expected, tmp_path):
    (file := tmp_path / "file").touch()
    with cramped(CountingStore(X, 2000).array, file) as points:
        with pytest.warns(DataWarning, match="not a folder"):
            projected = project_memory(MODEL, points, threads=2, limit=450_000_000)
        with pytest.warns(DataWarning, match="not a folder"):
            assert bits_of(clone(MODEL).fit(points)) == expected
        assert projected.spilled == points.traffic().spilled_bytes == 0


def test_open_inputs_share_the_limit(tmp_path):
    config, model = {"kmeans-dask.spill-limit": X.nbytes}, clone(MODEL).set_params(max_iter=1)
    arrays = [CountingStore(X, 2000).array for _ in "ab"]
    with (
        cramped(arrays[0], tmp_path, config=config) as first,
        cramped(arrays[1], tmp_path, config=config) as second,
    ):
        model.fit(first).fit(second)
        assert sum(file.stat().st_size for file in spilled_in(tmp_path)) == X.nbytes


def test_a_stage_gives_back_only_its_own_room():
    with dask.config.set({"kmeans-dask.memory-limit": "2GB"}), open_points(X) as points:
        executor = points.executor
        with executor.stage(), ThreadPoolExecutor(1) as other:
            executor.require(MemoryEstimate(10**9))
            other.submit(executor.require, MemoryEstimate(9 * 10**8)).result()
            least = executor.memory.cache
        assert executor.memory.reserved == 9 * 10**8
        assert executor.memory.cache == least + 10**8


def test_the_count_of_reads_is_that_of_a_dask_arrays_computations():
    computed = []
    lazy = da.from_array(X, chunks=4000).map_blocks(lambda b: computed.append(1) or b, meta=X[:0])
    with cramped(lazy, "none", X.nbytes // 4, {"kmeans-dask.memory-limit": "520MB"}) as points:
        clone(MODEL).fit(points)
        assert reads_of(points) == len(computed) / 10 > 1


def test_the_limit_holds(expected, tmp_path):
    config = {"kmeans-dask.spill-limit": X.nbytes // 2}
    with cramped(CountingStore(X, 2000).array, tmp_path, config=config) as points:
        assert bits_of(clone(MODEL).fit(points)) == expected
        assert X.nbytes // 3 < points.traffic().spilled_bytes <= X.nbytes // 2


@pytest.mark.skipif(not is_in_memory(Path("/dev/shm")), reason="needs a tmpfs")
def test_nothing_spills_to_a_tmpfs_unasked(expected):
    config = {"temporary-directory": "/dev/shm"}
    with cramped(CountingStore(X, 2000).array, "auto", config=config) as points:
        with pytest.warns(DataWarning, match=r"/dev/shm \(it is in memory\).*compute.spill"):
            assert bits_of(clone(MODEL).fit(points)) == expected
        assert points.traffic().spilled_bytes == 0


def test_what_lies_ready_or_is_read_once_is_not_spilled(tmp_path):
    np.save(tmp_path / "x.npy", X)
    model, packed = clone(MODEL).set_params(max_iter=2), store(tmp_path / "x.zarr", X, 2000)
    plain = store(tmp_path / "plain.zarr", X, 2000, compressors=None)
    for data in (tmp_path / "x.npy", plain, X):
        with cramped(data, tmp_path / "spill") as points:
            model.fit(points)
    with cramped(packed, tmp_path / "spill") as points:
        model.score(points)
    assert not (tmp_path / "spill").exists()


def test_a_killed_fits_files_go_at_the_next_start_and_no_others(tmp_path):
    path, folder = store(tmp_path / "x.zarr", X, 2000), tmp_path / "spill"
    (theirs := folder / "kmeans-dask-spill-notes").mkdir(parents=True)
    program = f"""
import dask, kmeans_dask
with dask.config.set({{"kmeans-dask.memory-limit": "450MB", "kmeans-dask.spill": "{folder}"}}):
    kmeans_dask.KMeans(3).fit("{path}", callback=lambda _: (print(flush=True), input()))
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        subprocess.Popen([sys.executable, "-c", program], **pipes) as other,
        dask.config.set({"kmeans-dask.spill": folder}),
    ):
        other.stdout.readline()
        assert (files := spilled_in(folder))
        KMeans(2).fit(path)
        assert spilled_in(folder) == files
        other.kill()
        other.wait()
        KMeans(2).fit(path)
    assert list(folder.iterdir()) == [theirs]


@pytest.mark.parametrize(
    "config", [{"spill": "s3://bucket"}, {"spill": 3}, {"spill": ""}, {"spill-limit": "plenty"}]
)
def test_settings_that_make_no_sense(config):
    [(key, value)] = config.items()
    with dask.config.set({f"kmeans-dask.{key}": value}), pytest.raises(SettingError, match=key):
        KMeans(2).fit(X[:9])


def test_memory_is_used_again_only_when_no_view_of_it_is_left():
    first = recycled((2**17, 2), "f4")
    address, view = first.ctypes.data, frozen(first)[5:].view("u1")
    del first
    assert (second := recycled((2**17, 2), "f4")).ctypes.data != address
    del view
    assert recycled((2**17 - 1, 2), "f4").ctypes.data == address != second.ctypes.data


def test_samples_spare_full_scans_and_keep_a_small_far_group():
    rows = np.random.default_rng(0).gamma(2, size=(1_200_000, 2)).astype("f4")
    rows[:5] += 3000
    model = KMeans(12).fit(rows)
    assert sorted(model.cluster_sizes_)[0] == 5
    with dask.config.set(num_workers=1):
        assert bits_of(KMeans(12).fit(open_points(rows, chunk_rows=77_777))) == bits_of(model)
    converged = KMeans(12, init=model.cluster_centers_).fit(rows)
    assert model.inertia_ < 1.003 * converged.inertia_
    assert len(model.history_) == model.n_iter_ <= 4
