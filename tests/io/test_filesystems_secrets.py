"""A URL that may hold a secret is refused before it is printed, saved or opened."""

import socket
import traceback
from pathlib import Path

import dask
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import kmeans_dask
from kmeans_dask import KMeans, open_points
from kmeans_dask.errors import SettingError
from kmeans_dask.io.filesystems import absolute
from support import EIGHT, SECRET, cli, write_job

WITH_SECRETS = [
    f"http://{SECRET}@127.0.0.1/x.zarr",
    f"HTTPS://{SECRET}@127.0.0.1:8000/x.csv",
    f"https://127.0.0.1/x.zarr?{SECRET}",
    f"https://127.0.0.1/x.zarr#access_token={SECRET}",
    f"s3://{SECRET}@bucket/x.zarr",
    f"s3://KEY:a/{SECRET}@bucket/x.parquet",
    f"s3://KEY:12/{SECRET}@bucket",
    f"s3://KEY:/{SECRET}@bucket",
    f"s3://bucket/x.npy?X-Amz-Signature={SECRET}",
    f"az://container/x.zarr?sig={SECRET}",
    f"abfs://container@account/x.zarr?2024&sig={SECRET}",
    f"sftp://me@example:a/{SECRET}@127.0.0.1/x.csv",
    f"file://me:{SECRET}@localhost/x.csv",
    f"simplecache::https://127.0.0.1/x.zarr?token={SECRET}",
    f"zip://x.csv::s3://KEY:{SECRET}@bucket/x.zip",
]
WITHOUT = [
    "abfs://container@account.dfs.core.windows.net/x.zarr",
    "sftp://user@host/x.csv",
    "sftp://user@host:22/a@b.csv",
    "s3://bucket/day=2026-01-0?/hour=?/part-?.parquet",
    "s3://bucket/12:00/owner=a@b/x.csv",
    "s3://arn:aws:s3:us-west-2:123456789012:accesspoint/points/x.zarr",
    "http://127.0.0.1:8000/scene@2x.tif",
    "http://[::1]:8000/scene@2x.tif",
    "zip://a:b@2.csv::sftp://user@host/x.zip",
    "/data/a:b@c/x?y=1.csv",
]
URL = f"s3://KEY:a/{SECRET}@bucket/x"


@pytest.fixture(autouse=True)
def no_connections(monkeypatch, tmp_path):
    """Also if the check fails, nothing is looked up or connected to."""

    def fail(*_, **__):
        pytest.fail("It tried to connect.")

    monkeypatch.setattr(socket, "getaddrinfo", fail)
    monkeypatch.setattr(socket.socket, "connect", fail)
    monkeypatch.setattr("kmeans_dask.io.filesystems._remote", fail)
    monkeypatch.chdir(tmp_path)


def assert_refused(*arguments):
    before = set(Path().rglob("*"))
    output = cli(*arguments, code=2).output
    assert "may hold a secret" in output
    assert SECRET not in output
    assert set(Path().rglob("*")) == before


@pytest.mark.parametrize("url", WITH_SECRETS)
def test_each_form_of_a_secret_is_refused(url):
    assert_refused("run", write_job(".", url), "--json")
    for form in (url, Path(url)):
        with pytest.raises(SettingError, match="may hold a secret"):
            absolute(form)


@pytest.mark.parametrize("url", WITHOUT)
def test_names_ports_and_wildcards_are_no_secrets(url):
    assert absolute(url) == url


@given(st.sampled_from(["s3", "gs", "az"]), st.text("aZ09/+=@:?#%.", min_size=1, max_size=8))
def test_a_key_may_hold_any_character(scheme, key):
    with pytest.raises(SettingError, match="may hold a secret"):
        absolute(f"{scheme}://KEY:{key}@bucket/x.zarr")


