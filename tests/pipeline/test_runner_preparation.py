"""Jobs whose tables have gaps, skew and categories."""

import pickle
import shutil

import numpy as np
import pandas as pd
import pytest
import yaml

from kmeans_dask import load_model, open_points
from kmeans_dask.errors import SettingError
from support import cli, customers, refusal, run, write_job

FEATURES = {
    "impute": "median",
    "log": ["spend"],
    "one_hot": ["region"],
    "scale": "robust",
    "column_weights": {"spend": 2},
    "pca": 4,
}


@pytest.fixture
def table(tmp_path):
    table = customers(900)
    table.insert(0, "customer", [f"C{i}" for i in range(len(table))])
    table.to_csv(tmp_path / "t.csv", index=False)
    return table


def test_a_jobs_model_labels_raw_rows_in_another_order_and_format(table, tmp_path):
    done = run(write_job(tmp_path, "t.csv", 3, features=FEATURES, output={"report": True}))
    table[table.columns[::-1]].to_parquet(tmp_path / "new.parquet")
    cli("predict", done.folder, tmp_path / "new.parquet", tmp_path / "out.csv")
    assert np.array_equal(pd.read_csv(tmp_path / "out.csv").label, done.labels)
    labelling = {"path": str(done.folder), "n_clusters": None}
    again = run(write_job(tmp_path, "new.parquet", name="again", model=labelling))
    assert np.array_equal(again.labels, done.labels)
    assert done.read("manifest.json")["reads"]["input_reads"] == 1
    assert done.read("metrics.json")["centre_names"][3:5] == ["region=east", "region=north"]

    segments = pd.read_csv(done.folder / "clusters.csv").sort_values("spend")
    assert "high spend" in segments.name.iloc[-1] and "region=west" in segments.name.iloc[-1]
    spend = table.spend.fillna(table.spend.median()).groupby(done.labels).mean()
    np.testing.assert_allclose(segments.spend, spend[segments.label])


@pytest.mark.parametrize("kernel", [None, {}])
def test_numbers_hold_on_a_night_with_other_categories(table, tmp_path, kernel):
    features = FEATURES | {"pca": None, "nystroem": kernel}
    job = write_job(tmp_path, "t.csv", 3, features=features, model={"init": "previous"})
    first = run(job)
    table.loc[:5, "region"] = "abroad"
    table.fillna({"region": "west"}).to_csv(tmp_path / "t.csv", index=False)
    second = run(job)
    assert np.mean(first.labels == second.labels) > 0.9
    assert second.read("metrics.json")["drift"]["largest_move"] < 0.3


def test_a_job_that_begins_to_impute_keeps_its_numbers(table, tmp_path):
    features, skip = {"log": ["spend"], "scale": "standard"}, {"missing": "skip"}
    first = run(write_job(tmp_path, "t.csv", 3, features=features, input=skip))
    second = run(write_job(tmp_path, "t.csv", 3, features=features | {"impute": "mean"}))
    assert (second.labels >= 0).all() and (first.labels < 0).any()
    assert np.mean((first.labels == second.labels)[first.labels >= 0]) > 0.9


def test_a_key_in_the_folders_names_is_a_category_and_k_can_be_chosen(table, tmp_path):
    table.to_parquet(tmp_path / "parts", partition_cols=["region"])
    found = run(write_job(tmp_path, "parts", [2, 3], features=FEATURES)).read("metrics.json")
    assert found["centre_names"][-2:] == ["region=west", "region=(missing)"]


def test_a_column_of_ids_is_refused_as_categories(table, tmp_path):
    job = write_job(tmp_path, "t.csv", features={"impute": "mean", "one_hot": ["customer"]})
    assert "Column 'customer'" in refusal("run", job, code=3)


def test_a_category_is_no_formula_in_the_table_of_clusters(tmp_path):
    (tmp_path / "t.csv").write_text("=a,x\n" + "p,1.5\nq,1.5\n" * 3)
    done = run(write_job(tmp_path, "t.csv", features={"one_hot": ["=a"]}))
    assert ",=" not in (text := (done.folder / "clusters.csv").read_text()) and "'=a=p" in text


def test_init_suggests_steps_and_says_why(table, tmp_path):
    text = cli("init", tmp_path / "t.csv").stdout
    assert all(why in text for why in ("missing in spend", "Skewed", "few values: region (3)"))
    text = text.replace("# one_hot", "one_hot")
    wanted = {"impute": "median", "log": ["spend"], "one_hot": ["region"], "scale": "standard"}
    assert yaml.safe_load(text)["features"] == wanted
    (tmp_path / "job.yaml").write_text(text)
    assert (run(tmp_path / "job.yaml").labels >= 0).all()


