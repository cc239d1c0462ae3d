"""Converting wide tables, and exporting long ones, under a memory limit."""

import json
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import zarr

from benchmarks.harness import COMMAND, apart, print_header, print_row, usage_of

_LIMIT_MB, _JOB_LIMIT_MB = 1000, 700
_PROGRAM = f"""
import sys, dask, kmeans_dask
from kmeans_dask import KMeans
from kmeans_dask.errors import MemoryLimitError
dask.config.set({{"kmeans-dask.memory-limit": "{_LIMIT_MB}MB"}})
try:
    kmeans_dask.%s
except MemoryLimitError:
    print("refused")
"""


def _measure(name: str, call: str) -> bool:
    """Whether the call ran. It may be refused, but may not pass the limit."""
    usage = usage_of(sys.executable, "-c", _PROGRAM % call)
    print_row([name, round(usage.seconds), round(usage.peak_mb), usage.output.strip() or "done"])
    if usage.peak_mb > _LIMIT_MB:
        raise SystemExit(f"{name} passed the limit of {_LIMIT_MB} MB.")
    return not usage.output


def _values(n_rows: int, width: int) -> np.ndarray:
    return np.random.default_rng(0).integers(2**14, size=(n_rows, width), dtype="i2") / np.float32(
        8
    )


def _frame(n_rows: int, width: int) -> pd.DataFrame:
    return pd.DataFrame(_values(n_rows, width)).add_prefix("x")


def _vectors(n_rows: int, width: int) -> pa.Table:
    return pa.table({"v": pa.FixedSizeListArray.from_arrays(_values(n_rows, width).ravel(), width)})


def _columns_by_arrow(path: str, n_rows: int, width: int) -> None:
    _frame(n_rows, width).to_parquet(path, row_group_size=n_rows)


def _vectors_by_arrow(path: str, n_rows: int, width: int) -> None:
    pq.write_table(_vectors(n_rows, width), path, row_group_size=n_rows)


def _vectors_by_duckdb(path: str, n_rows: int, width: int) -> None:
    """In Parquet, DuckDB writes pages of 100 MB where Arrow's have 1 MB."""
    duckdb.execute("SET enable_progress_bar = false")
    duckdb.from_arrow(_vectors(n_rows, width)).query("t", f"COPY t TO '{path}'")


def _columns_as_text(path: str, n_rows: int, width: int) -> None:
    header = ",".join(f"x{j}" for j in range(width))
    np.savetxt(path, _values(n_rows, width), "%.3f", ",", header=header, comments="")


