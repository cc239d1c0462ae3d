"""Helpers that several test files share."""

import json
import re
import sys
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import zarr
from click.testing import CliRunner

from kmeans_dask.errors import DataWarning
from kmeans_pipeline.cli.main import main

ROOT = Path(__file__).parent.parent
COMMAND = str(Path(sys.executable).with_name("kmeans-dask"))
SECRET = "not-a-real-secret"
EIGHT = np.array([(2, 10), (2, 5), (8, 4), (5, 8), (7, 5), (6, 4), (1, 2), (4, 9)], float)
#: A memory limit that leaves no room for a cache.
NO_CACHE = "450MB"
#: Dask's configuration under which every pass reads the input.
STREAMED = {"kmeans-dask.memory-limit": NO_CACHE, "kmeans-dask.spill": "none"}


def column(*values, dtype=float):
    return np.array(values, dtype)[:, None]


def centres(model):
    return sorted(model.cluster_centers_.ravel().tolist())


def bits_of(model):
    return model.cluster_centers_.tobytes(), np.asarray(model.labels_).tobytes(), model.inertia_


def blobs(n=3000, d=4, k=5, spread=6.0, seed=0):
    rng = np.random.default_rng(seed)
    truth = rng.integers(k, size=n)
    return rng.normal(0, spread, (k, d))[truth] + rng.normal(size=(n, d)), truth


def customers(n, seed=0, gaps=0.05):
    """A table with three segments, gaps, a skewed column and a category."""
    import pandas as pd

    rng = np.random.default_rng(seed)
    segment = rng.integers(3, size=n)
    regions = np.array(["east", "north", "west"])[(segment + (rng.random(n) < 0.2)) % 3]
    table = pd.DataFrame(
        {
            "spend": np.exp(rng.normal(3 + 2 * segment, 0.6)).round(2),
            "visits": rng.poisson(np.array([30, 3, 12])[segment]).astype(float),
            "age": rng.normal(40, 9, n).round(),
            "region": regions,
        }
    )
    holes = rng.random(table.shape) < gaps
    return table.mask(holes & ~holes.all(axis=1, keepdims=True))


def documents(n=300, d=700, topics=4, seed=0):
    """Sparse counts of words, half of them from each row's own topic."""
    import scipy.sparse

    rng = np.random.default_rng(seed)
    words = rng.integers(d, size=(n, 30))
    words[:, :15] = words[:, :15] % 40 + 40 * rng.integers(topics, size=(n, 1))
    places = np.repeat(np.arange(n), 30), words.ravel()
    return scipy.sparse.coo_array((np.ones(words.size), places), (n, d)).tocsr()


def stored_rows(points):
    """All of them, as they are read."""
    return points.source.read((slice(0, points.n_rows),))


def store(path, rows, chunk_rows=None, **options):
    options.setdefault("chunks", (chunk_rows or len(rows), *rows.shape[1:]))
    config = {"write_empty_chunks": True}
    array = zarr.create_array(
        str(path), shape=rows.shape, dtype=rows.dtype, overwrite=True, config=config, **options
    )
    array[...] = rows
    return path


class CountingStore(dict):
    """The keys of a Zarr array in memory. `reads` is how often its chunks were fetched."""

    def __init__(self, rows, chunk_rows):
        self.fetched = Counter()
        self.array = zarr.create_array(self, data=rows, chunks=(chunk_rows, rows.shape[1]))
        self.fetched.clear()

    def __getitem__(self, key):
        self.fetched[key] += 1
        return super().__getitem__(key)

    @property
    def reads(self):
        [count] = {self.fetched[key] for key in self if key.startswith("c/")}
        return count


def write_job(folder, data, k=2, name="job", **sections):
    job = {"input": {"path": str(data)}, "model": {"n_clusters": k}, "output": {"report": False}}
    for section, keys in sections.items():
        job[section] = job.get(section, {}) | keys if isinstance(keys, dict) else keys
    path = Path(folder, f"{name}.yaml")
    path.write_text(json.dumps(job))
    return path


def cli(*arguments, code=0):
    with warnings.catch_warnings():  # Commands show warnings to the user, and go on.
        warnings.simplefilter("always", DataWarning)
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == code, result.output
    assert "Traceback" not in result.output
    return result


class Run:
    def __init__(self, summary):
        self.summary = summary
        self.status, self.folder = summary["status"], Path(summary["run_dir"])

    def read(self, name):
        return json.loads((self.folder / name).read_text())

    @property
    def labels(self):
        return zarr.open_group(self.folder / "labels.zarr", mode="r")["labels"][...]

    @property
    def iterations(self):
        """Those that this run worked through itself, as its log gives them."""
        return re.findall(r"INFO (.*teration \d+: .*)", (self.folder / "run.log").read_text())

    @property
    def centres(self):
        return [cluster["centre"] for cluster in self.read("metrics.json")["clusters"]]

    @property
    def bytes(self):
        """Every file of the model and the labels."""
        files = [*self.folder.glob("model.zarr/**/*"), *self.folder.glob("labels.zarr/**/*")]
        return {
            file.relative_to(self.folder): file.read_bytes() for file in files if file.is_file()
        }


def run(*arguments, code=0):
    return Run(json.loads(cli("run", *arguments, "--json", code=code).stdout))


def refusal(*arguments, code):
    return cli(*arguments, code=code).stderr.partition("Error: ")[2]
