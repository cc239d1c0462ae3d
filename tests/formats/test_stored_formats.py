"""What a release stored still opens. Never write the samples here again: add new ones.

All of them come from the eight-point example. Each `expected.json` holds what models gave for it.
"""

import json
import pickle
import shutil
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import pytest
import xarray as xr

from kmeans_dask import (
    KMeans,
    export_labels,
    load_model,
    load_state,
    measure_input_drift,
    open_points,
)
from kmeans_dask.errors import FormatError
from released_fits import CASES, digest_of
from support import EIGHT, cli, refusal, run

V1 = Path(__file__).with_name("v1")
EXPECTED = json.loads((V1 / "expected.json").read_text())
MODELS = json.loads((V1 / "models/expected.json").read_text())


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(V1, tmp_path / "v1")


def run_in(folder):
    return next(folder.glob("runs/job/2*"))


def replace_in(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


@pytest.mark.parametrize("name", EXPECTED)
def test_a_model_gives_what_it_gave(name):
    model = load_model(V1 / f"{name}.zarr")
    np.testing.assert_allclose(model.transform(EIGHT), EXPECTED[name], atol=1e-12)


@pytest.mark.parametrize("name", MODELS)
def test_every_kind_of_model_opens_whole_and_saves_again(name, tmp_path):
    expected = MODELS[name]
    load_model(V1 / f"models/{name}.zarr").save(tmp_path / "again.zarr")
    for model in map(load_model, (V1 / f"models/{name}.zarr", tmp_path / "again.zarr")):
        assert model.transform(EIGHT).tolist() == expected["transform"]
        for attribute, value in expected["attributes"].items():
            assert np.asarray(getattr(model, attribute)).tolist() == value
        if "predict" in expected:
            assert model.predict(EIGHT).tolist() == expected["predict"]
            assert model.score(EIGHT) == pytest.approx(expected["score"], rel=1e-15)
            assert len(model.history_) == model.n_iter_


@pytest.mark.parametrize("name", CASES)
def test_a_fit_from_given_centres_has_the_released_bits(name):
    assert digest_of(name) == json.loads((V1 / "centres.json").read_text())[name]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("name", ["raster", "table"])
def test_a_released_job_goes_on_with_its_cluster_numbers(copy, name, seed):
    old = xr.open_zarr(run_in(copy / name) / "labels.zarr")["labels"]
    continued = run(copy / name / "job.yaml", "--set", f"seed={seed}")
    xr.testing.assert_identical(xr.open_zarr(continued.folder / "labels.zarr")["labels"], old)
    assert continued.read("metrics.json")["drift"]["changed_share"] == 0


def test_a_converted_table_keeps_its_rows_weights_and_ids(copy):
    table, old = copy / "converted.zarr", run_in(copy / "table")
    points = open_points(table, weights="weight")
    assert points.feature_names == ("spend", "visits")
    inertia = json.loads((old / "metrics.json").read_text())["inertia"]
    assert -load_model(old / "model.zarr").score(points) == pytest.approx(inertia, rel=1e-15)
    export_labels(old / "labels.zarr", copy / "labels.parquet", data=table)
    ours, theirs = (duckdb.read_parquet(f"{folder}/labels.parquet") for folder in (copy, old))
    assert ours.fetchall() == theirs.fetchall()


def test_an_interrupted_run_is_listed_and_its_checkpoint_and_its_job_go_on(copy):
    job = copy / "interrupted/job.yaml"
    assert [entry["status"] for entry in json.loads(cli("runs", job, "--json").stdout)] == [
        "interrupted"
    ]
    states = [load_state(file.read_bytes()) for file in copy.glob("interrupted/**/*.npz")]
    state, seen = max(states, key=lambda state: state.current.iteration), []
    model = KMeans(3, init=state.current.initial).fit(EIGHT, resume=state, callback=seen.append)
    assert [later.current.iteration for later in seen] == [3, 4]
    assert run(job).centres == model.cluster_centers_.tolist()
    assert not list(copy.glob("interrupted/**/*.npz"))


def test_a_mini_batch_model_goes_on_learning():
    model = load_model(V1 / "cosine-minibatch.zarr")
    before = model.n_iter_
    assert model.partial_fit(EIGHT).n_iter_ == before + 1


def test_a_checkpoint_resumes():
    state = load_state((V1 / "checkpoint.npz").read_bytes())
    assert (state.start, state.current.iteration) == (1, 1)
    settings = {"init": "random", "n_init": 2}
    resumed, whole = (KMeans(3, **settings).fit(EIGHT, resume=r) for r in (state, None))
    np.testing.assert_array_equal(resumed.cluster_centers_, whole.cluster_centers_)
    KMeans(3, **settings).fit(EIGHT, resume=state, callback=(seen := []).append)
    assert (seen[0].start, seen[0].current.iteration) == (1, 2)


def test_a_run_folder_is_listed_predicts_and_is_continued(copy):
    job, old = copy / "job.yaml", run_in(copy)
    labels = xr.open_zarr(old / "labels.zarr")["labels"].values
    [listed] = json.loads(cli("runs", job, "--json").stdout)
    assert (listed["status"], listed["latest"], listed["n_rows"]) == ("succeeded", True, 8)
    cli("predict", old.parent, copy / "points.csv", copy / "out.csv")
    assert (copy / "out.csv").read_text().count("\n") == 9
    continued = run(job)
    np.testing.assert_array_equal(continued.labels, labels)
    assert continued.read("metrics.json")["drift"]["largest_move"] == 0
    here = "--set", f"input.path={copy}/points.csv", "--set", f"output.path={copy}/again"
    afresh = run(old / "job.yaml", *here).labels  # With no earlier run to take the numbers from.
    assert len(set(zip(afresh, labels, strict=True))) == len(set(afresh)) == len(set(labels)) == 3


@pytest.mark.parametrize(
    ("file", "old", "code"),
    [
        ("job.yaml", "version: 1", 2),
        ("runs/job/*/manifest.json", '"format": 1', 3),
        ("runs/job/*/model.zarr/zarr.json", r"\"format\": 1", 3),
    ],
)
def test_a_newer_format_asks_for_an_upgrade(copy, file, old, code):
    replace_in(next(copy.glob(file)), old, old.replace("1", "2"))
    assert "Upgrade kmeans-dask" in refusal("run", copy / "job.yaml", code=code)


def test_a_newer_or_damaged_checkpoint_is_named(tmp_path):
    np.savez(tmp_path / "newer.npz", **dict(np.load(V1 / "checkpoint.npz")) | {"format": 2})
    with pytest.raises(FormatError, match="version 2"):
        load_state((tmp_path / "newer.npz").read_bytes())
    with pytest.raises(FormatError, match="damaged"):
        load_state((V1 / "checkpoint.npz").read_bytes()[:-40])


@pytest.mark.parametrize("damage", ["lost", "emptied", "flipped"])
def test_damage_to_any_file_of_a_model_is_noticed(copy, damage):
    model = copy / "scaled-mahalanobis.zarr"
    for file in filter(Path.is_file, sorted(model.rglob("*"))):
        content = file.read_bytes()
        file.unlink()
        if damage != "lost":
            file.write_bytes(b"" if damage == "emptied" else bytes([content[0] ^ 1]) + content[1:])
        with pytest.raises(FormatError, match="damaged"):
            load_model(model)
        file.write_bytes(content)


@pytest.mark.parametrize("file", ["latest.json", "*/manifest.json"])
def test_a_damaged_record_of_the_latest_run_does_not_renumber_in_silence(copy, file):
    next(copy.glob(f"runs/job/{file}")).write_text('{"ru')
    assert Path(file).name in refusal("run", copy / "job.yaml", code=3)
    assert "damaged" in refusal("predict", copy / "runs/job", copy / "points.csv", "o.zarr", code=3)


@pytest.mark.parametrize("name", ["tree", "balanced"])
def test_a_tree_and_offsets_give_what_they_gave_and_their_checkpoints_resume(name):
    folder = V1.with_name("v1-structured")
    expected = json.loads((folder / "expected.json").read_text())[name]
    model = load_model(folder / f"{name}.zarr")
    assert model.predict(2 * np.indices((6, 6)).reshape(2, -1).T).tolist() == expected["grid"]
    assert -model.score(EIGHT) == model.inertia_ == expected["inertia"]
    model.fit(EIGHT, resume=load_state((folder / f"{name}.npz").read_bytes()))
    assert model.labels_.tolist() == expected["fitted"]


PREPARED = V1.with_name("v1-prepared")


def test_a_prepared_model_its_pickle_and_a_linear_kernel_give_what_they_gave():
    expected = json.loads((PREPARED / "expected.json").read_text())
    table = pd.concat(map(pd.read_csv, sorted(PREPARED.glob("days/*"))))
    saved = load_model(max(PREPARED.glob("runs/fit/2*")) / "model.zarr")
    for model in (saved, pickle.loads((PREPARED / "estimator.pickle").read_bytes())):
        assert model.transform(table).tolist() == expected["transform"]
        assert model.center_names_.tolist() == expected["names"]
        np.testing.assert_allclose(model.cluster_centers_, expected["centres"], 1e-14)
        assert model.prepare.column_weights == {"spend": 2}
        assert measure_input_drift(model, table)["feature_drift"] == 0
    linear = load_model(PREPARED / "linear-kernel.zarr")
    assert linear.transform(EIGHT).tolist() == expected["linear"]


def test_pinned_promoted_and_incremental_runs_go_on(tmp_path):
    folder = shutil.copytree(PREPARED, tmp_path / "copy")
    labels = json.loads((folder / "expected.json").read_text())["labels"]
    listed = json.loads(cli("runs", folder / "fit.yaml", "--json").stdout)
    marks = [(entry["pinned"], entry["promoted"], entry["latest"]) for entry in listed]
    assert marks == [(True, False, False), (False, True, True)]
    for name in ("label.yaml", "fit.yaml"):
        assert run(folder / name).labels.tolist() == labels
    assert [Path(entry["run_dir"]).exists() for entry in listed] == [True, False]
