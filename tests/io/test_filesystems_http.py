"""Jobs whose input lies on a web server."""

import os

import pytest

from benchmarks.faults import FAULTS, endings_of
from kmeans_dask import KMeans, fingerprint_files
from servers import Answer, Served
from support import blobs, refusal, run, store, write_job

ROWS = blobs(400)[0]


@pytest.mark.parametrize("mark", ["ETag", "Last-Modified", None])
def test_a_store_that_is_rewritten_at_the_same_size_is_run_again(mark, tmp_path):
    for file in store(tmp_path / "x.zarr", ROWS, 100, compressors=None).rglob("*"):
        os.utime(file, (1e9, 1e9))
    with Served(tmp_path, mark) as server:
        job = write_job(tmp_path, f"{server.url}/x.zarr")
        assert [run(job).status, run(job).status] == ["succeeded", "skipped"]
        (ROWS[:100] + 1).tofile(tmp_path / "x.zarr/c/2/0")
        os.utime(tmp_path / "x.zarr/c/2/0", (1e9 + 1, 1e9 + 1))
        assert run(job).status == "succeeded"


@pytest.mark.parametrize("mark", ["Last-Modified", None])
def test_a_write_straight_after_a_fingerprint_changes_it(mark, tmp_path):
    with Served(tmp_path, mark) as server:
        found = set()
        for text in ("1", "2"):
            (tmp_path / "t.csv").write_text(text)
            found.add(fingerprint_files([f"{server.url}/t.csv"]))
    assert len(found) == 2


def test_a_model_on_a_web_server_is_part_of_the_input(tmp_path):
    store(tmp_path / "x.zarr", ROWS)
    with Served(tmp_path) as server:
        job = tmp_path / "job.yaml"
        job.write_text(f"{{input: {{path: x.zarr}}, model: {{path: '{server.url}/m.zarr'}}}}")
        for shift in (0, 1):
            KMeans(2).fit(ROWS + shift).save(tmp_path / "m.zarr")
            assert run(job, "--set", "output.report=false").status == "succeeded"


@pytest.mark.parametrize("name", ["x.zarr", "t.csv"])
def test_an_outage_is_not_taken_for_a_missing_input(name, tmp_path):
    store(tmp_path / "x.zarr", ROWS)
    (tmp_path / "t.csv").write_text("x\n0.5\n1.5\n10.5\n11.5\n")
    with Served(tmp_path) as server:
        job = write_job(tmp_path, f"{server.url}/{name}", compute={"timeout": 1})
        server.fault = lambda *_: Answer(503)
        assert "HTTP status 503" in refusal("run", job, code=75)
        server.gets.clear()
        server.fault = lambda request, _: (
            Answer(503) if request.command == "GET" and server.gets[request.path] % 2 else None
        )
        assert run(job, "--set", "compute.timeout=30").status == "succeeded"


def test_seeded_faults_give_a_clean_result_or_none():
    endings = endings_of(range(3, len(FAULTS)))
    assert [ending for *_, ending in endings if ending.startswith("WRONG")] == []
