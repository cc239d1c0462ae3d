"""Arrow IPC and JSON Lines, and what is said of other tables and files."""

import gzip
import json

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pytest

from file_samples import FRAME, ROWS
from kmeans_dask import KMeans, open_points
from kmeans_dask.errors import DataError
from kmeans_dask.io.tables import conversion
from support import cli, run, stored_rows, write_job

TABLE = FRAME.assign(name=[f"row {i}" for i in range(240)], kind=pd.Categorical(["a", "b"] * 120))


def hugging_face(path):
    """The layout of `Dataset.save_to_disk`: streams, beside two JSON files."""
    path.mkdir()
    table = pa.table({"name": TABLE["name"], "embedding": ROWS.tolist()})
    for number, part in enumerate((table[:100], table[100:])):
        with pa.ipc.new_stream(f"{path}/data-0000{number}-of-00002.arrow", table.schema) as writer:
            writer.write_table(part, 30)
    for name in ("state.json", "dataset_info.json"):
        (path / name).write_text("{}")


def json_lines(path):
    TABLE.to_json(path, orient="records", lines=True)


def from_windows(path):
    text = TABLE.to_json(orient="records", lines=True).replace("\n", "\r\n\r\n")
    path.write_bytes(gzip.compress(text.encode("utf-8-sig")))


WRITERS = {
    "saved": hugging_face,
    "t.feather": TABLE.to_feather,
    "t.arrow": lambda path: pl.from_pandas(TABLE).write_ipc(path),
    "t.arrows": lambda path: pl.from_pandas(TABLE).write_ipc_stream(path, compression="zstd"),
    "t.jsonl": json_lines,
    "t.ndjson.gz": from_windows,
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_table_runs_from_init_to_its_export(tmp_path, monkeypatch, name):
    monkeypatch.setattr(conversion, "PIECE_BYTES", 2000)
    WRITERS[name](path := tmp_path / name)
    np.testing.assert_array_equal(stored_rows(open_points(path)), ROWS)
    assert "id_column: name" in cli("init", path).stdout
    job = write_job(tmp_path, path, 3, input={"id_column": "name"}, output={"export": "parquet"})
    found = pd.read_parquet(run(job).folder / "labels.parquet")
    assert list(found["name"]) == list(TABLE["name"])
    assert list(found["label"]) == list(KMeans(3).fit_predict(ROWS))
    assert run(job).status == "skipped"
    assert "has not changed" in (run(job, "--force").folder / "run.log").read_text()


def test_later_lines_may_widen_a_type_and_add_or_drop_a_key(tmp_path, monkeypatch):
    monkeypatch.setattr(conversion, "PIECE_BYTES", 10)
    lines = [{"x": 1, "y": None, "meta": {}}, {"x": 2.5, "y": 3}, {"x": 4, "late": True}]
    (path := tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, lines)))
    found = stored_rows(open_points(path, columns=["x", "y"], where="late IS NULL"))
    np.testing.assert_array_equal(found, [[1, np.nan], [2.5, 3]])
    with pytest.raises(DataError, match=r"missing value .*t\.jsonl, row 0"):
        KMeans(1).fit(open_points(path, columns=["x", "y"]))


@pytest.mark.parametrize("piece_bytes", [5, 2**20])
@pytest.mark.parametrize("text", ['{"x": 1}\n{"x": ', '{"x": 1}\n{"x": "a"}\n', '[{"x": 1}]'])
def test_bad_json_names_its_file(tmp_path, monkeypatch, text, piece_bytes):
    monkeypatch.setattr(conversion, "PIECE_BYTES", piece_bytes)
    (path := tmp_path / "t.jsonl").write_text(text)
    with pytest.raises(DataError, match=r"t\.jsonl, (lines|from row) \d"):
        open_points(path)


@pytest.mark.parametrize("name", ["t.feather", "t.arrows"])
def test_an_arrow_file_that_is_cut_short_is_an_error(tmp_path, name):
    WRITERS[name](path := tmp_path / name)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(DataError, match="cut short"):
        open_points(path)


def test_a_query_or_a_dataset_is_told_what_to_pass(tmp_path):
    FRAME.to_parquet(path := tmp_path / "t.parquet")
    queries = {
        "sink_parquet": pl.scan_parquet(path),
        "write_parquet": duckdb.read_parquet(str(path)),
        r"X\.files": ds.dataset(path),
    }
    for remedy, query in queries.items():
        with pytest.raises(DataError, match=remedy):
            KMeans(2).fit(query)
    assert open_points(ds.dataset(path).files).n_rows == len(FRAME)


@pytest.mark.parametrize("name", ["book.xlsx", "data", "t.json"])
def test_a_file_of_unknown_kind_is_named_as_such(tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(DataError, match=rf"{name} is a file of unknown kind.*parquet.*jsonl"):
        open_points(tmp_path / name)


def test_the_caches_of_hugging_faces_datasets_are_no_rows(tmp_path):
    (tmp_path / "state.json").write_text("{}")
    for name in ("data-00000-of-00001", "cache-abcdef0123456789"):
        with pa.ipc.new_stream(
            str(tmp_path / f"{name}.arrow"), pa.schema({"x": pa.float64()})
        ) as file:
            file.write(pa.table({"x": [0.5, 1.5]}))
    assert open_points(tmp_path).n_rows == 2
