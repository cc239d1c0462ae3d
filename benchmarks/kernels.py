"""The adaptive kernel beside k-means, spectral clustering, Genie and a Gaussian mixture."""

import functools
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
import sklearn.cluster
import zarr
from genieclust import Genie
from sklearn.datasets import load_digits, make_circles, make_moons
from sklearn.kernel_approximation import Nystroem
from sklearn.metrics import adjusted_rand_score
from sklearn.mixture import GaussianMixture
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, scale

from benchmarks import awkward, families, suite
from benchmarks.awkward import Labelled
from benchmarks.contenders import Array
from benchmarks.harness import print_header, print_row, released, run_sections, timed
from kmeans_dask import KernelKMeans, KMeans, load_model, write_example


def _two_columns_or_more(rows: Array) -> Array:
    """Genie refuses a single column."""
    return rows if rows.shape[1] > 1 else np.pad(rows, ((0, 0), (0, 1)))


METHODS = {
    "KernelKMeans": lambda k, seed: KernelKMeans(k, random_state=seed),
    "KMeans": lambda k, seed: KMeans(k, random_state=seed),
    "Spectral": lambda k, seed: sklearn.cluster.SpectralClustering(
        k, affinity="nearest_neighbors", random_state=seed
    ),
    "Genie": lambda k, seed: make_pipeline(FunctionTransformer(_two_columns_or_more), Genie(k)),
    "Gaussian mixture": lambda k, seed: GaussianMixture(k, random_state=seed),
}
#: Release 0.1.0, whose kernel never fell back to plain k-means.
_EARLIER = "0b2637b"
#: These peers take minutes on more rows, so they are fitted and scored on the first of them.
_MOST_ROWS = {"Spectral": 5000, "Genie": 100_000}


def _scores(method: str, rows: Array, truth: Array) -> list[float]:
    """The ARI of each of five seeds."""
    rows, truth = rows[: _MOST_ROWS.get(method)], truth[: _MOST_ROWS.get(method)]
    models = (METHODS[method](int(truth.max()), seed) for seed in range(5))
    return [suite.agreement(truth, model.fit_predict(rows)) for model in models]


_FIT = """
import pickle, sys
from kmeans_dask import KernelKMeans
rows, k = pickle.load(sys.stdin.buffer)
labels = [KernelKMeans(k, random_state=seed).fit_predict(rows) for seed in range(5)]
pickle.dump(labels, sys.stdout.buffer)
"""


def _earlier(folder: str, rows: Array, truth: Array) -> list[float]:
    """The same scores for the release whose source is in `folder`."""
    command, given = [sys.executable, "-Wignore", "-c", _FIT], (rows, int(truth.max()))
    found = subprocess.check_output(command, input=pickle.dumps(given), cwd=folder)
    return [suite.agreement(truth, labels) for labels in pickle.loads(found)]


def _table(groups: Iterable[tuple[str, Iterable[Labelled]]]) -> None:
    """Print a line for each group of sets, with each method's mean ARI on them."""
    print_header(["ARI, mean of five seeds", *METHODS, "Release 0.1.0", "Steady"])
    table, steady = [], []
    with released(_EARLIER) as folder:
        for name, sets in groups:
            scores = np.array(
                [[*(_scores(m, *data) for m in METHODS), _earlier(folder, *data)] for data in sets]
            )
            is_steady = np.ptp(scores[:, 0], axis=1) <= 0.1
            table.append(scores.mean(axis=(0, 2)))
            steady.extend(is_steady)
            print_row([name, *(f"{x:.3f}" for x in table[-1]), f"{sum(is_steady)}/{len(scores)}"])
    means = (f"{x:.3f}" for x in np.mean(table, axis=0))
    print_row(["Mean", *means, f"{sum(steady)}/{len(steady)}"])


def _from_suite(folder: Path, names: Iterable[str]) -> Iterator[tuple[str, list[Labelled]]]:
    return ((name, [suite.load(folder, name)[:2]]) for name in names)


def shapes(folder: Path) -> None:
    _table(_from_suite(folder, suite.NON_CONVEX))


def convex(folder: Path) -> None:
    _table(_from_suite(folder, [*suite.HARD_CONVEX, "r15", "hepta"]))


def _real_sets(folder: Path) -> Iterator[tuple[str, list[Labelled]]]:
    yield from _from_suite(folder, ["graph", "fuzzyx", "iris5", "h2mg_16_40", "g2mg_32_50"])
    for name, [(rows, truth)] in _from_suite(folder, ["wine", "wdbc"]):
        yield name, [(rows, truth)]
        yield f"{name}, scaled", [(scale(rows), truth)]
    rows, truth = load_digits(return_X_y=True)
    yield "digits", [(rows, truth + 1)]


def tables(folder: Path) -> None:
    _table(_real_sets(folder))


def awkward_sets() -> None:
    _table((name, [draw(np.random.default_rng(0))]) for name, draw in awkward.SETS.items())


def development() -> None:
    _table((family.__name__, families.members(family)) for family in families.DEVELOPMENT)


def held_out() -> None:
    _table((family.__name__, families.members(family)) for family in families.HELD_OUT)


def _disc_in_ring(n_samples: int, random_state: int) -> tuple[Array, Array]:
    with tempfile.TemporaryDirectory() as folder:
        write_example("disc-in-ring", f"{folder}/x.zarr", rows=n_samples, seed=random_state)
        group = zarr.open_group(f"{folder}/x.zarr", mode="r")
        return group["points"][...], group["labels"][...]


_LARGE: dict[str, Callable[..., tuple[Array, Array]]] = {
    "circles, noise 0.05": functools.partial(make_circles, noise=0.05, factor=0.5),
    "circles, noise 0.08": functools.partial(make_circles, noise=0.08, factor=0.5),
    "moons, noise 0.05": functools.partial(make_moons, noise=0.05),
    "moons, noise 0.10": functools.partial(make_moons, noise=0.1),
    "disc in a ring": _disc_in_ring,
}


def _one_million(name: str) -> None:
    (rows, truth), (new, new_truth) = (_LARGE[name](10**6, random_state=seed) for seed in (0, 1))
    seconds, model = timed(lambda: KernelKMeans(2).fit(rows))
    with tempfile.TemporaryDirectory() as folder:
        model.save(f"{folder}/model.zarr")
        later = load_model(f"{folder}/model.zarr").predict(new)
    peer = make_pipeline(
        Nystroem(n_components=300, random_state=0), sklearn.cluster.KMeans(2, random_state=0)
    )
    theirs, labels = timed(lambda: peer.fit_predict(rows), 1)
    pairs = (truth, model.labels_), (new_truth, later), (truth, labels)
    scores = (f"{adjusted_rand_score(*pair):.4f}" for pair in pairs)
    print_row([name, *scores, seconds, theirs, theirs / seconds])


def million() -> None:
    scores = ["ARI", "ARI on new rows", "scikit-learn's ARI"]
    print_header(["A million rows", *scores, "Seconds", "scikit-learn's seconds", "Ratio"])
    for name in _LARGE:
        _one_million(name)


if __name__ == "__main__":
    run_sections(__doc__, shapes, convex, tables, awkward_sets, development, held_out, million)
