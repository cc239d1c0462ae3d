"""Frames with vectors or gaps, narrow floats, and xarray and AnnData objects."""

import anndata
import dask
import dask.array as da
import dask.dataframe as dd
import ml_dtypes
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
import xarray as xr

from kmeans_dask import KMeans, Prepare, evaluate, export_labels, open_points, write_labels
from kmeans_dask.errors import DataError
from support import bits_of, blobs, documents

ROWS = np.round(blobs(120, d=6, k=3)[0] * 4) / 4
NAMES = [f"doc {i}" for i in range(120)]
LISTS = pa.array(ROWS.tolist())
WITH_VECTORS = {
    "pandas arrays": lambda: pd.DataFrame({"who": NAMES, "v": list(ROWS.astype("f4")), "n": 7}),
    "pandas lists": lambda: pd.Series(ROWS.tolist(), NAMES),
    "pandas on Arrow": lambda: pa.table({"v": LISTS}).to_pandas(types_mapper=pd.ArrowDtype),
    "pandas text": lambda: pd.DataFrame({"v": list(map(str, ROWS.tolist()))}),
    "Polars lists": lambda: pl.DataFrame({"who": NAMES, "v": ROWS.tolist()}),
    "Polars arrays": lambda: pl.Series("v", ROWS),
    "Arrow": lambda: pa.table({"who": NAMES, "v": pa.chunked_array([LISTS[:50], LISTS[50:]])}),
    "Arrow halves": lambda: pa.FixedSizeListArray.from_arrays(ROWS.astype("f2").ravel(), 6),
    "Arrow tensors": lambda: pa.table({"v": pa.FixedShapeTensorArray.from_numpy_ndarray(ROWS)}),
    "Dask": lambda: dd.from_pandas(pd.DataFrame({"who": NAMES, "v": ROWS.tolist()}), 3),
    "bfloat16": lambda: ROWS.astype(ml_dtypes.bfloat16),
    "Dask bfloat16": lambda: da.from_array(ROWS.astype(ml_dtypes.bfloat16), 50),
}


@pytest.mark.parametrize("kind", WITH_VECTORS)
def test_vectors_give_the_plain_arrays_fit(kind):
    X, expected = WITH_VECTORS[kind](), KMeans(3).fit(ROWS)
    assert bits_of(KMeans(3).fit(X)) == bits_of(expected)
    np.testing.assert_array_equal(expected.predict(X), expected.labels_)


@pytest.mark.parametrize(
    "make", [pl.DataFrame, pa.table, lambda c: pa.table(c).to_pandas(types_mapper=pd.ArrowDtype)]
)
def test_nullable_columns_are_numbers_with_gaps(make):
    columns = {"a": ROWS[:, 0], "n": [None, *range(119)], "flag": [True, None] + [False] * 118}
    plain = np.array([[np.nan if v is None else v for v in c] for c in columns.values()], float).T
    model = KMeans(3, missing="skip").fit(make(columns))
    assert bits_of(model) == bits_of(KMeans(3, missing="skip").fit(plain))
    turned = make({"who": NAMES} | dict(reversed(columns.items())))
    np.testing.assert_array_equal(model.predict(turned), model.labels_)
    with pytest.raises(DataError, match="doc 0"):
        KMeans(3).fit(turned)


def test_faults_in_vectors_are_named():
    with pytest.raises(DataError, match="column 'v', row 2: the vector has length 1, not 2"):
        KMeans(2).fit(pl.DataFrame({"v": [[1, 2], None, [3]]}))
    both = pa.table({"v": LISTS, "w": LISTS})
    with pytest.raises(DataError, match=r"\['v', 'w'\].*`columns`"):
        KMeans(2).fit(both)
    assert open_points(both, columns=["w"]).n_features == 6
    assert KMeans(2, missing="skip").fit(pd.Series([[1, 2], None, [3, 9]])).labels_[1] == -1


CUBE = xr.DataArray(
    ROWS.reshape(2, 6, 10, 6),
    {"time": pd.date_range("2026", periods=2), "y": np.arange(6.0), "band": list("abcdef")},
    ("time", "y", "x", "band"),
).assign_coords(height=(("y", "x"), np.ones((6, 10))))


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize(
    ("cube", "settings"),
    [
        (CUBE, {}),
        (CUBE.transpose("band", ...), {"feature_dim": "band"}),
        (CUBE.to_dataset("band"), {}),
        (CUBE.to_dataset(name="v").assign(w=CUBE[0]), {"array": "v"}),
    ],
)
def test_the_labels_of_a_cube_have_its_coordinates(cube, settings, lazy):
    weights = xr.DataArray(np.arange(1.0, 7), {"y": CUBE.y})
    plain = KMeans(3).fit(ROWS, sample_weight=np.tile(np.repeat(weights.values, 10), 2))
    points = open_points(cube.chunk(y=4, x=3) if lazy else cube, weights=weights, **settings)
    model = KMeans(3).fit(points)
    expected = CUBE.isel(band=0, drop=True).copy(data=plain.labels_.reshape(2, 6, 10))
    for labels in (model.labels_, model.predict(points)):
        assert (labels.chunks is not None) == lazy
        xr.testing.assert_identical(labels.compute(), expected)
    assert model.transform(points).shape == (2, 6, 10, 3)
    np.testing.assert_array_equal(model.predict(CUBE.isel(band=slice(None, None, -1))), expected)


