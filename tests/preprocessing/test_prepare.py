"""`Prepare`, against scikit-learn's steps, and on every kind of table."""

import pickle

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
from sklearn import decomposition, impute, preprocessing

import kmeans_dask as kd
from kmeans_dask import KMeans, Prepare
from kmeans_dask.engine.row_results import map_rows
from kmeans_dask.errors import DataError, DataWarning, SettingError
from kmeans_dask.estimators.base import model_of
from kmeans_dask.estimators.opening import open_like_fit
from kmeans_dask.model.assigners import TransformedRows
from kmeans_dask.solvers import statistics
from support import STREAMED, CountingStore, bits_of, customers

EVERY_STEP = Prepare("median", ["spend"], ["region"], {"spend": 2, "region": 0.5}, pca=4)
NUMBERS = ["spend", "visits", "age"]


def features_of(model, X):
    fitted = model_of(model)
    return np.asarray(
        map_rows(open_like_fit(model, X), fitted.transforms, TransformedRows(fitted.width))
    )


def by_scikit_learn(table, prepare, scale):
    numbers = impute.SimpleImputer(strategy=prepare.impute).fit_transform(table[NUMBERS])
    numbers[:, 0] = np.log1p(numbers[:, 0])
    regions = table[["region"]].astype(object)
    rows = np.hstack([numbers, preprocessing.OneHotEncoder().fit_transform(regions).toarray()])
    scaler = {"standard": preprocessing.StandardScaler, "robust": preprocessing.RobustScaler}
    rows = rows if scale == "none" else scaler[scale]().fit_transform(rows)
    rows *= [2, 1, 1] + [0.5] * (rows.shape[1] - 3)
    return decomposition.PCA(prepare.pca).fit_transform(rows) if prepare.pca else rows


@pytest.mark.parametrize("pca", [None, 3])
@pytest.mark.parametrize("scale", ["none", "standard", "robust"])
@pytest.mark.parametrize("strategy", ["mean", "median"])
def test_the_steps_agree_with_scikit_learn(strategy, scale, pca):
    prepare = Prepare(strategy, ["spend"], ["region"], {"spend": 2, "region": 0.5}, pca)
    for seed, n_rows in enumerate([21, 402, 3003]):
        table = customers(n_rows, seed, gaps=0.15 * (seed + 1))
        model = KMeans(3, prepare=prepare, scale=scale).fit(table)
        wanted = by_scikit_learn(table, prepare, scale)
        np.testing.assert_allclose(features_of(model, table), wanted, atol=1e-8)


def test_weights_count_in_the_components_and_an_offset_costs_nothing():
    rng = np.random.default_rng(0)
    rows, weights = rng.normal(size=(300, 4)) * [1, 5, 3, 0.1] + 1e9, rng.integers(1, 40, 300)
    model = KMeans(2, prepare=Prepare(pca=2)).fit(rows, sample_weight=weights)
    wanted = decomposition.PCA(2).fit(np.repeat(rows - 1e9, weights, axis=0)).transform(rows - 1e9)
    np.testing.assert_allclose(features_of(model, rows), wanted, atol=1e-5)


@pytest.mark.parametrize("reach", [4, 0.1])
def test_quartiles_are_exact_however_little_is_held_and_when_brackets_miss(reach, monkeypatch):
    monkeypatch.setattr(statistics, "_room", lambda view: 0)
    monkeypatch.setattr(statistics, "_REACH", reach)
    rng, n = np.random.default_rng(1), 60_001
    ties, sorted_ = rng.integers(3, size=n), np.sort(rng.random(n)) + 1.7e9
    rows = np.column_stack([ties, sorted_, rng.standard_cauchy(n), rng.poisson(300, n)])
    rows[rng.random(rows.shape) < 0.3] = np.nan
    model = KMeans(2, prepare=Prepare("median"), scale="robust", max_iter=1).fit(rows)
    encoding, scaling = model_of(model).transforms
    assert encoding.fills.tolist() == np.nanmedian(rows, axis=0).tolist()
    lower, upper = np.percentile(np.where(np.isnan(rows), encoding.fills, rows), [25, 75], axis=0)
    np.testing.assert_allclose(scaling.scale, np.where(upper > lower, upper - lower, 1), 1e-12)


