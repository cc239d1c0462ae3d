"""What surrounds a job: the locale, other processes, and the versions of packages."""

import importlib.metadata
import os
import subprocess
import sys

import pandas as pd
import pytest

from file_samples import cells
from kmeans_dask import KMeans
from kmeans_dask.errors import InputNotReadyError
from support import COMMAND, EIGHT, refusal, run, store, write_job

#: Python takes UTF-8 for the C locale, unless it is told not to.
ASCII = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}


def under_ascii(*words, folder):
    options = {"cwd": folder, "env": os.environ | ASCII, "timeout": 300}
    return subprocess.run(words, capture_output=True, encoding="utf-8", **options)


def test_names_paths_and_columns_need_no_utf_8_locale(tmp_path):
    table = pd.DataFrame(EIGHT, columns=["größe", "вес"]).assign(clé=list("àáâãäåæç"))
    table.to_csv(tmp_path / "données.csv", index=False)
    (tmp_path / "tâche.yaml").write_text(
        "name: café\ninput: {path: données.csv}\nmodel: {n_clusters: 2}\n"
        "output: {export: csv, report: false}\n",
        "utf-8",
    )
    words = COMMAND, "run", "tâche.yaml", "--set", "input.id_column=clé"
    result = under_ascii(*words, folder=tmp_path)
    assert result.returncode == 0, result.stderr
    assert "größe" in result.stderr
    [export] = tmp_path.glob("runs/café/2*/labels.csv")
    assert pd.read_csv(export)["clé"].tolist() == table["clé"].tolist()


def test_the_library_names_the_locale_that_cannot_spell_a_path(tmp_path):
    code = r"from kmeans_dask.io.filesystems import absolute; absolute('caf\xe9.zarr')"
    said = under_ascii(sys.executable, "-c", code, folder=tmp_path).stderr
    assert "SettingError" in said
    assert "PYTHONUTF8=1" in said


def test_a_screen_that_cannot_show_a_name_is_named_as_the_cause(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "kmeans_pipeline.cli.terminal.print_runs", lambda _: "вес".encode("latin-1")
    )
    said = refusal("runs", write_job(tmp_path, "x.zarr"), code=1)
    assert "latin-1" in said
    assert "PYTHONUTF8=1" in said


def test_an_h5ad_that_another_process_is_writing_is_not_ready(tmp_path):
    cells(path := tmp_path / "cells.h5ad")
    job = write_job(tmp_path, path)
    code = "import h5py, sys; file = h5py.File(sys.argv[1], 'r+'); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code, path], **pipes) as writer:
        assert writer.stdout.readline()
        assert "another process" in refusal("run", job, code=75)
        with pytest.raises(InputNotReadyError, match=r"cells\.h5ad is locked"):
            KMeans(2).fit(path)
        writer.communicate(b"\n", timeout=60)
    assert run(job).status == "succeeded"


def test_another_version_of_a_reader_makes_a_new_run(tmp_path, monkeypatch):
    job = write_job(tmp_path, store(tmp_path / "x.zarr", EIGHT))
    installed, others = importlib.metadata.version, {}

    def version(name):
        if others.get(name) == "absent":
            raise importlib.metadata.PackageNotFoundError(name)
        return others.get(name) or installed(name)

    monkeypatch.setattr(importlib.metadata, "version", version)
    assert run(job).read("manifest.json")["versions"]["pyarrow"] == installed("pyarrow")
    assert run(job).status == "skipped"
    for name, other in (("pyarrow", "1"), ("rasterio", "absent")):
        others[name] = other
        assert run(job).status == "succeeded"


def test_a_previous_model_that_is_named_must_have_the_same_features(tmp_path):
    KMeans(2).fit(EIGHT[:, :1]).save(tmp_path / "old.zarr")
    job = write_job(tmp_path, store(tmp_path / "x.zarr", EIGHT), model={"previous": "old.zarr"})
    said = refusal("run", job, code=3)
    assert "old.zarr was fitted on other features" in said
    assert not (tmp_path / "runs/job/latest.json").exists()
