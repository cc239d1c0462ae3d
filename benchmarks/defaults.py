"""Default settings on both sides: seconds against error, with a label for every row."""

import functools
import importlib.util
import json
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.contenders import Array
from benchmarks.embeddings import embeddings
from benchmarks.harness import (
    COMMAND,
    apart,
    print_header,
    print_row,
    released,
    run_sections,
    timed,
    usage_of,
)
from benchmarks.workloads import Rows, gaussians, photo_patches

WORKLOADS: dict[str, Callable[[], tuple[Rows, int]]] = {
    "sentences, 20,000 × 384, k = 32": lambda: (embeddings("sentences")[:20_000], 32),
    "sentences, 100,000 × 384, k = 256": lambda: (embeddings("sentences"), 256),
    "tokens, 250,000 × 384, k = 1,000": lambda: (embeddings("tokens")[:250_000], 1000),
    "tokens, 200,000 × 384, k = 4,096": lambda: (embeddings("tokens")[:200_000], 4096),
    "patches, 532,000 × 192, k = 256": lambda: (photo_patches(532_000, 8), 256),
    "patches, 200,000 × 48, k = 16,384": lambda: (photo_patches(200_000, 4), 16_384),
    "pixels, 4,000,000 × 3, k = 8": lambda: (photo_patches(4_000_000, 1), 8),
    "pixels, 500,000 × 3, k = 256": lambda: (photo_patches(500_000, 1), 256),
    "table, 200,000 × 20, k = 100": lambda: (gaussians(200_000, 20, 300, 1.5), 100),
    "table, 8,000,000 × 28, k = 56": lambda: (gaussians(8_000_000, 28, 112, 1.0), 56),
}
#: Past this many rows × features × clusters, scikit-learn takes many minutes, and is left out. So
#: are its mini-batches past this many rows.
_MOST_FOR_SCIKIT_LEARN, _MOST_ROWS_IN_MINI_BATCHES = 3e10, 1_000_000
#: Centres, and a label for every row.
Result = tuple[Array, Array]


def _ours(name: str, rows: Array, k: int, **settings: Any) -> Result:
    import kmeans_dask

    model = getattr(kmeans_dask, name)(k, **settings).fit(rows)
    return model.cluster_centers_, model.labels_


def _scikit_learn(name: str, rows: Array, k: int) -> Result:
    import sklearn.cluster

    model = getattr(sklearn.cluster, name)(k, random_state=0).fit(rows)
    return model.cluster_centers_, model.labels_


def _faiss(rows: Array, k: int) -> Result:
    from faiss import Kmeans

    model = Kmeans(rows.shape[1], k, min_points_per_centroid=1)  # That only silences a warning.
    model.train(rows)
    return model.centroids, model.assign(rows)[1]


def _superkmeans(rows: Array, k: int, hierarchical: bool) -> Result:
    from superkmeans import SuperKMeans

    model = SuperKMeans(k, rows.shape[1], hierarchical=hierarchical)
    centres = model.train(rows)
    return centres, model.assign_training_points(rows, centres)


CONTENDERS: dict[str, Callable[[Array, int], Result]] = {
    "KMeans": functools.partial(_ours, "KMeans"),
    "sample_size=auto": functools.partial(_ours, "KMeans", sample_size="auto"),
    "sample_size=128 k": lambda rows, k: _ours("KMeans", rows, k, sample_size=128 * k),
    "Tree": functools.partial(_ours, "HierarchicalKMeans"),
    "Tree, sample_size=0.25": functools.partial(_ours, "HierarchicalKMeans", sample_size=0.25),
    "MiniBatchKMeans": functools.partial(_ours, "MiniBatchKMeans"),
    "0.2.0": functools.partial(_ours, "KMeans"),
    "FAISS": _faiss,
    "SuperKMeans, flat": functools.partial(_superkmeans, hierarchical=False),
    "SuperKMeans, hierarchical": functools.partial(_superkmeans, hierarchical=True),
    "scikit-learn": functools.partial(_scikit_learn, "KMeans"),
    "scikit-learn, mini-batches": functools.partial(_scikit_learn, "MiniBatchKMeans"),
}


def error_of(rows: Array, centres: Array, labels: Array) -> float:
    """The mean squared distance from a row to the centre that its label names, in float64."""
    blocks = (slice(start, start + 8192) for start in range(0, len(rows), 8192))
    centres = np.asarray(centres, float)
    return sum(np.square(rows[here] - centres[labels[here]]).sum() for here in blocks) / len(rows)