def test_a_cubes_maps_can_be_rows():
    maps = xr.DataArray(ROWS.reshape(120, 2, 3), {"lat": [5, 6]}, ("time", "lat", "lon")).copy()
    maps[:, 0, 1] = np.nan
    points = open_points(maps, feature_dim=["lat", "lon"], missing="skip")
    model, plain = KMeans(3).fit(points), KMeans(3).fit(np.delete(ROWS, 1, axis=1))
    assert bits_of(model) == bits_of(plain)
    centres = points.as_maps(model.cluster_centers_)
    np.testing.assert_array_equal(centres.sel(lat=6), plain.cluster_centers_[:, 2:])
    assert np.isnan(centres[:, 0, 1]).all()


@pytest.mark.parametrize(
    "form", [np.asarray, da.from_array, pd.DataFrame, lambda rows: xr.DataArray(rows[None])]
)
def test_nodata_means_missing(form):
    rows = (4 * ROWS).astype("i2")
    rows[5, 2] = -9999
    labels = np.ravel(KMeans(3).fit(open_points(form(rows), nodata=-9999)).labels_)
    np.testing.assert_array_equal(
        labels, KMeans(3, missing="skip").fit_predict(np.where(rows == -9999, np.nan, rows))
    )


@pytest.mark.filterwarnings("ignore")
def test_an_anndata_gives_x_or_the_array_that_is_named():
    counts = documents(120)
    cells = anndata.AnnData(counts, {"kind": list("abc") * 40}, obsm={"X_pca": ROWS})
    model = KMeans(3).fit(cells)
    assert bits_of(model) == bits_of(KMeans(3).fit(counts))
    np.testing.assert_array_equal(model.predict(cells[:, ::-1]), model.labels_)
    points = open_points(cells, array="obsm/X_pca", reference="kind")
    assert bits_of(model.fit(points)) == bits_of(KMeans(3).fit(ROWS))
    assert abs(evaluate(model, points)["scores"]["ari"]) < 0.1


@pytest.mark.parametrize(
    "make", [pd.DataFrame, pl.DataFrame, lambda c: dd.from_pandas(pd.DataFrame(c), 2)]
)
def test_short_lists_do_not_displace_a_frames_numbers(make):
    frame = make({"a": ROWS[:, 0], "b": ROWS[:, 1], "tags": [[1, i] for i in range(120)]})
    with pytest.raises(DataError, match=r"'tags'.*`columns`"):
        open_points(frame)
    assert open_points(frame, columns=["tags"]).feature_names is None


def test_what_pandas_keeps_beside_its_numbers():
    frame, expected = pd.DataFrame(ROWS).add_prefix("x"), bits_of(KMeans(3).fit(ROWS))
    table = pa.table(frame.set_axis(np.arange(120) ** 2))
    for X in (table, pl.from_arrow(table)):
        assert bits_of(KMeans(3).fit(X)) == expected
    # Sparse rows have a search of their own, and match dense ones from the same initial centres.
    sparse, given = frame.astype(pd.SparseDtype(float, 0)), KMeans(3, init=ROWS[:3])
    assert bits_of(given.fit(sparse)) == bits_of(given.fit(ROWS))
    assert bits_of(KMeans(3).fit(sparse)) == bits_of(KMeans(3).fit(scipy.sparse.csr_array(ROWS)))
    with pytest.raises(DataError, match="column 'day'"):
        KMeans(3).fit(frame.assign(day=pd.Timestamp("2026")))


@pytest.mark.parametrize("lazy", [False, True])
def test_a_matrix_of_xarrays_may_declare_nodata_too(lazy):
    X = xr.DataArray(np.vstack([ROWS, np.full(6, -9999)]), attrs={"_FillValue": -9999})
    assert np.asarray(KMeans(3).fit_predict(X.chunk(50) if lazy else X))[-1] == -1


@pytest.mark.filterwarnings("ignore")
def test_repeated_names_of_variables_still_match_by_name():
    def cells(rows, names):
        return anndata.AnnData(rows, var=pd.DataFrame(index=list(names)))

    model = KMeans(3).fit(cells(ROWS, "abbcde"))
    np.testing.assert_array_equal(
        model.predict(cells(ROWS[:, [5, 1, 2, 3, 4, 0]], "ebbcda")), model.labels_
    )


