"""The one sample behind the silhouette, the matching of clusters and the plots."""

from typing import NamedTuple

from kmeans_dask.algorithms.sampling import Draw, Sample, draw
from kmeans_dask.exact.draws import derive
from kmeans_dask.runtime.steps import apply_steps
from kmeans_dask.runtime.view import View

#: A mean silhouette of 4,096 rows is good to about 0.01. Its cost grows with their square.
_FEWEST_ROWS, _MOST_ROWS, _ROWS_PER_CLUSTER = 4096, 20_000, 20
#: Wide rows get fewer, to stay within 64 MB as features, but enough to meet every cluster.
_MOST_VALUES, _FEWEST_WIDE_ROWS = 2**23, 256


class PairedSample(NamedTuple):
    """The same rows three times."""

    stored: Sample  #: With their gaps, and codes for categories.
    inputs: Sample  #: Encoded, and so in the units of the centres.
    features: Sample


def score_rows(k: int, n_features: int) -> int:
    wanted = min(max(_FEWEST_ROWS, _ROWS_PER_CLUSTER * k), _MOST_ROWS)
    return min(wanted, max(_MOST_VALUES // n_features, _FEWEST_WIDE_ROWS, 2 * k))


def sample_seed(seed: int) -> int:
    return derive(seed, "scores")


def score_draw(raw: View, k: int, seed: int) -> Draw:
    size = score_rows(k, raw.n_features)
    return Draw.uniform(raw, size, sample_seed(seed), reusable=True)


def sample_of(view: View, k: int, seed: int) -> PairedSample:
    """Open points draw it only once."""
    stored = draw(view.raw, score_draw(view.raw, k, seed))
    usable, features = stored.images(view.steps, view.device)
    stored = stored if usable.all() else stored.take(usable)
    inputs = stored._replace(rows=apply_steps(view.encoded.steps, stored.rows, view.device))
    return PairedSample(stored, inputs, features)