def test_every_kind_of_table_gives_the_same_bits(tmp_path):
    table = customers(2500)
    table.to_csv(tmp_path / "t.csv", index=False)
    table.to_parquet(tmp_path / "t.parquet", row_group_size=700)
    sources = [
        table.astype({"region": "category"}),
        table.astype({"region": object}),
        pl.from_pandas(table),
        pa.table(table),
        dd.from_pandas(table, npartitions=3),
        tmp_path / "t.csv",
        tmp_path / "t.parquet",
        kd.open_points(table, categories=["region"], chunk_rows=97),
    ]
    wanted = KMeans(3, prepare=EVERY_STEP, scale="robust").fit(table)
    for X in sources:
        model = KMeans(3, prepare=EVERY_STEP, scale="robust").fit(X)
        assert bits_of(model) == bits_of(wanted)
        assert model.center_names_.tolist() == wanted.center_names_.tolist()
        assert np.array_equal(np.asarray(wanted.predict(X)), wanted.labels_)
    assert table.equals(customers(2500))


@pytest.mark.parametrize(
    "kind", [KMeans, kd.MiniBatchKMeans, kd.HierarchicalKMeans, kd.BalancedKMeans, kd.KernelKMeans]
)
def test_a_saved_model_prepares_raw_rows_in_another_order(kind, tmp_path):
    table = customers(400)
    model = kind(3, prepare=EVERY_STEP, scale="robust").fit(table)
    model.save(tmp_path / "m.zarr")
    assert b"features.prepare" not in pickle.dumps(model)
    for opened in (kd.load_model(tmp_path / "m.zarr"), pickle.loads(pickle.dumps(model))):
        assert opened.prepare == EVERY_STEP
        assert np.array_equal(opened.predict(table[table.columns[::-1]]), model.labels_)
    clusters = kd.evaluate(model, table)["clusters"]
    filled = table[NUMBERS].fillna(table[NUMBERS].median())
    wanted = filled.join(pd.get_dummies(table.region, dummy_na=True)).groupby(model.labels_).mean()
    np.testing.assert_allclose([c["mean"] for c in clusters], wanted, atol=1e-9)
    assert kd.measure_drift(model, table)["largest_share_change"] == 0
    assert kd.scene_of(model, table).means.shape == (3, 7)


def test_centres_are_in_the_users_units_with_each_categorys_share():
    table = pd.DataFrame({"spend": [0, 3, 999, 999], "tier": ["b", "a", "NA", None]})
    model = KMeans(2, prepare=Prepare("mean", ["spend"], ["tier"])).fit(table)
    names = ["spend", "tier=NA", "tier=a", "tier=b", "tier=(missing)"]
    assert model.center_names_.tolist() == names
    centres = sorted(model.cluster_centers_.tolist())
    np.testing.assert_allclose(centres, [[1, 0, 0.5, 0.5, 0], [999, 0.5, 0, 0, 0.5]])
    unseen = pd.DataFrame({"spend": [0.0], "tier": ["new"]})
    assert features_of(model, unseen).tolist() == [[0, 0, 0, 0, 0]]


def test_a_number_is_the_same_category_as_text_but_a_code_is_not():
    model = KMeans(1, prepare=Prepare(one_hot="a")).fit(pd.DataFrame({"a": [10, 2, 1]}))
    assert model.center_names_.tolist() == ["a=1", "a=2", "a=10"]
    texts = pd.DataFrame({"a": [" 1", "2.0", "01"]})
    assert features_of(model, texts).tolist() == [[1, 0, 0], [0, 1, 0], [0, 0, 0]]
    assert features_of(model, np.array([[10]])).tolist() == [[0, 0, 1]]


@pytest.mark.parametrize(
    "values",
    [
        pd.to_datetime(["2024-01-01", "2024-02-01"]).as_unit("us"),
        pd.to_datetime(["2024-01-01 10:30:00.5", "2024-01-01 00:00:00.0"]).tz_localize(
            "Asia/Tokyo"
        ),
        pd.period_range("2024-01", periods=2, freq="M"),
        pd.to_timedelta([1, 2], "D"),
        pd.cut([1, 9], [0, 5, 10]),
        [1e10, 1e-5],
        [1e22, 2**0.5],
        [True, False],
    ],
)
def test_a_category_is_the_same_in_a_frame_and_in_its_text(values, tmp_path):
    table = pd.DataFrame({"t": values, "x": [0.5, 0.5]})
    table.to_csv(tmp_path / "t.csv", index=False)
    model = KMeans(2, prepare=Prepare(one_hot="t")).fit(table)
    assert features_of(model, tmp_path / "t.csv").tolist() == features_of(model, table).tolist()


def test_drift_under_pca_is_in_the_columns_own_deviations():
    nights = customers(3000, 1), customers(3000, 2)
    prepare = Prepare("median", ["spend"], ["region"], pca=2)
    first, second = (KMeans(3, prepare=prepare, scale="robust").fit(rows) for rows in nights)
    assert kd.match_clusters(second, first, nights[1])["largest_move"] < 0.2
    assert kd.measure_drift(first, nights[1])["largest_move"] < 0.2


