"""What a release stored still opens. Never write the samples in `v1` again: add new ones.

All of them come from the eight-point example. `expected.json` holds what each model gave for it.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

from kmeans_dask import KMeans, load_model, load_state
from kmeans_dask.errors import FormatError
from support import EIGHT, cli, refusal, run

V1 = Path(__file__).with_name("v1")
EXPECTED = json.loads((V1 / "expected.json").read_text())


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
    np.testing.assert_array_equal(run(old / "job.yaml", *here).labels, labels)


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
