"""A model as SQL and as ONNX gives the labels of `predict`, in real databases and runtimes."""

import glob
import os
import shutil
import subprocess
import tempfile

import duckdb
import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
import sqlglot

from kmeans_dask import (
    BalancedKMeans,
    HierarchicalKMeans,
    KernelKMeans,
    KMeans,
    Prepare,
    match_clusters,
    open_points,
)
from kmeans_dask.errors import SettingError
from support import blobs, cli, customers, run, store, write_job

ALL = {"impute": "median", "log": ["spend"], "one_hot": ["region"]}
MODELS = {
    "prepared": KMeans(5, scale="standard", prepare=Prepare(**ALL, column_weights={"age": 0.3})),
    "pca": KMeans(4, scale="robust", prepare=Prepare(**ALL | {"impute": "mean"}, pca=3)),
    "skipping": KMeans(4, scale="standard", missing="skip", prepare=Prepare(one_hot=["region"])),
    "cosine": KMeans(4, metric="cosine", scale="standard", prepare=Prepare(**ALL)),
    "manhattan": KMeans(4, metric="manhattan", scale="standard", prepare=Prepare(**ALL)),
    "mahalanobis": KMeans(3, metric="mahalanobis", prepare=Prepare(**ALL)),
    "balanced": BalancedKMeans(7, scale="standard", prepare=Prepare(**ALL)),
    "balanced cosine": BalancedKMeans(4, metric="cosine", scale="standard", prepare=Prepare(**ALL)),
    "one cluster": KMeans(1, prepare=Prepare(**ALL)),
}


def in_duckdb(model, table, **options):
    with duckdb.connect() as database:
        database.register("my events", table)
        found = database.sql(model.to_sql("my events", **options)).df()
    assert list(found) == [*table, "label", "distance"]
    return found["label"], found["distance"]


def in_onnx(model, table):
    exported = model.to_onnx()
    onnx.checker.check_model(exported, full_check=True)
    session = onnxruntime.InferenceSession(exported.SerializeToString())
    inputs = {
        given.name: table[[given.name]].astype("string").fillna("").to_numpy(object)
        if "string" in given.type
        else (table if given.name == "X" else table[[given.name]]).to_numpy(float)
        for given in session.get_inputs()
    }
    return session.run(None, inputs)


@pytest.fixture(scope="module")
def in_postgres():
    """A real server, which listens only on a socket in its own folder."""
    debians = glob.glob("/usr/lib/postgresql/*/bin")  # noqa: PTH207
    path, user = ":".join([*debians, os.environ["PATH"]]), os.getuid() == 0 and "nobody"
    if not shutil.which("initdb", path=path):
        pytest.skip("PostgreSQL is not installed")
    with tempfile.TemporaryDirectory() as folder:
        if user:  # PostgreSQL refuses to run as root.
            shutil.chown(folder, user)

        def call(program, *words, **options):
            options |= {"user": user or None, "cwd": folder, "text": True, "check": True}
            return subprocess.run([shutil.which(program, path=path), *words], **options).stdout

        def label(model, table, **options):
            kinds = {"f": "float8", "i": "bigint", "b": "boolean"}
            names = (name.replace('"', '""') for name in table)
            columns = map(
                '"{}" {}'.format, names, (kinds.get(t.kind, "text") for t in table.dtypes)
            )
            script = (
                f'CREATE TEMP TABLE "my events" (n serial, {", ".join(columns)});\n'
                f'COPY "my events" FROM STDIN CSV;\n{table.to_csv(header=False)}\\.\n'
                f"SELECT label, COALESCE(distance, 'NaN') FROM "
                f"({model.to_sql('my events', 'postgres', **options)}) AS labelled ORDER BY n"
            )
            words = "-h", folder, "-qAt", "-v", "ON_ERROR_STOP=1", "postgres"
            rows = call("psql", *words, input=script, stdout=subprocess.PIPE)
            return np.loadtxt(rows.splitlines(), delimiter="|", unpack=True)

        call("initdb", "-D", "data", "-E", "UTF8", "--no-sync", stdout=subprocess.DEVNULL)
        call("pg_ctl", "start", "-sD", "data", "-l", "log", "-o", f"-h '' -k {folder}")
        yield label
        call("pg_ctl", "stop", "-sD", "data", "-m", "immediate")


