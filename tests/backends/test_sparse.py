"""Sparse rows give what the same dense rows give, and are never made dense."""

import tracemalloc

import anndata
import dask
import dask.array as da
import h5py
import numpy as np
import pytest
import scipy.sparse as sp
import zarr

import kmeans_dask
from kmeans_dask import KMeans, MiniBatchKMeans, open_points
from kmeans_dask.backends.cpu.sparse import SparseBackend
from kmeans_dask.backends.interface import Backend
from kmeans_dask.backends.reference.rows import dense, take_from_all
from kmeans_dask.engine import cache
from kmeans_dask.engine import chunks as reading
from kmeans_dask.errors import DataError, MemoryLimitError, SettingError
from kmeans_dask.io.formats.sparse import sparse_rows
from support import STREAMED, bits_of, documents

PLAIN, SPARSE = Backend(), SparseBackend()
X = documents()


def assert_same_fit(found, expected):
    np.testing.assert_array_equal(found.labels_, expected.labels_)
    np.testing.assert_array_equal(found.cluster_centers_, expected.cluster_centers_)
    assert found.n_iter_ == expected.n_iter_
    assert found.inertia_ == pytest.approx(expected.inertia_, rel=1e-12)


@pytest.mark.parametrize("seed", range(12))
def test_the_device_follows_the_definition(seed):
    rng = np.random.default_rng(seed)
    d, k = rng.choice([1, 7, 130, 1500, 9001]), rng.choice([1, 3, 8, 19])
    size = rng.choice([1e-160, 1, 1e140])
    values = rng.integers(-2, 3, (40, d)) if seed % 2 else rng.normal(size=(40, d))
    rows = size * values * (rng.random((40, d)) < rng.choice([0.002, 0.1, 0.9]))
    centres = rows[rng.integers(40, size=k)]  # With ties, and rows that lie on a centre.
    centres[::3] += size * (seed % 3) * 1e-9
    packed, count = sparse_rows(sp.csr_array(rows), "X"), min(k, 3)
    search, plain = SPARSE.centre_index(centres), PLAIN.centre_index(centres)
    np.testing.assert_array_equal(search.nearest(packed), plain.nearest(rows))
    np.testing.assert_array_equal(
        search.nearest_few(packed, count)[0], plain.nearest_few(rows, count)[0]
    )
    np.testing.assert_allclose(search.costs(packed), plain.costs(rows), rtol=1e-11, atol=1e-310)
    np.testing.assert_array_equal(SPARSE.costs(packed, packed[:5]), PLAIN.costs(rows, rows[:5]))
    has_length = rows.any(axis=1)
    units = dense(SPARSE.unit_rows(packed))
    np.testing.assert_array_equal(units[has_length], PLAIN.unit_rows(rows)[has_length])
    assert np.isnan(units[~has_length, 0]).all()
    for weights in (np.empty(0), rng.random(40)):
        (ours, sizes), (theirs, their_sizes) = (
            SPARSE.describe(packed, weights),
            PLAIN.describe(rows, weights),
        )
        np.testing.assert_array_equal([ours.mean, ours.squares], [theirs.mean, theirs.squares])
        np.testing.assert_array_equal(sizes, their_sizes)


@pytest.mark.parametrize("init", ["auto", "k-means++", "k-means||", "random"])
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_a_fit_is_that_of_the_dense_rows(init, metric):
    weights = np.random.default_rng(0).random(X.shape[0]) if init == "random" else None
    model = KMeans(4, init=init, metric=metric)
    expected = kmeans_dask.KMeans(**model.get_params()).fit(X.toarray(), sample_weight=weights)
    assert_same_fit(model.fit(X, sample_weight=weights), expected)
    np.testing.assert_allclose(model.transform(X), expected.transform(X.toarray()), rtol=1e-9)
    np.testing.assert_array_equal(model.nearest(X, 2)[0], expected.nearest(X.toarray(), 2)[0])
    np.testing.assert_array_equal(model.predict(X.toarray()), expected.predict(X))


