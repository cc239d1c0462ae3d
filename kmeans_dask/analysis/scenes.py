"""A fit as seen in two dimensions, through a sample. Plots and reports draw this."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from kmeans_dask import defaults
from kmeans_dask.analysis.sample import sample_of
from kmeans_dask.estimators.base import model_of, open_like_fit
from kmeans_dask.estimators.clusterer import Clusterer
from kmeans_dask.exact.arrays import Array
from kmeans_dask.exact.sparse import SparseRows, dense
from kmeans_dask.model.metrics import COSINE
from kmeans_dask.model.progress import Descent
from kmeans_dask.runtime.steps import apply_steps

#: More points overlap on a page, and more frames would take a report past a few MB.
_MOST_POINTS, _MOST_FRAMES = 2000, 30
#: Subspace iteration costs far less than a full decomposition, and a picture needs few digits.
_SUBSPACE, _SUBSPACE_ITERATIONS = 10, 6
_COMPONENTS = ["component 1", "component 2"]


class Plane(NamedTuple):
    axes: tuple[str, str]
    points: Array  #: (rows, 2)
    centres: Array  #: (frames, clusters, 2), or one frame if they cannot be followed here.


@dataclass(frozen=True, eq=False)
class Scene:
    """A fit in two dimensions, from `scene_of`.

    A frame is the centres after some iteration, and the sample's labels by those centres.

    Attributes
    ----------
    iterations : of each frame, from 0 for the start
    labels : (frames, rows)
    inputs : the plane of the rows, with the names of its `axes`, its `points` and its `centres`
    features : the same after the kernel, or None without one
    means : (clusters, features), in the sample and the input's units
    contrasts : those means less the overall mean, in standard deviations
    """

    iterations: list[int]
    labels: Array
    inputs: Plane
    features: Plane | None
    means: Array
    contrasts: Array


def scene_of(model: Clusterer, X: Any, *, random_state: int = defaults.SEED) -> Scene:
    """Sample X, and project it on its first two principal components if it is wider."""
    fitted = model_of(model)
    assigner = fitted.assigner
    with open_like_fit(model, X).view() as raw:
        device = raw.device
        _, sample, features = sample_of(raw.through(*fitted.steps), fitted.n_clusters, random_state)
    means = sample.means(assigner.labels(features.rows, device), fitted.places, device)
    moments, _ = device.describe(sample.rows, sample.weights)
    spreads = np.where(moments.squares, np.sqrt(moments.variance), np.inf)
    contrasts = (means - moments.mean) / spreads

    rows, mapped = sample.rows[:_MOST_POINTS], features.rows[:_MOST_POINTS]
    frames = _frames(fitted.record.descent)
    centres = np.array(list(frames.values()))
    labels = np.array([assigner.with_centres(c).labels(mapped, device) for c in centres])

    names = list(fitted.column_names)
    in_features = None
    if fitted.has_kernel:
        scaling = fitted.transforms[:-1] if len(names) > 2 else ()
        places = apply_steps(scaling, fitted.places, device)
        axes = names if places.shape[1] == len(names) else _COMPONENTS
        inputs = _project(axes, apply_steps(scaling, rows, device), places[None])
        in_features = _project(["feature 0", "feature 1"], mapped, centres)
    elif len(names) > 2 or fitted.width < len(names) or assigner.metric.name == COSINE.name:
        inputs = _project(names if fitted.width == len(names) else _COMPONENTS, mapped, centres)
    else:
        inputs = _project(names, rows, np.array([fitted.in_input_units(c) for c in centres]))
    return Scene(list(frames), labels, inputs, in_features, means, contrasts)


def _frames(descent: Descent) -> dict[int, Array]:
    """Centres by iteration. They move most at first, so the frames are closest there."""
    path = {
        entry.iteration: entry.centres for entry in descent.history if entry.centres is not None
    }
    path = {0: descent.initial, **path, descent.iteration: descent.centres}
    if len(path) <= _MOST_FRAMES:
        return path
    shown = set(np.geomspace(1, len(path), _MOST_FRAMES).round())
    return {iteration: path[iteration] for place, iteration in enumerate(path, 1) if place in shown}


def _project(names: list[str], rows: Array, centres: Array) -> Plane:
    if rows.shape[1] == 1:
        heights = np.random.default_rng(0).uniform(-1, 1, (len(rows), 1))
        flat = np.concatenate([centres, np.zeros_like(centres)], axis=-1)
        return Plane((names[0], "random spread"), np.hstack([dense(rows), heights]), flat)
    if rows.shape[1] == 2:
        return Plane((names[0], names[1]), dense(rows), centres)
    centred, middle, reach, total = _centred(rows)
    axes = np.random.default_rng(0).normal(size=(rows.shape[1], min(rows.shape[1], _SUBSPACE)))
    for _ in range(_SUBSPACE_ITERATIONS):
        axes = np.linalg.qr(centred.T @ (centred @ axes))[0]
    variances, turn = np.linalg.eigh((centred @ axes).T @ (centred @ axes))
    axes, shares = axes @ turn[:, :-3:-1], variances[:-3:-1] / (total or 1)
    first, second = (f"component {i + 1} ({abs(s):.0%} of variance)" for i, s in enumerate(shares))
    return Plane((first, second), reach * (centred @ axes), (centres - middle) @ axes)


class _Centred(NamedTuple):
    rows: Any  #: Less their middle, and over their reach. Sparse ones are only an operator.
    middle: Array
    reach: float
    squares: float


def _centred(rows: Array) -> _Centred:
    if isinstance(rows, SparseRows):
        from scipy.sparse.linalg import aslinearoperator as operator

        reach = np.abs(rows.values).max(initial=0) or 1
        matrix = rows.to_scipy() / reach
        middle = matrix.mean(axis=0)
        shift = operator(np.ones((len(rows), 1))) @ operator(middle[None])
        squares = np.vdot(matrix.data, matrix.data) - len(rows) * np.vdot(middle, middle)
        return _Centred(operator(matrix) - shift, reach * middle, reach, squares)
    rows = dense(rows)  # A copy, which is then centred in place.
    rows -= (middle := rows.mean(axis=0))
    rows /= (reach := max(rows.max(), -rows.min()) or 1)
    return _Centred(rows, middle, reach, float(np.vdot(rows, rows)))