@pytest.mark.parametrize(
    "setting",
    [
        *(f"input.{key}={{}}" for key in ("path", "weights", "array", "pth")),
        *(f"output.{key}={{}}" for key in ("path", "metrics_file")),
        *(f"model.{key}={{}}" for key in ("path", "previous")),
        *(f"compute.{key}={{}}" for key in ("spill", "scheduler")),
        "evaluate.reference={}",
        "input={}",
        "input.path=['{}']",
        "input.path:{}",
        "input={{'{}': 1}}",
        "input={{path: '{}.zarr', separator: ';'}}",
        "input.path=${{WHERE}}",
    ],
)
def test_every_key_refuses_it_before_validation_can_print_it(setting, monkeypatch):
    monkeypatch.setenv("WHERE", URL)
    assert_refused("run", write_job(".", "x.zarr"), "--set", setting.format(URL), "--json")


@pytest.mark.parametrize(
    "command",
    [
        "run {}",
        "init {}",
        "predict {} x.npy out.zarr",
        "predict model.zarr {} out.zarr",
        "predict model.zarr x.npy {}",
        "predict model.zarr x.npy out.zarr {}",
        "predict model.zarr x.npy out.zarr --scheduler={}",
        "ingest a.csv {} out.zarr",
        "generate blobs {}",
        "compare runs {}",
        "promote job.yaml {}",
    ],
)
def test_every_argument_of_a_command_refuses_it(command):
    write_job(".", "x.zarr")
    assert_refused(*command.format(URL).split())


def test_a_column_may_be_named_like_a_url():
    Path("x.csv").write_text("http://a/?q=1,b\n" + "".join(f"{a},{b}\n" for a, b in EIGHT))
    cli("run", write_job(".", "x.csv", input={"columns": ["http://a/?q=1"]}))


CALLS = {
    "fit": lambda url, model: KMeans(2).fit(url),
    "fit with a setting": lambda url, model: open_points(url, separator=";", array="a"),
    "weights": lambda url, model: KMeans(2).fit(EIGHT, sample_weight=url),
    "reference": lambda url, model: open_points("x.csv", reference=url),
    "check_export": lambda url, model: kmeans_dask.check_export(open_points("x.csv"), url),
    "incremental": lambda url, model: kmeans_dask.open_incrementally(model, url, "cache"),
    "convert_in": lambda url, model: open_points("x.csv", convert_in=url),
    "save": lambda url, model: model.save(url),
    "load_model": lambda url, model: kmeans_dask.load_model(url),
    "write_labels": lambda url, model: kmeans_dask.write_labels(model, EIGHT, url),
    "export to": lambda url, model: kmeans_dask.export_labels("labels.zarr", url),
    "export from": lambda url, model: kmeans_dask.export_labels(url, "out.csv"),
    "ingest from": lambda url, model: kmeans_dask.ingest(["x.csv", url], "out.zarr"),
    "ingest to": lambda url, model: kmeans_dask.ingest("x.csv", url),
    "write_example": lambda url, model: kmeans_dask.write_example("blobs", url, rows=10),
    "fingerprint_files": lambda url, model: kmeans_dask.fingerprint_files([url]),
    "fingerprint_input": lambda url, model: kmeans_dask.fingerprint_input(url),
    "its cache": lambda url, model: kmeans_dask.open_incrementally(model, "x.csv", url),
    "label_maps": lambda url, model: kmeans_dask.label_maps(url),
    "spill": lambda url, model: fit_with_spill(url),
}


def fit_with_spill(folder):
    with dask.config.set({"kmeans-dask.spill": folder}):
        KMeans(2).fit("x.csv")


@pytest.mark.parametrize("name", CALLS)
def test_the_library_refuses_it_wherever_it_takes_a_path(name):
    np.savetxt("x.csv", EIGHT, delimiter=",", header="a,b", comments="")
    model = KMeans.from_centers(EIGHT[:2])
    kmeans_dask.write_labels(model, EIGHT, "labels.zarr", distances=True)
    signed = f"az://container/x.csv?sig={SECRET}"
    for url in (signed, *(URL + ending for ending in ("", ".csv", ".zarr", ".xlsx"))):
        with pytest.raises(SettingError) as caught:
            CALLS[name](url, model)
        assert SECRET not in "".join(traceback.format_exception(caught.value))