@pytest.fixture(params=["duckdb", "postgres", "onnx"])
def elsewhere(request):
    if request.param == "postgres":
        return request.getfixturevalue("in_postgres")
    return {"duckdb": in_duckdb, "onnx": in_onnx}[request.param]


def assert_same(model, table, found, opened=None):
    labels = np.asarray(model.predict(table if opened is None else opened))
    distances = np.asarray(model.transform(table if opened is None else opened))
    assert np.asarray(found[0]).tolist() == labels.tolist()
    np.testing.assert_allclose(found[1], distances[np.arange(len(labels)), labels], atol=1e-12)


@pytest.mark.parametrize("name", MODELS)
def test_every_transform_and_distance(name, elsewhere):
    model, later = MODELS[name].fit(customers(600)), customers(300, seed=1)
    later.loc[:5, ["region", "spend"]] = "new", -20
    assert_same(model, later, elsewhere(model, later))


def test_names_and_categories_stay_text(elsewhere):
    kinds = ["it's", "'); DROP TABLE x; --", "a\\", 'b"{0}', "é", "01", "1", "nan", "(missing)"]
    kinds.append("two\nlines")
    rng = np.random.default_rng(0)
    table = pd.DataFrame({'a"b': rng.random(200), "x {} -- y": rng.choice(kinds, 200)})
    table["select"], table["stars"] = rng.random(200) < 0.5, rng.integers(1, 4, 200).astype(float)
    table["is new"] = rng.random(200) < 0.5
    model = KMeans(12, prepare=Prepare(one_hot=["x {} -- y", "stars", "is new"])).fit(table)
    assert_same(model, table, elsewhere(model, table))


def test_the_markers_of_missing_values_are_kept(elsewhere, tmp_path):
    table = customers(300, gaps=0)
    table.loc[::7, "age"], table.loc[::5, "region"] = -999, "?"
    table.to_parquet(path := tmp_path / "t.parquet")
    opened = open_points(path, nodata=-999, null_values=["?"], categories=["region"])
    model = KMeans(3, scale="standard", prepare=Prepare(**ALL)).fit(opened)
    assert_same(model, table, elsewhere(model, table), path)


def test_ties_go_where_predict_sends_them(elsewhere):
    table = pd.DataFrame({"x0": [0.0, 1, 2, 3, 4, np.nan]})
    assert list(elsewhere(KMeans.from_centers([[2], [0], [4]]), table)[0]) == [1, 0, 0, 0, 2, -1]


def test_a_renumbered_balanced_model_without_names(elsewhere):
    X, _ = blobs(500)
    model = BalancedKMeans(6).fit(X)
    match_clusters(model, KMeans(6, random_state=3).fit(X[::-1]), X)
    table = pd.DataFrame(X).add_prefix("x")
    assert_same(model, table, elsewhere(model, table), X)


def test_a_column_of_vectors_and_the_untested_dialects():
    X, _ = blobs(200)
    model = KMeans(3).fit(X)
    assert_same(model, X, in_duckdb(model, pd.DataFrame({"v": X.tolist()}), columns="v"))
    prepared = MODELS["prepared"].fit(customers(300))
    for dialect in ("snowflake", "bigquery", "databricks"):
        query = sqlglot.parse_one(prepared.to_sql("shop.events", dialect), dialect)
        assert query.named_selects[-2:] == ["label", "distance"]
    assert max(map(len, model.to_sql("events").splitlines())) < 200
    assert '"shop"."a.b" AS' in model.to_sql('shop."a.b"')
    assert '"x; DROP TABLE y" AS' in model.to_sql("x; DROP TABLE y")