def measure(contender: str, workload: str, source: str = "") -> tuple[float, float] | None:
    """The median seconds and the error, after a warm-up. `source` has another release's code."""
    sys.path[:0] = [source] * bool(source)
    (rows, k), fit = WORKLOADS[workload](), CONTENDERS[contender]
    if contender.startswith("scikit-learn") and rows.size * k > _MOST_FOR_SCIKIT_LEARN:
        return None
    if contender.endswith("mini-batches") and len(rows) > _MOST_ROWS_IN_MINI_BATCHES:
        return None
    fit(rows[:100_000], min(k, 300))
    assert not source or sys.modules["kmeans_dask"].__file__.startswith(source)
    seconds, result = timed(lambda: fit(rows, k))
    return seconds, error_of(rows, *result)


def fits() -> None:
    """Each error is relative to that of our default `KMeans`."""
    print_header(["Seconds (error)", *CONTENDERS])
    ratios: dict[str, list[float]] = {name: [] for name in CONTENDERS}
    with released() as source:
        for workload in WORKLOADS:
            found = [apart(measure, c, workload, source * (c == "0.2.0")) for c in CONTENDERS]
            (seconds, error), cells = found[0], []
            for name, result in zip(CONTENDERS, found, strict=True):
                cells.append(f"{result[0]:.3g} ({result[1] / error - 1:+.2%})" if result else "")
                ratios[name] += [result[0] / seconds] if result else []
            print_row([workload, *cells])
    print_row(["Time over ours, geometric mean", *map(statistics.geometric_mean, ratios.values())])


_FAISS_SCRIPT = """import sys, faiss, numpy as np, pyarrow as pa, pyarrow.parquet as pq
table = pq.read_table(f"{sys.argv[1]}/in")
rows = np.column_stack([table[name].to_numpy() for name in table.column_names[1:]])
model = faiss.Kmeans(rows.shape[1], int(sys.argv[2])); model.train(rows)
costs, labels = model.assign(rows)
pq.write_table(pa.table({"id": table["id"], "label": labels}), f"{sys.argv[1]}/faiss.parquet")
print(costs.sum(dtype=float))
"""
_SPARK_SCRIPT = """import sys
from pyspark.ml.clustering import KMeans
from pyspark.ml.feature import VectorAssembler
from pyspark.sql import SparkSession
settings = {"spark.driver.memory": "8g", "spark.ui.enabled": "false"}
settings |= {"spark.driver.host": "127.0.0.1", "spark.driver.bindAddress": "127.0.0.1"}
spark = SparkSession.builder.master("local[*]").config(map=settings).getOrCreate()
table = spark.read.parquet(f"{sys.argv[1]}/in")
table = VectorAssembler(inputCols=table.columns[1:], outputCol="features").transform(table)
model = KMeans(k=int(sys.argv[2]), seed=0).fit(table)
model.transform(table).select("id", "prediction").write.parquet(f"{sys.argv[1]}/spark", "overwrite")
print(model.summary.trainingCost)
"""


def job() -> None:
    """Whole commands, from 16 Parquet files to labels in Parquet. Spark runs if it is installed."""
    rows, k = WORKLOADS["table, 8,000,000 × 28, k = 56"]()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "in").mkdir()
        for number, ids in enumerate(np.array_split(np.arange(len(rows)), 16)):
            columns = {f"x{j}": column for j, column in enumerate(rows[ids].T)}
            pq.write_table(pa.table({"id": ids, **columns}), f"{folder}/in/{number:02}.parquet")
        settings = {"input": {"path": "in", "id_column": "id"}, "output": {"export": "parquet"}}
        file = Path(folder, "job.yaml")
        file.write_text(json.dumps(settings | {"model": {"n_clusters": k, "previous": "none"}}))
        ours = COMMAND, "run", file, "--json", "--quiet", "--force"
        commands = {
            "kmeans-dask run": ours,
            "With sample_size: auto": (*ours, "--set", "model.sample_size=auto"),
            "FAISS script": (sys.executable, "-c", _FAISS_SCRIPT, folder, k),
        }
        runs = {name: [] for name in commands}
        for _ in range(5):
            for name, command in commands.items():
                runs[name].append(usage_of(*command))
        if importlib.util.find_spec("pyspark"):
            runs["Spark MLlib"] = [usage_of(sys.executable, "-c", _SPARK_SCRIPT, folder, k)]
    print_header(["Command", "Median seconds", "Least", "Peak MB", "Inertia"])
    for name, usages in runs.items():
        usage = sorted(usages)[len(usages) // 2]
        printed = json.loads(usage.output)
        inertia = printed["inertia"] if isinstance(printed, dict) else printed
        print_row(
            [name, usage.seconds, min(usages).seconds, round(usage.peak_mb), f"{inertia:.5g}"]
        )


if __name__ == "__main__":
    run_sections(__doc__, fits, job)
