"""Reading Gagolewski's clustering suite (DOI 10.5281/zenodo.7088171), which users fetch."""

from pathlib import Path

import numpy as np
from scipy.spatial.distance import cdist
from sklearn.metrics import adjusted_rand_score

from benchmarks.contenders import Array

NON_CONVEX = [
    "atom", "lsun", "target", "wingnut", "line", "ring_noisy", "zigzag", "compound", "flame",
    "jain", "pathbased", "circles", "isolation", "labirynth", "mk2", "windows", "z2",
    "chameleon_t4_8k", "chameleon_t7_10k", "hdbscan",
]  # fmt: skip
HARD_CONVEX = ["s1", "s3", "a1", "a3", "unbalance", "birch1"]


def load(folder: Path, name: str) -> tuple[Array, Array, int]:
    """Rows, labels from 1 with 0 for noise, and k."""
    [path] = folder.glob(f"*/{name}.data.gz")
    rows = np.loadtxt(path, ndmin=2)
    truth = np.loadtxt(path.with_name(f"{name}.labels0.gz"), dtype=int)
    return rows, truth, int(truth.max())


def agreement(truth: Array, labels: Array) -> float:
    return adjusted_rand_score(truth[truth > 0], labels[truth > 0])


def finds_all(centres: Array, rows: Array, truth: Array) -> bool:
    """Whether no true mean and no centre is left out when each maps to its nearest."""
    gaps = cdist(centres, [rows[truth == c].mean(axis=0) for c in range(1, truth.max() + 1)])
    return all(len(set(gaps.argmin(axis))) == len(centres) for axis in (0, 1))
