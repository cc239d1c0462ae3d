"""Parquet, text and sparse rows, beside DuckDB, Zarr and scikit-learn."""

import json
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import scipy.sparse
import zarr

import kmeans_dask
from benchmarks.embeddings import tf_idf
from benchmarks.harness import (
    COMMAND,
    apart,
    print_header,
    print_row,
    run_sections,
    timed,
    usage_of,
)
from benchmarks.workloads import gaussians


def _columns(rows: Any) -> dict[str, Any]:
    return {f"x{j}": np.ascontiguousarray(column) for j, column in enumerate(rows.T)}


def _vectors(rows: Any) -> dict[str, Any]:
    return {"vector": pa.FixedSizeListArray.from_arrays(rows.ravel(), rows.shape[1])}


def daily() -> None:
    """365 files of ten columns and an id. DuckDB gives the numbers as Arrow."""
    print_header(["Rows a day", "Open, seconds", "Open and read", "DuckDB's read", "Ratio to open"])
    for n_rows in (200, 20_000):
        with tempfile.TemporaryDirectory() as folder:
            for day, rows in enumerate(np.split(gaussians(365 * n_rows, 10, 8, 3.0), 365)):
                (own := Path(folder, f"day={day}")).mkdir()
                ids = {"user_id": np.arange(n_rows) + day * n_rows}
                pq.write_table(pa.table(ids | _columns(rows)), own / "part-0.parquet")
            model = kmeans_dask.KMeans.from_centers(rows[:2])
            query = f"SELECT COLUMNS('x.*') FROM '{folder}/*/*.parquet'"
            opening = timed(lambda: kmeans_dask.open_points(folder), 5)[0]
            reading = timed(lambda model=model: model.score(folder), 5)[0]
            theirs = timed(lambda query=query: pa.table(duckdb.sql(query)), 5)[0]
        print_row([f"{n_rows:,}", opening, reading, theirs, opening / theirs])


