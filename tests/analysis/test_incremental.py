"""`output.incremental` reads only new files, and gives what a full run gives."""

import shutil

import numpy as np
import pandas as pd
import pytest

from kmeans_dask import KernelKMeans, KMeans, Prepare, evaluate, open_incrementally
from kmeans_dask.analysis import incremental, scores
from kmeans_dask.engine.memory import MemoryEstimate
from kmeans_dask.engine.reductions import ChunkReduction
from support import blobs, customers, refusal, run, store, write_job

CHECKS = {"checks": {"drift": {"max": 9}, "feature_drift": {"max": 9}}}


def write_day(folder, day, ending="parquet", n_rows=400, seed=None):
    table = customers(n_rows, day if seed is None else seed)
    table["id"] = [f"{day}-{i}" for i in range(n_rows)]
    table["w"], table["known"] = 1.0 + np.arange(n_rows) % (day + 2), np.arange(n_rows) % 3
    (folder / "days").mkdir(exist_ok=True)
    getattr(table, f"to_{ending}")(folder / f"days/{day}.{ending}", index=False)


def jobs(folder, model, **sections):
    """An incremental one, and the same without."""
    model.save(folder / "model.zarr")
    saved, output = {"path": "model.zarr", "n_clusters": None}, sections.pop("output", {})
    return [
        write_job(folder, "days", name=name, model=saved, output=output | own, **sections)
        for name, own in (("some", {"incremental": True, "keep_last": 1}), ("all", {}))
    ]


def rows_read(done):
    return round(done.read("manifest.json")["reads"]["input_reads"] * done.summary["n_rows"], -2)


def assert_as_a_full_run(done, full, estimated=()):
    assert np.array_equal(done.labels, full.labels)
    ours, theirs = done.read("metrics.json"), full.read("metrics.json")
    for name, tolerance in dict(estimated).items():
        assert ours["scores"].pop(name) == pytest.approx(theirs["scores"].pop(name), rel=tolerance)
    assert ours == theirs
    for export in full.folder.glob("labels.[cp]*"):
        read = pd.read_csv if export.suffix == ".csv" else pd.read_parquet
        pd.testing.assert_frame_equal(read(done.folder / export.name), read(export))


@pytest.mark.filterwarnings("ignore:The data falls into")
@pytest.mark.parametrize(("ending", "kind"), [("parquet", KMeans), ("csv", KernelKMeans)])
def test_new_changed_and_lost_files(ending, kind, tmp_path):
    model = kind(3, prepare=Prepare("median", ["spend"], ["region"]), scale="standard")
    some, every = jobs(
        tmp_path,
        model.fit(customers(300, 99)),
        input={"id_column": "id", "weights": "w"},
        evaluate=CHECKS | {"reference": "known"},
        output={"export": ending, "carry": ["region"], "n_nearest": 2, "report": True},
    )
    for day in (0, 2, 3):
        write_day(tmp_path, day, ending)
    write_day(tmp_path, 4, ending, n_rows=0)
    assert rows_read(run(some)) == 1200
    write_day(tmp_path, 1, ending)
    write_day(tmp_path, 2, ending, n_rows=200, seed=7)
    (tmp_path / f"days/0.{ending}").unlink()
    done = run(some)
    assert rows_read(done) == 600
    assert len(list(tmp_path.glob("runs/some/2*"))) == 1
    assert len(list(tmp_path.glob("runs/some/labelled/*"))) == 3
    shutil.rmtree(tmp_path / "runs/some/labelled")
    assert_as_a_full_run(done, run(every))


def test_past_the_rows_that_are_kept_one_score_is_an_estimate(tmp_path, monkeypatch):
    monkeypatch.setattr(incremental, "_MOST_ROWS", 0)
    rows, _ = blobs(60_000, 3, spread=3)
    rows[:6000] = np.nan
    some, every = jobs(tmp_path, KMeans(5).fit(rows[-2000:]), input={"missing": "skip"})
    (tmp_path / "days").mkdir()
    for day, own in enumerate(np.split(rows.astype("f4"), 10)):
        np.save(tmp_path / f"days/{day}.npy", own)
        done = run(some) if day in (1, 8, 9) else None
    assert rows_read(done) == 6000
    assert_as_a_full_run(done, run(every), {"davies_bouldin": 1e-3, "calinski_harabasz": 1e-12})

    for day in range(9):  # The last file alone has kept too few rows for the silhouette.
        (tmp_path / f"days/{day}.npy").unlink()
    assert_as_a_full_run(run(some), run(every))