def test_mini_batches_and_empty_clusters_are_those_of_the_dense_rows():
    found, expected = (MiniBatchKMeans(4, batch_size=32).fit(rows) for rows in (X, X.toarray()))
    assert_same_fit(found, expected)
    assert_same_fit(found.partial_fit(X[:90]), expected.partial_fit(X[:90].toarray()))
    start = np.vstack([X[:3].toarray(), np.full(X.shape[1], 50)])
    assert_same_fit(*(KMeans(4, init=start).fit(rows) for rows in (X, X.toarray())))


def shuffled_with_repeats():
    rows = X.tocoo()
    order = np.lexsort((-np.tile(rows.col, 2), np.tile(rows.row, 2)))
    parts = np.tile(rows.data / 2, 2)[order], np.tile(rows.col, 2)[order], 2 * X.indptr
    return sp.csr_matrix(parts, X.shape)


@pytest.mark.parametrize(
    "make",
    [
        X.tocsc,
        X.tocoo,
        X.tolil,
        shuffled_with_repeats,
        lambda: open_points(X.T, feature_dim=0, chunk_rows=17),
        lambda: da.from_array(sp.csr_matrix(X), (70, 300), asarray=False),
        lambda: da.from_array(X.toarray(), (110, -1)).map_blocks(sp.csr_array),
    ],
)
def test_no_bit_depends_on_the_form_or_the_chunks(make):
    expected, rows = KMeans(4).fit(X), make()
    before = rows.data.copy() if isinstance(rows, sp.csr_matrix) else None
    assert bits_of(KMeans(4).fit(rows)) == bits_of(expected)
    np.testing.assert_array_equal(expected.transform(rows), expected.transform(X))
    if before is not None:
        np.testing.assert_array_equal(rows.data, before)


@pytest.mark.parametrize("spill", ["none", "auto"])
def test_rows_that_are_not_kept_give_the_same_bits(spill):
    lazy = da.from_array(sp.csr_matrix(X), (70, -1), asarray=False)
    with dask.config.set(STREAMED | {"kmeans-dask.spill": spill}), open_points(lazy) as points:
        found = KMeans(4, init="random", metric="cosine").fit(points)
        assert (points.traffic().spilled_bytes > 0) == (spill == "auto")
    assert bits_of(found) == bits_of(KMeans(4, init="random", metric="cosine").fit(X))


def test_a_fit_goes_on_from_any_state():
    states = []
    whole = KMeans(6, init="random").fit(X, callback=states.append)
    assert len(states) > 3
    assert bits_of(KMeans(6, init="random").fit(X, resume=states[2])) == bits_of(whole)


def test_scaling_only_divides():
    model = KMeans(4, scale="standard").fit(X)
    spreads = X.toarray().std(axis=0)
    divided = X.toarray() / np.where(spreads, spreads, 1)
    np.testing.assert_array_equal(model.labels_, KMeans(4).fit(divided).labels_)
    np.testing.assert_array_equal(model.predict(X.toarray()), model.labels_)
    with pytest.raises(SettingError, match="centres them"):
        KMeans(4, scale="standard").fit(X.toarray()).predict(X)


def test_gaps_and_rows_without_a_direction_are_named_or_skipped():
    rows = X.tolil()
    rows[7, 11], rows[20] = np.nan, 0
    with pytest.raises(DataError, match=r"NaN.*row 7, column 11"):
        KMeans(4).fit(rows)
    labels = KMeans(4, metric="cosine", missing="skip").fit(rows).labels_
    assert np.flatnonzero(labels < 0).tolist() == [7, 20]


@pytest.mark.parametrize("form", ["csr", "csc"])
def test_indices_outside_the_matrix_are_refused(form):
    rows = X.asformat(form, copy=True)
    rows.indices[5] = 10**6
    with pytest.raises(DataError, match="damaged sparse matrix"):
        KMeans(2).fit(rows)


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (KMeans(2, metric="manhattan").fit, "manhattan"),
        (KMeans(2, metric="mahalanobis").fit, "mahalanobis"),
        (kmeans_dask.HierarchicalKMeans(2).fit, "HierarchicalKMeans"),
        (kmeans_dask.BalancedKMeans(2).fit, "BalancedKMeans"),
        (kmeans_dask.KernelKMeans(2).fit, "KernelKMeans"),
        (kmeans_dask.Nystroem().fit, "Nystroem"),
        (lambda rows: kmeans_dask.find_duplicates(KMeans(2).fit(rows), rows), "find_duplicates"),
        (lambda rows: open_points(rows, nodata=1), "nodata"),
    ],
)
def test_what_they_cannot_do_is_refused_by_name(call, name):
    with pytest.raises(SettingError, match=f"{name}.* cannot work on sparse rows"):
        call(X)