@pytest.mark.parametrize("gap", [None, np.nan, pd.NA])
def test_a_known_label_that_is_missing_is_no_class(gap):
    rows, known = np.repeat([[0.0], [9]], 6, axis=0), np.repeat(np.array(["a", "b"], object), 6)
    known[::3] = gap
    points = open_points(rows, reference=pd.Series(known, dtype=object))
    assert evaluate(KMeans(2).fit(rows), points)["scores"]["ari"] == 1


@pytest.fixture(scope="module")
def twelve_files(tmp_path_factory):
    """Dask reads several of them as one partition once few of their columns are selected."""
    folder = tmp_path_factory.mktemp("files")
    table = pd.DataFrame(ROWS, columns=list("abcdef")).assign(w=np.arange(120) % 3 + 1.0)
    table = table.assign(kind=[f"k{i // 25}" for i in range(120)], v=ROWS.tolist(), n=range(120))
    for start in range(0, 120, 10):
        table[start : start + 10].to_parquet(folder / f"{start:03}.parquet")
    with dask.config.set({"dataframe.convert-string": False}):
        return dd.read_parquet(folder), table


@pytest.mark.parametrize(
    ("select", "prepare"),
    [
        (lambda frame: frame[["a", "b"]], None),
        (lambda frame: frame[["v"]], None),
        (lambda frame: frame["v"], None),
        (lambda frame: frame[["a", "kind"]], Prepare(one_hot=["kind"])),
    ],
)
@pytest.mark.parametrize("skipped", [0, 35])
def test_some_columns_of_many_files_give_the_fit_of_pandas(twelve_files, select, prepare, skipped):
    frames = [frame[frame["n"] >= skipped] if skipped else frame for frame in twelve_files]
    lazy, eager = (
        KMeans(3, prepare=prepare).fit(select(frame), sample_weight=frame["w"]) for frame in frames
    )
    assert bits_of(lazy) == bits_of(eager)
    assert lazy.center_names_.tolist() == eager.center_names_.tolist()


def test_labels_have_the_partitions_of_the_frame(twelve_files):
    frame, table = twelve_files
    labelled = frame.assign(label=KMeans(3).fit_predict(frame[["a", "b"]])).compute()
    assert labelled["label"].tolist() == KMeans(3).fit_predict(table[["a", "b"]]).tolist()


@pytest.fixture(params=[np.asarray, scipy.sparse.csr_matrix])
def backed(request, tmp_path):
    """A backed AnnData, and its twin in memory."""
    with pd.option_context("future.infer_string", False):
        obs = pd.DataFrame({"w": np.ones(120), "kind": list("ab") * 60}, NAMES)
        cells = anndata.AnnData(request.param(ROWS), obs, pd.DataFrame(index=list("abcdef")))
        cells.raw = cells
        cells.write_h5ad(tmp_path / "cells.h5ad")
    opened = anndata.read_h5ad(tmp_path / "cells.h5ad", backed="r")
    yield opened, cells
    opened.file.close()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("array", ["X", "raw/X"])
def test_a_backed_anndata_has_the_callers_weights_ids_and_names(backed, array, tmp_path):
    found = []
    for cells in backed:
        cells.obs["w"] = pd.array(range(120), "Int64")
        cells.obs["kind"] = pd.Categorical(["x", "y", None] * 40)
        cells.obs["count"] = pd.array([2**53 + 1, None] * 60, "Int64")
        cells.obs_names, cells.var_names = [f"cell {i}" for i in range(120)], list("fedcba")
        names = {"weights": "w", "carry": ["kind", "obs/count"], "columns": ["a", "c"]}
        points = open_points(cells, array=array, **names)
        model = KMeans(3).fit(points)
        write_labels(model, points, tmp_path / "labels.zarr", distances=True)
        export_labels(tmp_path / "labels.zarr", out := tmp_path / f"{len(found)}.csv", data=points)
        found.append((bits_of(model), out.read_text()))
    assert found[0] == found[1]
    assert "cell 119" in found[0][1]
    assert str(2**53 + 1) in found[0][1]


def test_columns_pick_the_rows_of_a_transposed_sparse_frame():
    frame = pd.DataFrame([[1.0, 0.0], [0.0, 2.0], [3.0, 5.0]], index=["a", "b", "c"])
    frame = frame.astype(pd.SparseDtype(float, 0))
    points = open_points(frame, feature_dim=0, columns=["c", "a"])
    assert KMeans(1).fit(points).cluster_centers_.tolist() == [[4.0, 0.5]]