def test_another_model_or_a_damaged_cache_is_labelled_afresh(tmp_path):
    table = customers(300).dropna().drop(columns="region")
    some, every = jobs(tmp_path, KMeans(3).fit(table), input={"missing": "skip"})
    for day in range(3):
        write_day(tmp_path, day)
    run(some)
    KMeans(4).fit(table).save(tmp_path / "model.zarr")
    assert rows_read(run(some)) == 1200
    first, second, _ = tmp_path.glob("runs/some/labelled/*")
    (first / "record.npz").write_bytes((first / "record.npz").read_bytes()[:-99])
    (second / "results.parquet").write_bytes(b"")
    done = run(some, "--force")
    assert rows_read(done) == 800
    assert_as_a_full_run(done, run(every))


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("curate.sample.n_rows=1", "curate compares rows across files"),
        ("input.path=x.zarr", "needs a table or .npy files"),
        ("input.weights=./w.npy", "must be a column of the files"),
        ("evaluate.checks.drift.max=1", "medians"),
        ("model={path: null, n_clusters: 2}", "needs model.path"),
    ],
)
def test_what_needs_every_row_is_refused(setting, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_day(tmp_path, 0)
    store(tmp_path / "x.zarr", np.eye(2))
    np.save(tmp_path / "w.npy", np.ones(400))
    some, _ = jobs(tmp_path, KMeans.from_centers(np.eye(2), "manhattan"))
    assert words in refusal("run", some, "--set", setting, code=2)


def test_without_names_in_the_model_the_first_files_columns_hold_for_all(tmp_path):
    table = pd.DataFrame(blobs(200, 2)[0], columns=["a", "b"])
    some, every = jobs(tmp_path, KMeans(3).fit(table.to_numpy()))
    (tmp_path / "days").mkdir()
    table[["b", "a"]].to_parquet(tmp_path / "days/2.parquet")
    run(some)
    table.to_parquet(tmp_path / "days/1.parquet")
    assert_as_a_full_run(run(some), run(every))
    table.rename(columns={"a": "q"}).to_parquet(tmp_path / "days/3.parquet")
    assert "3.parquet has no column 'a'" in refusal("run", some, code=3)


def test_a_first_file_of_one_line_must_be_a_header(tmp_path):
    table = pd.DataFrame(blobs(200, 2)[0], columns=["a", "b"])
    some, _ = jobs(tmp_path, KMeans(3).fit(table.to_numpy()))
    (tmp_path / "days").mkdir()
    table.to_csv(tmp_path / "days/2.csv", index=False)
    (tmp_path / "days/1.csv").write_text("a,b\n")
    assert len(run(some).labels) == 200
    (tmp_path / "days/1.csv").write_text("<Error>AccessDenied</Error>")
    assert "1.csv" in refusal("run", some, code=3)


def test_the_points_give_the_models_score(tmp_path):
    rows = blobs(400)[0]
    model = KMeans(3, scale="standard").fit(rows)
    for day, own in enumerate(np.split(rows, 2)):
        np.save(tmp_path / f"{day}.npy", own)
    points = open_incrementally(model, tmp_path / "*.npy", tmp_path / "cache")
    assert model.score(points) == model.score(rows)


def test_a_new_score_needs_no_change_to_incremental_runs(tmp_path, monkeypatch):
    class LargestValue(scores.Statistic, ChunkReduction):
        def compute(self, chunk, workspace):
            return chunk.rows.max()

        def merge(self, a, b):
            return max(a, b)

        def finish(self, partial):
            return {"largest": float(partial)}

        def estimate_memory(self, workload):
            return MemoryEstimate(0)

    rows = blobs(400)[0]
    model, arguments = KMeans(3).fit(rows), (tmp_path / "*.npy", tmp_path / "cache")
    for day, own in enumerate(np.split(rows, 2)):
        np.save(tmp_path / f"{day}.npy", own)
    open_incrementally(model, *arguments)
    monkeypatch.setattr(scores, "SCORES", [*scores.SCORES, LargestValue])
    for n_read in (2, 0):  # The cache lacks the new score at first.
        points = open_incrementally(model, *arguments)
        assert points.n_files_read == n_read
        assert evaluate(model, points)["scores"]["largest"] == rows.max()
