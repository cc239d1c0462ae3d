"""What `init` writes for data on which a simple rule would mislead it."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
import yaml

from kmeans_dask import open_points
from support import cli, run


@pytest.fixture
def random():
    return np.random.default_rng(0)


def job_for(frame, path, *flags):
    getattr(frame, f"to_{path.suffix[1:]}")(path, index=False)
    return yaml.safe_load(cli("init", path, *flags).stdout)


def test_columns_that_a_job_would_ask_about_are_left_out(random, tmp_path):
    frame = pd.DataFrame({"who": [f"c{i}" for i in range(30)], "x": random.normal(size=30)})
    frame = frame.assign(labels=[0, 1] * 15, date=45000, member=range(30), place=[[1, 2]] * 30)
    frame = frame.assign(y=random.normal(size=30), z=random.normal(size=30))
    found = job_for(frame, tmp_path / "t.parquet", "--id-column", "who")["input"]
    assert (found["id_column"], found["columns"]) == ("who", ["x", "y", "z"])


@pytest.mark.parametrize("name", ["t.csv", "t.parquet"])
def test_null_values_are_written(name, tmp_path):
    frame = pd.DataFrame({"a": ["1.5", "?", "2.5", "*"] * 3, "b": ["$null$", "1", "7", "3"] * 3})
    job = job_for(frame, tmp_path / name)
    assert sorted(job["input"]["null_values"]) == ["$null$", "*", "?"]
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(job))
    done = run(tmp_path / "job.yaml", "--set", "model.n_clusters=1", "--set", "output.report=false")
    assert done.centres == [[2, 3.5]]


@pytest.mark.parametrize(
    ("names", "scale"), [("1100 1102 1104", 1), ("412 443 490", 1), ("2019 2020 2021", 4000)]
)
def test_numbers_that_name_the_columns_are_a_header(names, scale, random, tmp_path):
    frame = pd.DataFrame(random.random((8, 3)) * scale, columns=names.split())
    frame.insert(0, "sample", list("abcdefgh"))
    found = job_for(frame, tmp_path / "t.csv")["input"]
    assert found["columns"] == names.split()
    assert found.get("header", True)


@pytest.mark.parametrize("separator", [",", " "])
def test_a_plain_header_of_numbers_needs_no_setting(separator, random, tmp_path):
    frame = pd.DataFrame(random.random((8, 3)), columns=["1100", "1102", "1104"])
    frame.to_csv(tmp_path / "t.csv", sep=separator, index=False)
    assert open_points(tmp_path / "t.csv").feature_names == ("1100", "1102", "1104")


def test_a_first_row_of_data_is_no_header(random, tmp_path):
    frame = pd.DataFrame(random.random((8, 3)), columns=["0.1", "0.25", "0.9"])
    assert job_for(frame, tmp_path / "t.csv")["input"]["header"] is False


@pytest.mark.parametrize("name", ["t.csv", "t.parquet"])
def test_text_with_gaps_is_no_id(name, random, tmp_path):
    notes = [f"note {i}" if i % 7 == 0 else None for i in range(70)]
    frame = pd.DataFrame({"note": notes, "x": random.normal(size=70)})
    assert "id_column" not in job_for(frame, tmp_path / name)["input"]


@pytest.mark.parametrize(("width", "factor"), [(384, 1e-33), (384, 1e-3), (8, 1e-33)])
def test_one_flat_column_among_like_ones_needs_no_scaling(width, factor, random, tmp_path):
    frame = pd.DataFrame(random.normal(size=(40, width))).add_prefix("e")
    frame["e5"] *= factor
    assert job_for(frame, tmp_path / "t.parquet")["features"] == {"scale": "none"}


@pytest.mark.parametrize(("n_skewed", "n_logged"), [(1, 0), (4, 5)])
def test_a_series_gets_the_logarithm_as_a_whole(n_skewed, n_logged, random, tmp_path):
    years = [f"gdp_{year}" for year in range(2001, 2006)]
    frame = pd.DataFrame(random.uniform(1, 99, (300, 5)), columns=years)
    for name in [*years[:n_skewed], "spend"]:
        frame[name] = random.lognormal(3, 1.5, 300)
    logged = job_for(frame, tmp_path / "t.parquet")["features"]["log"]
    assert logged == [*years[:n_logged], "spend"]


def test_a_variable_that_is_mostly_fill_is_left_out(random, tmp_path):
    scene = xr.Dataset({name: (("y", "x"), random.normal(size=(20, 20))) for name in "abc"})
    scene["b"][2:] = np.nan
    scene.to_netcdf(tmp_path / "x.nc", encoding={"b": {"_FillValue": -999.0}})
    text = cli("init", tmp_path / "x.nc").stdout
    assert yaml.safe_load(text)["input"]["columns"] == ["a", "c"]
    assert "# Left out as mostly missing" in text and "b (90%)" in text


def test_a_column_without_values_is_left_out(random, tmp_path):
    frame = pd.DataFrame({"x": random.normal(size=9), "void": np.nan, "rare": [1.5] + [None] * 8})
    assert job_for(frame, tmp_path / "t.parquet")["input"]["columns"] == ["x", "rare"]