def test_what_a_target_cannot_hold_is_refused_by_name():
    X, _ = blobs(300)
    for model in (HierarchicalKMeans(9).fit(X), KernelKMeans(5).fit(X)):
        for export in (model.to_onnx, lambda model=model: model.to_sql("t")):
            with pytest.raises(SettingError, match=type(model).__name__):
                export()
    with pytest.raises(SettingError, match="256 clusters and 384 features is too large for SQL"):
        KMeans.from_centers(np.eye(256, 384)).to_sql("t")
    with pytest.raises(SettingError, match="dialect must be one of"):
        KMeans(2).fit(X).to_sql("t", "oracle")


def test_a_run_has_its_centres_and_the_command_exports_them(tmp_path):
    table = customers(400).rename(columns={"age": "=age", "visits": "label"})
    table.to_parquet(tmp_path / "t.parquet")
    given = {"input": {"columns": list(table)}, "features": ALL | {"scale": "standard"}}
    done = run(write_job(tmp_path, tmp_path / "t.parquet", 3, **given))
    centres = pd.read_parquet(done.folder / "centers.parquet").set_index("label_")
    assert centres.to_numpy().tolist() == done.centres
    for ending in ("csv", "parquet", "npy", "onnx", "sql"):
        flags = ["--table", "table"] * (ending == "sql")
        cli("export", done.folder.parent, tmp_path / f"m.{ending}", *flags)
    assert np.load(tmp_path / "m.npy").tolist() == done.centres
    written = pd.read_csv(tmp_path / "m.csv", index_col=0)
    assert written.to_numpy() == pytest.approx(np.array(done.centres)) and "'=age" in written
    assert onnx.load(tmp_path / "m.onnx").graph.output[0].name == "label_"
    labelled = duckdb.sql((tmp_path / "m.sql").read_text()).fetchall()
    assert [row[-2] for row in labelled] == done.labels.tolist()
    for words, problem in (
        (["m.csv"], "exists"),
        (["n.sql"], "needs --table"),
        (["n.npy", "--table", "t"], "is for a .sql file"),
        (["n.txt"], "should end in"),
    ):
        assert problem in cli("export", done.folder, tmp_path / words[0], *words[1:], code=2).stderr
    assert not list(tmp_path.glob("*n.*"))


def test_wide_centres_are_one_column(tmp_path):
    done = run(write_job(tmp_path, store(tmp_path / "x.zarr", np.eye(4, 5000)), 4))
    centres = pd.read_parquet(done.folder / "centers.parquet")
    assert np.stack(centres["center"])[done.labels].tolist() == np.eye(4, 5000).tolist()


@pytest.mark.parametrize(
    ("marker", "setting"),
    [(-999.0, {"null_values": ["-999"]}), (np.float32(-9999.9), {"nodata": -9999.9}), (np.inf, {})],
)
def test_a_number_that_means_missing_gets_no_label(elsewhere, marker, setting, tmp_path):
    table = pd.DataFrame({"x": np.array([marker, 1, 2, 10, 11], type(marker))})
    table[1:].to_parquet(tmp_path / "t.parquet")
    model = KMeans(2, init=[[0], [9]]).fit(open_points(tmp_path / "t.parquet", **setting))
    assert list(elsewhere(model, table)[0]) == [-1, 0, 0, 1, 1]


@pytest.mark.parametrize(
    "kinds", [np.float32([0.1, 0.2, 0.7]), [1 / 3, 2 / 3, 1], ["a\u3000", "b", "c"]]
)
def test_categories_with_several_spellings(kinds):
    table = pd.DataFrame({"x": 0.0, "c": np.tile(kinds, 3)})
    model = KMeans(3, prepare=Prepare(one_hot=["c"])).fit(table)
    assert_same(model, table, in_duckdb(model, table))
    if not isinstance(kinds[0], str):
        assert_same(model, table, in_onnx(model, table))


def test_times_as_categories_and_names_that_differ_by_case_are_refused():
    table = pd.DataFrame(
        {"x": [1.0, 2], "X": [1.0, 2], "c": ["2020-01-01 01:00", "2020-01-01 02:00"]}
    )
    with pytest.raises(SettingError, match="categories of 'c'"):
        KMeans(2, prepare=Prepare(one_hot=["c"])).fit(table).to_onnx()
    with pytest.raises(SettingError, match="by case"):
        KMeans(2).fit(table[["x", "X"]]).to_sql("t")