def test_memory_follows_the_values_and_the_centres():
    rows = documents(2000, 50_000)

    def analyse(rows):
        model = KMeans(3, metric="cosine").fit(rows)
        kmeans_dask.evaluate(model, rows)
        kmeans_dask.scene_of(model, rows)
        kmeans_dask.match_clusters(model, KMeans(3, scale="standard").fit(rows), rows)
        kmeans_dask.measure_drift(model, rows)
        kmeans_dask.sample_clusters(model, rows, n_rows=9)
        kmeans_dask.choose_k(rows, [2, 3])

    analyse(X)  # Loading and compiling take memory too.
    tracemalloc.start()
    analyse(rows)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2000 * 50_000 * 8 / 10


def in_source(kind, matrix, folder, block_rows=7):
    """What a user would pass for the matrix, stored as it is: repeated entries stay."""
    path = folder / f"x.{kind}"
    if kind == "npz":
        sp.save_npz(path, matrix, compressed=False)
    elif kind == "h5ad":
        with h5py.File(path, "w") as file:
            anndata.io.write_elem(file, "X", matrix)
    elif kind == "zarr":
        options = {"chunks": (2**16,), "compressors": None}
        anndata.io.write_elem(zarr.open_group(path), "X", matrix, dataset_kwargs=options)
        return path / "X"
    elif kind == "dask":
        starts = range(0, matrix.shape[0], block_rows)
        blocks = [matrix[start : start + block_rows] for start in starts]
        chunks = tuple(block.shape[0] for block in blocks), matrix.shape[1:]
        graph = {(str(path), i, 0): block for i, block in enumerate(blocks)}
        return da.Array(graph, str(path), chunks, meta=matrix[:0, :0])
    return matrix if kind == "scipy" else path


SOURCES = [
    *((kind, form) for kind in ("scipy", "npz", "h5ad", "zarr") for form in ("csr", "csc")),
    ("scipy", "coo"),
    ("dask", "csr"),
]


@pytest.mark.parametrize(("kind", "form"), SOURCES)
@pytest.mark.parametrize("dtype", ["bool", "int8", "float32"])
def test_repeated_entries_give_what_toarray_gives(kind, form, dtype, tmp_path):
    rng = np.random.default_rng(0)
    values = rng.random(400) * 120 * (rng.random(400) < 0.4)
    entries = values.astype(dtype), rng.integers(10, size=400)
    compressed = sp.csc_array if form == "csc" else sp.csr_array
    matrix = compressed((*entries, np.arange(0, 401, 40)), (10, 10)).asformat(form)
    expected = matrix.toarray().astype(float)

    def init(rows, n_clusters, random_state):
        np.testing.assert_array_equal(rows.toarray(), expected)
        return expected[:1]

    model = KMeans(1, init=init).fit(in_source(kind, matrix, tmp_path))
    np.testing.assert_allclose(model.cluster_centers_[0], expected.mean(axis=0))


def short_then_long(n_short, n_long, length, n_features):
    lengths = np.repeat([1, length], [n_short, n_long])
    starts = np.append(0, np.cumsum(lengths))
    columns = (np.arange(starts[-1]) % length).astype(np.int32)
    columns[:n_short] = np.arange(n_short) % 3
    values = np.random.default_rng(0).integers(1, 9, len(columns)).astype(np.float32)
    return sp.csr_array((values, columns, starts), (len(lengths), n_features))


