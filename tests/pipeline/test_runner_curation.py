"""Jobs with `curate` and `output.n_nearest`."""

import json

import duckdb
import numpy as np
import pandas as pd
import pytest
import xarray as xr

from kmeans_dask import KernelKMeans, find_duplicates, load_model
from kmeans_dask.io.exports import kept
from processes import Cluster
from support import blobs, cli, refusal, run, store, write_job

ROWS = blobs(2000)[0].astype("f4")
ROWS[1500:] = ROWS[:500] + 1e-3
ROWS[3, 0] = np.nan
CURATE = {"duplicates": {"threshold": 0.01}, "sample": {"n_rows": 120}}


def curating(folder, data, export="parquet", **settings):
    output = {"export": export, "n_nearest": 3, "report": True}
    settings |= {"missing": "skip"}
    return write_job(folder, data, 6, input=settings, curate=CURATE, output=output)


def test_the_labels_and_the_export_hold_every_result(tmp_path):
    job = curating(tmp_path, store(tmp_path / "x.zarr", ROWS, 300))
    done = run(job)
    model, found = load_model(done.folder / "model.zarr"), xr.open_zarr(done.folder / "labels.zarr")
    table = pd.read_parquet(done.folder / "labels.parquet")
    nearest, distances = model.nearest(ROWS, 3)
    np.testing.assert_array_equal(found["nearest"], nearest)
    np.testing.assert_array_equal(np.stack(table["nearest_distance"][4:]), distances[4:])
    assert table["nearest"][3] is None
    for results in (found, table):
        np.testing.assert_array_equal(results["duplicate_of"], find_duplicates(model, ROWS, 0.01))
    sampled = table[table["sampled"]]
    assert sampled["label"].value_counts().tolist() == [20] * 6
    assert (sampled["duplicate_of"] == -1).all()
    assert done.read("metrics.json")["curation"] == {
        "n_duplicates": 499,
        "n_kept": 1501,
        "n_sampled": 120,
    }
    assert not list(done.folder.glob(".*"))
    with Cluster(tmp_path) as cluster:
        on_cluster = f"compute.scheduler={json.dumps(cluster.address)}"
        assert run(job, "--set", "name=other", "--set", on_cluster).bytes == done.bytes


def test_a_rasters_duplicates_are_numbered_over_the_whole_grid(tmp_path):
    data = store(tmp_path / "x.zarr", ROWS.reshape(40, 50, 4), chunks=(15, 20, 4))
    done = run(curating(tmp_path, data, "csv"))
    table = duckdb.read_csv(str(done.folder / "labels.csv")).df()
    assert table["duplicate_of"][1504:].tolist() == list(range(4, 500))


@pytest.mark.parametrize(
    ("setting", "reason"),
    [
        ("model={branching: 2}", "needs algorithm: hierarchical"),
        ("model={algorithm: hierarchical, size_max: 9}", "needs algorithm: balanced"),
        ("model={algorithm: hierarchical, init: previous}", "finds its own initial"),
        ("model={algorithm: balanced, size_min: 9, size_max: 8}", "above size_max"),
        ("features={nystroem: {}}", "Remove curate.duplicates"),
        ("output.n_nearest=7", "only 6 clusters"),
    ],
)
def test_keys_that_cannot_hold_are_refused_when_the_job_is_read(setting, reason, tmp_path):
    job = write_job(tmp_path, "absent.zarr", 6, curate=CURATE)
    assert reason in refusal("run", job, "--set", setting, code=2)


def test_an_export_with_ids_gives_the_row_numbers_that_duplicates_name(tmp_path):
    pd.DataFrame({"row": [7, 0, 3], "x": [1.5, 9.5, 1.5]}).to_csv(tmp_path / "x.csv", index=False)
    sections = {"input": {"id_column": "row"}, "output": {"export": "csv"}}
    done = run(write_job(tmp_path, "x.csv", curate={"duplicates": {"threshold": 0}}, **sections))
    table = pd.read_csv(done.folder / "labels.csv")
    assert table[["id", "row", "duplicate_of"]].values.tolist() == [
        [7, 0, -1],
        [0, 1, -1],
        [3, 2, 0],
    ]
    assert table["duplicate_of_id"].fillna(-1).tolist() == [-1, -1, 7]
    assert "Duplicates: 1." in (done.folder / "run.log").read_text()