def test_fits_with_and_without_names_are_compared_by_place():
    table = customers(50, gaps=0)[NUMBERS]
    named, plain = KMeans(2).fit(table), KMeans(2).fit(table.to_numpy())
    assert kd.compare_fits(plain, named)["feature_drift"] == 0
    assert kd.compare_fits(named, plain)["feature_drift"] == 0
    with pytest.raises(DataError, match="other features"):
        kd.compare_fits(named, KMeans(2).fit(table.add_prefix("x")))


def test_a_rare_category_that_comes_and_goes_is_no_drift():
    nights = customers(5000, 1, gaps=0), customers(5000, 2, gaps=0)
    nights[0].loc[:0, "region"] = nights[1].loc[:8, "region"] = "abroad"
    model = KMeans(3, prepare=Prepare(one_hot="region")).fit(nights[0])
    assert kd.measure_input_drift(model, nights[1])["feature_drift"] < 0.1


def test_a_negative_value_under_log_is_mirrored_with_a_warning():
    with pytest.warns(DataWarning, match="Column 0 has negative values, down to -3"):
        model = KMeans(2, prepare=Prepare(log=[0])).fit([[-3.0], [3.0]])
    np.testing.assert_allclose(features_of(model, [[-3.0], [3.0]]).ravel(), np.log([1 / 4, 4]))
    np.testing.assert_allclose(sorted(model.cluster_centers_.ravel()), [-3, 3])


def test_a_row_of_gaps_alone_is_skipped_if_rows_may_be():
    rows = np.array([[1, 2], [np.nan, 4], [np.nan, np.nan]])
    assert KMeans(1, prepare=Prepare("mean")).fit(rows).labels_.tolist() == [0, 0, 0]
    skipping = KMeans(1, prepare=Prepare("mean"), missing="skip")
    assert skipping.fit(rows).labels_.tolist() == [0, 0, -1]


def test_every_step_together_takes_two_more_reads():
    table = customers(400_000)
    rows = table.assign(region=table.region.factorize()[0]).to_numpy()

    def reads(rows, **settings):
        store = CountingStore(rows, 50_000)
        with dask.config.set(STREAMED), kd.open_points(store.array, keep_gaps=bool(settings)) as X:
            kd.evaluate(KMeans(3, max_iter=1, **settings).fit(X), X)
        return store.reads

    plain = reads(np.nan_to_num(rows))
    for scale in ("standard", "robust"):
        assert reads(rows, prepare=Prepare("median", [0], [3], {0: 2}, 4), scale=scale) <= plain + 2


@pytest.mark.parametrize(
    ("settings", "X", "words"),
    [
        ({"log": ["spnd"]}, customers(9)[NUMBERS], "log has the column 'spnd'.*'spend'"),
        ({"one_hot": [2]}, np.eye(2), "numbered from 0 to 1"),
        ({"log": [0], "one_hot": [0]}, np.eye(2), "both log and one_hot"),
        ({"one_hot": [0]}, np.arange(3000.0)[:, None], "Column 0 of X has more than 500"),
        ({"one_hot": ["a"]}, pd.DataFrame({"a": [[1], [2]]}), "column 'a'.*no categories"),
        ({"one_hot": ["a"]}, pd.DataFrame({"a": ["x", None]}), "row 1, column 'a'.*`impute`"),
        ({"impute": "mean"}, [[1, np.nan], [2, np.nan]], "Column 1 of X has only missing values"),
        ({"impute": "mean"}, [[1, np.nan], [np.inf, 2]], "infinity at row 1"),
        ({"impute": "mode"}, np.eye(2), "impute must be"),
        ({"pca": 3}, np.eye(2), "pca=3 asks for more components than the 2"),
        ({"pca": 4, "one_hot": [0]}, np.eye(2), "pca=4 asks for more components than the 3"),
        ({"column_weights": {0: 0}}, np.eye(2), "above zero"),
        ({"pca": 1}, scipy.sparse.eye_array(3).tocsr(), "Prepare cannot work on sparse rows"),
    ],
)
def test_what_cannot_be_prepared_is_named(settings, X, words):
    with pytest.raises((SettingError, DataError), match=words):
        KMeans(1, prepare=Prepare(**settings)).fit(X)


def test_a_name_comes_before_a_number():
    bands = pd.DataFrame({"1": [3.0, 0], "2": [3.0, 0]})
    model = KMeans(1, prepare=Prepare(column_weights={1: 2})).fit(bands)
    assert features_of(model, bands)[0].tolist() == [6, 3]


def test_codes_are_never_clustered_as_numbers():
    with pytest.raises(SettingError, match=r"categories.*region"):
        KMeans(2, missing="skip").fit(kd.open_points(customers(30), categories=["region"]))