@pytest.mark.parametrize(
    ("kind", "form"),
    [("scipy", "csr"), ("npz", "csc"), ("h5ad", "csr"), ("zarr", "csr"), ("dask", "csr")],
)
def test_long_rows_are_read_in_blocks_of_bounded_bytes(kind, form, tmp_path, monkeypatch):
    matrix = short_then_long(6000, 900, 2000, 2000)  # The last quarter of the rows takes 21 MB.
    data, sizes = in_source(kind, matrix.asformat(form), tmp_path, 2300), []
    start = matrix[[0, 1, 6000]].toarray()
    expected = KMeans.from_centers(start)
    labels = expected.predict(matrix.toarray())

    def cut(block, span, original=reading.cut):
        sizes.append(block["rows"].nbytes)
        return original(block, span)

    monkeypatch.setattr(cache, "cut", cut)
    monkeypatch.setattr(reading, "cut", cut)
    with dask.config.set(num_workers=3):
        kmeans_dask.write_labels(expected, data, tmp_path / "labels.zarr")
    np.testing.assert_array_equal(zarr.open_group(tmp_path / "labels.zarr")["labels"], labels)
    np.testing.assert_array_equal(expected.predict(data), labels)
    assert max(sizes) < 12 * 2**20
    assert open_points(data).nbytes == pytest.approx(12 * matrix.nnz, rel=0.01)


@pytest.mark.parametrize("seed", range(6))
def test_no_bit_depends_on_where_long_rows_are_cut(seed, tmp_path, monkeypatch):
    rng = np.random.default_rng(seed)
    densities = np.repeat(rng.permutation([0] * 3 + [0.002] * 7 + [0.9] * 2), 25)
    rows = rng.random((300, 200)) * (rng.random((300, 200)) < densities[:, None])
    rows[rng.integers(300, size=3), 0] = np.nan
    matrix, weights = sp.csr_array(rows), rng.random(300)
    settings = {"n_clusters": 3, "init": "random", "max_iter": 3, "missing": "skip"}
    expected = KMeans(**settings).fit(matrix, sample_weight=weights)
    monkeypatch.setattr("kmeans_dask.io.dataset._CHUNK_VALUES", 1)
    monkeypatch.setattr("kmeans_dask.io.source._BYTES_BETWEEN_MARKS", 1000)
    data = in_source(["scipy", "npz", "dask"][seed % 3], matrix, tmp_path, 110)
    points = open_points(data, weights=weights, missing="skip", chunk_rows=40)
    assert len(points.dataset.read_sizes()[0]) > len(points.block_sizes[0])
    with dask.config.set(num_workers=1 + seed):
        model = KMeans(**settings).fit(points)
        kmeans_dask.write_labels(model, points, tmp_path / "labels.zarr")
    assert bits_of(model) == bits_of(expected)
    written = zarr.open_group(tmp_path / "labels.zarr")["labels"]
    np.testing.assert_array_equal(written, expected.labels_)


def test_the_plan_counts_the_longest_rows_and_the_largest_dask_block(tmp_path):
    matrix = short_then_long(200_000, 1000, 2000, 2000)
    model, limit = KMeans(2), 10**10
    points = open_points(matrix)
    needed = kmeans_dask.project_memory(model, points, threads=1, limit=limit).least
    # The first centres are sought on a sample that favours far rows, so it takes every long one.
    assert needed - points.memory(1, limit).least > 12 * 1000 * 2000
    lazy = in_source("dask", matrix, tmp_path, 50_000)
    assert open_points(lazy).memory(1, limit).working > 2 * 12 * 1000 * 2000
    with pytest.raises(MemoryLimitError, match="smaller chunks"):
        open_points(lazy).memory(6, 700 * 10**6)


def test_a_sparse_sample_is_put_together_without_further_copies():
    rng = np.random.default_rng(0)
    pieces = [sparse_rows(sp.csr_array(rng.poisson(0.3, (50, 4000))), "X") for _ in range(20)]
    order = rng.permutation(1000)[:900]
    tracemalloc.start()
    rows = take_from_all([*pieces, pieces[0][:0]], order)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_array_equal(dense(rows), np.vstack(list(map(dense, pieces)))[order])
    assert peak < 1.25 * rows.nbytes


def test_few_clusters_of_wide_rows_get_a_small_sample():
    points = open_points(short_then_long(10, 4000, 2000, 10_000))
    needed = kmeans_dask.project_memory(KMeans(2), points, threads=1, limit=10**10).least
    assert needed - points.memory(1, 10**10).least < 100 * 10**6