def _convert(name: str, ending: str, write: Callable[..., None], *shape: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        table, copy = f"{folder}/t.{ending}", f"{folder}/t.zarr"
        apart(write, table, *shape)
        if _measure(f"{name}, {shape[0]:,} × {shape[1]:,}", f"ingest({table!r}, {copy!r})"):
            np.testing.assert_array_equal(zarr.open(copy, mode="r")["points"], _values(*shape))


def wide_tables() -> None:
    print_header([f"Conversion under {_LIMIT_MB} MB", "Seconds", "Peak MB", "Result"])
    _convert("Parquet columns", "parquet", _columns_by_arrow, 100_000, 1536)
    _convert("Parquet vectors", "parquet", _vectors_by_arrow, 100_000, 1536)
    _convert("Parquet vectors in large pages", "parquet", _vectors_by_duckdb, 100_000, 1536)
    _convert("CSV columns", "csv", _columns_as_text, 20_000, 2000)
    _convert("CSV vectors", "csv", _vectors_by_duckdb, 20_000, 1536)
    _convert("CSV columns", "csv", _columns_as_text, 300, 10_000)


def long_export() -> None:
    n_rows = 20_000_000
    print_header([f"{n_rows:,} text ids under {_LIMIT_MB} MB", "Seconds", "Peak MB", "Result"])
    with tempfile.TemporaryDirectory() as folder:
        table, copy, labels = (
            str(Path(folder, name)) for name in ("t.parquet", "t.zarr", "l.zarr")
        )
        duckdb.execute("SET enable_progress_bar = false")
        duckdb.sql(
            f"SELECT md5(range::TEXT) AS id, range / 7 AS x FROM range({n_rows})"
        ).to_parquet(table)
        _measure("Conversion", f"ingest({table!r}, {copy!r}, id_column='id')")
        model = "KMeans(2, random_state=0).fit([[0.0], [1e6]])"
        _measure("Labels", f"write_labels({model}, {copy!r}, {labels!r}, distances=True)")
        for ending in ("parquet", "csv"):
            out = f"{folder}/labels.{ending}"
            _measure(f"Export to {ending}", f"export_labels({labels!r}, {out!r}, data={copy!r})")


def _measure_job(name: str, folder: str, source: dict[str, Any], **output: object) -> None:
    job: dict[str, Any] = {
        "input": source,
        "model": {"n_clusters": 8, "max_iter": 3, "previous": "none"},
    }
    job["output"] = {"path": f"{folder}/runs", "keep_last": 1, "report": False} | output
    job["compute"] = {"memory_limit": f"{_JOB_LIMIT_MB}MB"}
    Path(folder, "job.yaml").write_text(json.dumps(job))
    usage = usage_of(COMMAND, "run", f"{folder}/job.yaml", "--quiet")
    print_row([name, round(usage.seconds), round(usage.peak_mb)])
    if usage.peak_mb > _JOB_LIMIT_MB:
        raise SystemExit(f"{name} passed the limit of {_JOB_LIMIT_MB} MB.")


def _text_table(path: str, n_short: int, n_long: int, length: int) -> None:
    """The column `text` has short cells, and then cells of `length` bytes. All differ."""
    long_cells = (np.random.default_rng(i).bytes(length // 2).hex() for i in range(n_long))
    table = _frame(n_short + n_long, 2).assign(
        text=[*map("r{}".format, range(n_short)), *long_cells]
    )
    if path.endswith(".csv"):
        table.to_csv(path, index=False)
    elif path.endswith(".parquet"):
        table.to_parquet(path)
    else:
        group = zarr.create_group(path)
        group.create_array("points", data=_values(len(table), 2))
        chunks = (20_000_000 // length,)  # A chunk is decoded whole, so these have 20 MB.
        text = group.create_array("text", shape=(len(table),), chunks=chunks, dtype=str)
        text[...] = table["text"].to_numpy(object)


def long_text() -> None:
    print_header([f"A job with an export, under {_JOB_LIMIT_MB} MB", "Seconds", "Peak MB"])
    cases = [
        ("300,000 ids of 1,000 bytes", (0, 300_000, 1000), False),
        ("1,000,000 short ids, then 300,000 of 1,000 bytes", (1_000_000, 300_000, 1000), False),
        ("60,000 carried texts of 5,000 bytes", (0, 60_000, 5000), True),
    ]
    for name, sizes, is_carried in cases:
        for ending in ("parquet", "csv", "zarr"):
            with tempfile.TemporaryDirectory() as folder:
                apart(_text_table, path := f"{folder}/t.{ending}", *sizes)
                source: dict[str, Any] = {"path": path, "id_column": None if is_carried else "text"}
                source |= {"array": "points"} if ending == "zarr" else {"columns": ["x0", "x1"]}
                for export in ("parquet", "csv"):
                    title, carry = f"{name}, {ending} to {export}", ["text"] * is_carried
                    _measure_job(title, folder, source, export=export, carry=carry)


def partitioned_export() -> None:
    print_header([f"10,000,000 × 2 by cluster, under {_JOB_LIMIT_MB} MB", "Seconds", "Peak MB"])
    with tempfile.TemporaryDirectory() as folder:
        zarr.create_array(path := f"{folder}/x.zarr", data=_values(10**7, 2), chunks=(2**19, 2))
        for export in ("parquet", "csv"):
            _measure_job(export, folder, {"path": path}, export=export, partition_by_cluster=True)