def test_predict_takes_the_jobs_nodata_and_warns_of_a_column_that_is_lost(table, tmp_path):
    table.fillna({"visits": -9}).to_csv(tmp_path / "t.csv", index=False)
    done = run(write_job(tmp_path, "t.csv", 3, features=FEATURES, input={"nodata": -9}))
    words = "predict", done.folder, tmp_path / "t.csv"
    assert "Warning" not in cli(*words, tmp_path / "out.csv").stderr
    assert np.array_equal(pd.read_csv(tmp_path / "out.csv").label, done.labels)
    table.assign(age=np.nan).to_csv(tmp_path / "t.csv", index=False)
    assert "age varies far less" in cli(*words, tmp_path / "other.csv").stderr


def test_gaps_that_are_filled_in_still_count_as_drift(table, tmp_path):
    checks = {"checks": {"feature_drift": {"max": 1}}}
    job = write_job(tmp_path, "t.csv", 3, features=FEATURES, evaluate=checks)
    run(job)
    table.loc[:400, "age"] = np.nan
    table[table.columns[::-1]].to_csv(tmp_path / "t.csv", index=False)
    assert "The fraction of missing values in age is 4" in refusal("run", job, code=4)


def test_clusters_that_would_share_a_name_are_told_apart(tmp_path):
    (tmp_path / "t.csv").write_text("a,b\n" + "0.5,-15.5\n0.5,20.5\n99.5,-90.5\n99.5,99.5\n" * 3)
    names = pd.read_csv(run(write_job(tmp_path, "t.csv", 4)).folder / "clusters.csv").name
    assert set(names) == {"low a, lower b", "low a, higher b", "high a, low b", "high a, high b"}


def test_init_and_predict_say_how_a_european_table_is_read(tmp_path):
    (table := tmp_path / "t.csv").write_text("a;b\n" + "1,5;2.878,91\n9,5;12,5\n" * 3)
    (job := tmp_path / "job.yaml").write_text(cli("init", table).stdout)
    done = run(job, "--set", "model.n_clusters=2")
    assert sorted(done.centres) == [[1.5, 2878.91], [9.5, 12.5]]
    said = refusal("predict", done.folder, table, tmp_path / "out.csv", code=3)
    assert "The run read its own table with --decimal , --thousands ." in said


def test_an_exported_sample_holds_the_rows_as_they_were(table, tmp_path):
    curate = {"sample": {"n_rows": 60, "export": True}}
    ids = {"id_column": "customer"}
    done = run(write_job(tmp_path, "t.csv", 3, input=ids, features=FEATURES, curate=curate))
    sample = pd.read_parquet(done.folder / "sample.parquet")
    assert sample.label.value_counts().tolist() == [20] * 3
    wanted = table[table.customer.isin(sample.customer)].fillna({"region": ""})
    pd.testing.assert_frame_equal(sample[table.columns], wanted.reset_index(drop=True))


@pytest.mark.parametrize(
    ("cell", "setting"), [("-999", {"nodata": -999}), ("?", {"null_values": ["?"]})]
)
def test_a_model_keeps_what_means_missing(cell, setting, tmp_path):
    (table := tmp_path / "t.csv").write_text(f"x\n0.5\n1.5\n{cell}\n10.5\n11.5\n")
    fitted = run(write_job(tmp_path, table, input=setting | {"missing": "skip"}))
    assert fitted.labels[2] == -1
    shutil.copytree(fitted.folder / "model.zarr", alone := tmp_path / "alone.zarr")
    saved = {"path": str(alone), "n_clusters": None}
    for incremental in (False, True):
        sections = {"input": {"missing": "skip"}, "output": {"incremental": incremental}}
        job = write_job(tmp_path, table, name=f"label-{incremental}", model=saved, **sections)
        np.testing.assert_array_equal(run(job).labels, fitted.labels)
    cli("predict", alone, table, tmp_path / "labels.csv")
    assert pd.read_csv(tmp_path / "labels.csv")["label"].tolist() == fitted.labels.tolist()
    model = pickle.loads(pickle.dumps(load_model(alone)))
    np.testing.assert_array_equal(model.predict(table), fitted.labels)
    assert model.predict([[0.5]]) == fitted.labels[0]
    if "nodata" in setting:
        with pytest.raises(SettingError, match="fitted with nodata=-999"):
            model.predict(open_points(table))
        assert (model.predict(open_points(table, nodata=np.nan)) >= 0).all()