@pytest.mark.parametrize(
    ("setting", "reason"),
    [("output.n_nearest=3", "only 2 clusters"), ("curate.duplicates.threshold=0", "kernel")],
)
def test_a_dry_run_refuses_what_a_saved_model_cannot_give(setting, reason, tmp_path):
    KernelKMeans(2, n_components=30).fit(ROWS[4:300]).save(tmp_path / "model.zarr")
    data = store(tmp_path / "x.zarr", ROWS[4:300])
    job = write_job(tmp_path, data, None, model={"path": "model.zarr"})
    assert reason in refusal("run", job, "--set", setting, "--dry-run", code=2)


def corpus(n, seed=0):
    """Documents whose last quarter copies the first."""
    rng = np.random.default_rng(seed)
    vectors = np.eye(20)[rng.integers(6, size=n)] * 9 + rng.normal(size=(n, 20))
    vectors[-n // 4 :] = vectors[: n // 4] + 1e-4
    return pd.DataFrame(
        {
            "title": [f"=<script>{i}</script>" for i in range(n)],
            "doc": [f"{seed}-{i}" for i in range(n)],
            "embedding": list(vectors.astype("f4")),
            "quality": rng.permutation(n),
            "seen": pd.Timestamp("2026-01-01", tz="UTC"),
        }
    )


def test_a_job_keeps_the_best_copy_leaves_out_a_test_set_and_writes_the_rest(tmp_path, monkeypatch):
    table = corpus(1200)
    (tmp_path / "shards").mkdir()
    table[:700].to_parquet(tmp_path / "shards/a.parquet", row_group_size=300, index=False)
    table[700:].assign(new=1.5).to_parquet(tmp_path / "shards/b.parquet", index=False)
    table[280:320][["embedding"]].set_axis(["vector"], axis=1).to_parquet(tmp_path / "test.parquet")
    curate = CURATE | {"exclude": {"near": "test.parquet", "threshold": 0.01}, "export": True}
    curate["duplicates"] = {"threshold": 0.01, "keep": {"min": "quality"}, "n_probe": 2}
    output = {"export": "parquet", "examples": ["title"], "report": True}
    given = {"id_column": "doc", "columns": ["embedding"]}
    job = write_job(tmp_path, "shards", 6, input=given, curate=curate, output=output)
    done = run(job)
    labels, quality = pd.read_parquet(done.folder / "labels.parquet"), table["quality"].to_numpy()
    first_wins, pairs = quality[:300] < quality[900:], np.c_[0:300, 900:1200]
    winners, losers = np.where(first_wins[:, None], pairs, pairs[:, ::-1]).T
    assert labels["duplicate_of_id"].dropna().to_dict() == dict(
        zip(losers, table["doc"][winners], strict=True)
    )
    assert np.flatnonzero(labels["excluded"]).tolist() == [*range(280, 320), *range(1180, 1200)]
    assert not {"title", "quality", "seen"} & set(labels)
    is_kept = (labels["duplicate_of"] < 0) & ~labels["excluded"]
    assert is_kept[labels["sampled"]].all()
    expected = table.assign(new=np.where(table.index < 700, np.nan, 1.5))[is_kept]
    written = pd.read_parquet(done.folder / "kept.parquet")
    pd.testing.assert_frame_equal(written, expected.reset_index(drop=True), check_dtype=False)

    [row, *_] = done.read("metrics.json")["clusters"][0]["nearest_rows"]
    described = pd.read_csv(done.folder / "clusters.csv").loc[0]
    assert [described["example_1_id"], described["example_1_title"]] == [
        f"0-{row}",
        f"'{table['title'][row]}",
    ]
    page = (done.folder / "report.html").read_text()
    assert f"&lt;script&gt;{row}&lt;" in page and "=<script>" not in page
    assert "0.01 (this run)" in page and "<dt>Excluded<dd>60" in page

    monkeypatch.setattr(kept, "_PART_VALUES", 5000)
    with Cluster(tmp_path) as cluster:
        compute = f"compute.scheduler={json.dumps(cluster.address)}"
        other = run(job, "--set", "name=other", "--set", compute, "--set", "input.chunk_rows=77")
    pd.testing.assert_frame_equal(pd.read_parquet(other.folder / "labels.parquet"), labels)
    assert other.read("metrics.json") == done.read("metrics.json")
    assert len(list((other.folder / "kept.parquet").iterdir())) > 1
    pd.testing.assert_frame_equal(pd.read_parquet(other.folder / "kept.parquet"), written)
    assert run(job).status == "skipped"
    table[:3][["embedding"]].to_parquet(tmp_path / "test.parquet")
    assert run(job).read("metrics.json")["curation"]["n_excluded"] == 6


def test_the_kept_rows_of_a_text_table_and_of_an_array(tmp_path):
    (tmp_path / "t.csv").write_text("zip,x,note\n01,1.5,a\n02,1.5,b\n03,9.25,c\n")
    curate = {"duplicates": {"threshold": 0}, "export": True}
    done = run(write_job(tmp_path, "t.csv", input={"columns": ["x"]}, curate=curate))
    assert pd.read_parquet(done.folder / "kept.parquet").values.tolist() == [
        ["01", 1.5, "a"],
        ["03", 9.25, "c"],
    ]
    np.save(tmp_path / "x.npy", [[1.0, 2], [1, 2], [5, 5]])
    found = pd.read_parquet(
        run(write_job(tmp_path, "x.npy", name="b", curate=curate)).folder / "kept.parquet"
    )
    assert (found["id"].tolist(), np.stack(found["features"]).tolist()) == (
        [0, 2],
        [[1, 2], [5, 5]],
    )
    np.save(tmp_path / "y.npy", [[1.0]])
    job = write_job(tmp_path, "x.npy", curate={"exclude": {"near": "y.npy", "threshold": 0}})
    assert "y.npy has 1 features" in refusal("run", job, code=3)


@pytest.mark.parametrize("name", ["a", "z"])
def test_a_new_shard_leaves_most_of_the_sample_in_place(tmp_path, name):
    (tmp_path / "shards").mkdir()
    corpus(8000).to_parquet(tmp_path / "shards/m.parquet")
    given = {"id_column": "doc", "columns": ["embedding"]}
    curate = CURATE | {"sample": {"n_rows": 1000, "export": True}}
    job = write_job(tmp_path, "shards", 6, input=given, curate=curate)
    first = run(job).folder
    corpus(400, seed=1).to_parquet(tmp_path / f"shards/{name}.parquet")
    later = write_job(
        tmp_path, "shards", None, "later", input=given, curate=curate, model={"path": str(first)}
    )
    before, after = (
        pd.read_parquet(f / "sample.parquet")["doc"] for f in (first, run(later).folder)
    )
    assert 0.9 <= before.isin(after).mean() < 1


def test_keep_and_exclude_read_with_the_inputs_settings(tmp_path):
    (tmp_path / "t.csv").write_text("x;q\n1,5;?\n1,5;1.200\n1,5;999,5\n7,5;1\n9,5;1\n")
    (tmp_path / "test.csv").write_text("x;q\n7,5;0\n")
    given = {"columns": ["x"], "decimal": ",", "thousands": ".", "null_values": ["?"]}
    curate = {"duplicates": {"threshold": 0, "keep": {"min": "q"}}, "export": True}
    curate["exclude"] = {"near": "test.csv", "threshold": 0}
    done = run(write_job(tmp_path, "t.csv", input=given, curate=curate))
    assert pd.read_parquet(done.folder / "kept.parquet").values.tolist() == [
        [1.5, "999,5"],
        [9.5, "1"],
    ]

    arrays = {"a": (("n", "d"), -np.eye(4)), "b": (("n", "d"), np.eye(4)), "q": ("n", np.ones(4))}
    for name, rows in (("x.zarr", slice(4)), ("test.zarr", slice(1, 3))):
        xr.Dataset(arrays).isel(n=rows).to_zarr(tmp_path / name, consolidated=False)
    curate["exclude"]["near"] = "test.zarr"
    job = write_job(tmp_path, "x.zarr", name="b", input={"array": "b"}, curate=curate)
    found = pd.read_parquet(run(job).folder / "kept.parquet")
    assert (list(found), found["id"].tolist()) == (["id", "features"], [0, 3])
    flags = "--dry-run", "--set", f"curate.exclude.near={tmp_path / 'test.csv'}"
    assert refusal("run", job, *flags, code=3)


def test_a_threshold_that_removes_nearly_all_rows_is_a_warning(tmp_path):
    data, curate = store(tmp_path / "x.zarr", blobs(500)[0]), {"duplicates": {"threshold": 0.98}}
    job = write_job(tmp_path, data, 5, model={"metric": "cosine"}, curate=curate)
    assert "and not a similarity" in cli("run", job).stderr


def test_the_table_of_clusters_keeps_negative_ids_and_examples_as_numbers(tmp_path):
    table = pd.DataFrame({"id": -np.arange(1, 21), "x": np.arange(20.0), "debt": -1.5})
    table.to_parquet(tmp_path / "t.parquet")
    sections = {"input": {"id_column": "id", "columns": ["x"]}, "output": {"examples": ["debt"]}}
    found = pd.read_csv(
        run(write_job(tmp_path, "t.parquet", 2, **sections)).folder / "clusters.csv"
    )
    assert found.example_1_id.isin(table.id).all() and (found.example_1_debt == -1.5).all()