def parquet_job() -> None:
    """5 GB under a limit of 1 GB, with each library's own compression and groups or chunks."""
    print_header(["Whole job", "Parquet, seconds", "Peak MB", "Zarr, seconds", "Peak MB", "Ratio"])
    for name, width, as_table in (("Columns", 32, _columns), ("Vectors", 384, _vectors)):
        per_file, n_files = 125_000_000 // (4 * width), 40
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "parquet").mkdir()
            shape, chunks = (per_file * n_files, width), (2**20 // width, width)
            array = zarr.create_array(f"{folder}/x.zarr", shape=shape, chunks=chunks, dtype="f4")
            groups = gaussians(per_file, width, 40, 3.0)
            for i in range(n_files):
                rows = groups + np.random.default_rng(i).standard_normal(groups.shape, np.float32)
                array[i * per_file : (i + 1) * per_file] = rows
                pq.write_table(pa.table(as_table(rows)), f"{folder}/parquet/part-{i}.parquet")
            ours, theirs = (_job(folder, data) for data in ("parquet", "x.zarr"))
        assert json.loads(ours.output)["inertia"] == json.loads(theirs.output)["inertia"]
        cells = [cell for usage in (ours, theirs) for cell in (usage.seconds, round(usage.peak_mb))]
        print_row([f"{name}, {shape[0]:,} × {width}", *cells, ours.seconds / theirs.seconds])


def _job(folder: str, data: str) -> Any:
    job = {"input": {"path": data}, "model": {"n_clusters": 40}, "compute": {"memory_limit": "1GB"}}
    (path := Path(folder, f"{data}-job.yaml")).write_text(json.dumps(job))
    return usage_of(COMMAND, "run", path, "--json", "--quiet")


def text() -> None:
    """Ten numbers and a text id in each row. Each is a whole command."""
    with tempfile.TemporaryDirectory() as folder:
        csv = Path(folder, "t.csv")
        numbers = ", ".join(f"round(random() * 1000, 4) AS x{j}" for j in range(10))
        duckdb.execute("SET enable_progress_bar = false")
        duckdb.sql(f"COPY (SELECT 'c' || range AS id, {numbers} FROM range(21000000)) TO '{csv}'")
        copy = f"import duckdb; duckdb.sql(\"COPY (FROM '{csv}') TO '{folder}/t.parquet'\")"
        as_in_a_job = f"import kmeans_dask; kmeans_dask.open_points('{csv}', id_column='id')"
        commands = {
            "DuckDB, to Parquet": (sys.executable, "-c", copy),
            "As in a job": (sys.executable, "-c", as_in_a_job),
            "ingest, to Zarr": (COMMAND, "ingest", csv, f"{folder}/t.zarr", "--id-column", "id"),
        }
        print_header([f"A CSV of {csv.stat().st_size / 1e9:.2f} GB", "Seconds", "Peak MB", "Ratio"])
        rounds = [{name: usage_of(*words) for name, words in commands.items()} for _ in range(3)]
    seconds = {name: statistics.median(r[name].seconds for r in rounds) for name in commands}
    for name, own in seconds.items():
        print_row([name, own, round(rounds[0][name].peak_mb), own / seconds["DuckDB, to Parquet"]])


def _sparse_fit(is_ours: bool, terms: str, k: int, iterations: int) -> tuple[float, int, float]:
    from sklearn.cluster import KMeans

    rows = scipy.sparse.load_npz(tf_idf(terms))
    # Means of some rows. From single rows, most first labels would be ties.
    groups = np.random.default_rng(0).choice(rows.shape[0], (k, 20), replace=False)
    start = np.array([rows[group].toarray().mean(axis=0) for group in groups])
    kind = kmeans_dask.KMeans if is_ours else KMeans
    model = kind(k, init=start, n_init=1, tol=0, max_iter=iterations)
    seconds, _ = timed(lambda: model.fit(rows))
    return seconds, model.n_iter_, model.inertia_


def sparse() -> None:
    print_header(["TF-IDF", "k", "Iterations", "Seconds (inertia)", "scikit-learn's", "Ratio"])
    for terms in ("words", "pairs"):
        rows = scipy.sparse.load_npz(tf_idf(terms))
        name = f"{rows.shape[0]:,} × {rows.shape[1]:,} {terms}, {rows.nnz:,} values"
        for k in (8, 20, 50):
            ours = apart(_sparse_fit, True, terms, k, 50)
            theirs = apart(_sparse_fit, False, terms, k, ours[1])
            cells = (f"{seconds:.3g} ({inertia:.7g})" for seconds, _, inertia in (ours, theirs))
            print_row([name, k, ours[1], *cells, theirs[0] / ours[0]])


def sparse_memory() -> None:
    """A whole job with k = 20, on the rows and on four copies of them."""
    print_header(["Rows", "Values, MB", "Centres, MB", "Dense, MB", "Peak MB"])
    rows = scipy.sparse.load_npz(tf_idf("words"))
    for matrix in (rows[:100], rows, scipy.sparse.vstack([rows] * 4)):
        with tempfile.TemporaryDirectory() as folder:
            scipy.sparse.save_npz(f"{folder}/x.npz", matrix, compressed=False)
            job = {"input": {"path": "x.npz"}, "model": {"n_clusters": 20}}
            (path := Path(folder, "job.yaml")).write_text(json.dumps(job))
            usage = usage_of(COMMAND, "run", path, "--quiet")
        (n, d), values = matrix.shape, 12 * matrix.nnz
        sizes = (round(n_bytes / 1e6) for n_bytes in (values, 20 * d * 8, n * d * 8))
        print_row([f"{n:,}", *sizes, round(usage.peak_mb)])


if __name__ == "__main__":
    run_sections(__doc__, daily, parquet_job, text, sparse, sparse_memory)
