"""Deduplicating embeddings: recall by `n_probe`, a whole job beside a FAISS script, and memory."""

import json
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from benchmarks.embeddings import embeddings
from benchmarks.harness import COMMAND, print_header, print_row, run_sections, timed, usage_of
from kmeans_dask import KMeans, find_duplicates

THRESHOLD, SHARD_ROWS = 0.05, 50_000
#: What a user would write instead. Its arguments are the shards, the output and k.
SCRIPT = f"""
import sys, faiss, numpy as np, pyarrow.parquet as pq
table = pq.read_table(sys.argv[1])
X = table["embedding"].combine_chunks().flatten().to_numpy().reshape(len(table), -1).copy()
faiss.normalize_L2(X)
model = faiss.Kmeans(X.shape[1], int(sys.argv[3]), spherical=True)
model.train(X)
labels = model.index.search(X, 1)[1][:, 0]
order = np.lexsort((-table["quality"].to_numpy(), labels))
is_kept = np.ones(len(X), bool)
for own in np.split(order, np.flatnonzero(np.diff(labels[order])) + 1):
    rows = X[own]
    is_kept[own] = ~np.tril(rows @ rows.T >= {1 - THRESHOLD}, -1).any(axis=1)
pq.write_table(table.filter(is_kept), sys.argv[2])
print(np.count_nonzero(~is_kept))
"""


def _moved(rows: NDArray[Any], distances: Any, rng: Any) -> NDArray[Any]:
    """Unit rows, each moved in a random direction by about its cosine distance."""
    lengths = np.sqrt((1 / (1 - distances) ** 2 - 1) / rows.shape[1]).astype(np.float32)
    rows = rows + lengths[:, None] * rng.standard_normal(rows.shape, np.float32)
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def recall() -> None:
    """100,000 sentences and 10,000 planted near-copies, beside a search of all pairs."""
    rng, rows = np.random.default_rng(0), embeddings("sentences")
    rows = np.vstack([rows, _moved(rows[::10], rng.uniform(0, THRESHOLD, len(rows) // 10), rng)])
    rows = rng.permutation(rows)
    every = find_duplicates(KMeans.from_centers(rows[:1], metric="cosine"), rows, THRESHOLD) >= 0
    print_header(["k", "`n_probe`", f"Found, of {every.sum():,}", "Seconds"])
    for k in (100, 300):
        model = KMeans(k, metric="cosine").fit(rows)
        for n in (1, 2, 3):
            seconds, found = timed(lambda: find_duplicates(model, rows, THRESHOLD, n_probe=n))  # noqa: B023
            print_row([k, n, f"{np.count_nonzero(found >= 0) / every.sum():.2%}", seconds])


def _write_shards(folder: Path, n_rows: int, copied: float) -> None:
    """Sentences moved far apart, of which the fraction `copied` nearly copy another shard's."""
    sentences, n_shards = embeddings("sentences"), n_rows // SHARD_ROWS
    folder.mkdir()
    rows = None
    for number in range(n_shards):
        rng, before = np.random.default_rng(number), rows
        rows = sentences[rng.integers(len(sentences), size=SHARD_ROWS)]
        rows = _moved(rows, np.full(SHARD_ROWS, 0.1), rng)
        if before is not None and (count := int(copied * SHARD_ROWS * n_shards / (n_shards - 1))):
            rows[:count] = _moved(before[-count:], rng.uniform(0, THRESHOLD / 2, count), rng)
        ids = [f"doc-{number}-{i}" for i in range(SHARD_ROWS)]
        vectors = pa.FixedSizeListArray.from_arrays(rows.ravel(), rows.shape[1])
        table = pa.table({"id": ids, "quality": rng.random(SHARD_ROWS), "embedding": vectors})
        pq.write_table(table, folder / f"{number}.parquet", use_dictionary=False)


def _job(folder: str, k: int, n_probe: int, **sections: Any) -> tuple[Any, int]:
    """Return a whole job's usage, and the number of its duplicates."""
    duplicates = {"threshold": THRESHOLD, "keep": {"max": "quality"}, "n_probe": n_probe}
    job = {"input": {"path": "shards", "id_column": "id", "columns": ["embedding"]}}
    job |= {"model": {"n_clusters": k, "metric": "cosine", "previous": "none"}}
    job |= {"curate": {"duplicates": duplicates, "export": True}, "output": {"keep_last": 1}}
    (path := Path(folder, "job.yaml")).write_text(json.dumps(job | sections))
    usage = usage_of(COMMAND, "run", path, "--quiet", "--force", "--json")
    metrics = Path(json.loads(usage.output)["run_dir"], "metrics.json").read_text()
    return usage, json.loads(metrics)["curation"]["n_duplicates"]


def race() -> None:
    """From Parquet shards to kept.parquet, with a cluster for each 1,000 rows."""
    print_header(["Rows", "Seconds", "Duplicates", "The script's seconds", "Duplicates", "Ratio"])
    for n_rows in (200_000, 1_000_000):
        with tempfile.TemporaryDirectory() as folder:
            _write_shards(Path(folder, "shards"), n_rows, 0.1)
            runs = [_job(folder, n_rows // 1000, 1) for _ in range(3 if n_rows < 500_000 else 1)]
            ours = statistics.median(usage.seconds for usage, _ in runs)
            words = f"{folder}/shards", f"{folder}/kept.parquet", n_rows // 1000
            theirs = usage_of(sys.executable, "-c", SCRIPT, *words)
        cells = ours, f"{runs[0][1]:,}", theirs.seconds, f"{int(theirs.output):,}"
        print_row([f"{n_rows:,}", *cells, theirs.seconds / ours])


def memory() -> None:
    """Five million rows, half of them duplicates, under a limit of 2 GB."""
    with tempfile.TemporaryDirectory() as folder:
        _write_shards(Path(folder, "shards"), 5_000_000, 0.5)
        usage, n_duplicates = _job(folder, 2000, 1, compute={"memory_limit": "2GB"})
    print_header(["Seconds", "Peak MB", "Duplicates"])
    print_row([usage.seconds, round(usage.peak_mb), f"{n_duplicates:,}"])


if __name__ == "__main__":
    run_sections(__doc__, recall, race, memory)
