"""A fit as seen in two dimensions, through a sample. Plots and reports draw this."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from kmeans_dask import defaults
from kmeans_dask.chunked.chunks import through
from kmeans_dask.estimators.clusterer import Clusterer
from kmeans_dask.metrics.sample import means_of, sample_of
from kmeans_dask.numerics.arrays import Array
from kmeans_dask.numerics.codebook import Codebook
from kmeans_dask.numerics.columns import describe

_MOST_POINTS, _MOST_FRAMES = 2000, 30


class View(NamedTuple):
    axes: tuple[str, str]
    points: Array  #: (rows, 2)
    centres: Array  #: (frames, clusters, 2), or one frame if they cannot be followed here.


@dataclass(frozen=True, eq=False)
class Scene:
    """A frame is the centres after some iteration, and the sample's labels by those centres."""

    iterations: list[int]  #: Of each frame, from 0 for the start.
    labels: Array  #: (frames, rows)
    inputs: View
    features: View | None  #: For a kernel model.
    means: Array  #: (clusters, features) in the sample and the input's units.
    contrasts: Array  #: Those means less the overall mean, in standard deviations.


def scene_of(model: Clusterer, X: Any, *, random_state: int = defaults.SEED) -> Scene:
    """Sample X, and project it on its first two principal components if it is wider."""
    fitted, descent = model._fitted, model._descent
    with model._view(X) as points:
        sample, features = sample_of(points, len(fitted.centres), random_state)
    means = means_of(sample, fitted.labels.function(features.rows), model._places)
    columns = describe(sample.rows, sample.weights)
    contrasts = (means - columns.mean) / np.where(
        columns.squares, np.sqrt(columns.variance), np.inf
    )
    rows, mapped = sample.rows[:_MOST_POINTS], features.rows[:_MOST_POINTS]

    path = {e.iteration: e.centres for e in descent.history if e.centres is not None}
    path = {0: descent.initial, **path, descent.iteration: descent.centres}
    # Centres move most at first, so the frames are closest there.
    places = np.geomspace(1, len(path), _MOST_FRAMES).round().astype(int) - 1
    iterations = (
        list(path) if len(path) <= _MOST_FRAMES else [[*path][i] for i in np.unique(places)]
    )
    centres = np.array([path[i] for i in iterations])
    labels = np.array([fitted.geometry.assign(Codebook(frame), mapped) for frame in centres])

    names = list(getattr(model, "feature_names_in_", [f"x{j}" for j in range(rows.shape[1])]))
    if not hasattr(model, "representatives_"):
        if len(names) > 2 or getattr(model, "metric", "") == "cosine":
            inputs = _view(names, mapped, centres)
        else:
            inputs = _view(names, rows, np.array([fitted.in_input_units(c) for c in centres]))
        return Scene(iterations, labels, inputs, None, means, contrasts)
    scaling = fitted.steps[:-1] if len(names) > 2 else ()
    inputs = _view(names, through(scaling, rows), through(scaling, model._places)[None])
    features_view = _view(["feature 0", "feature 1"], mapped, centres)
    return Scene(iterations, labels, inputs, features_view, means, contrasts)


def _view(names: list[str], rows: Array, centres: Array) -> View:
    rows = rows.astype(float)
    if rows.shape[1] == 1:
        heights = np.random.default_rng(0).uniform(-1, 1, (len(rows), 1))
        flat = np.concatenate([centres, np.zeros_like(centres)], axis=-1)
        return View((names[0], "random spread"), np.hstack([rows, heights]), flat)
    if rows.shape[1] == 2:
        return View((names[0], names[1]), rows, centres)
    middle = rows.mean(axis=0)
    centred = (rows - middle) / (np.abs(rows - middle).max() or 1)
    axes = np.random.default_rng(0).normal(size=(rows.shape[1], min(rows.shape[1], 10)))
    for _ in range(6):  # Subspace iteration costs far less than a full decomposition.
        axes = np.linalg.qr(centred.T @ (centred @ axes))[0]
    variances, turn = np.linalg.eigh((centred @ axes).T @ (centred @ axes))
    axes, shares = axes @ turn[:, :-3:-1], variances[:-3:-1] / (np.square(centred).sum() or 1)
    first, second = (f"component {i + 1} ({abs(s):.0%} of variance)" for i, s in enumerate(shares))
    return View((first, second), (rows - middle) @ axes, (centres - middle) @ axes)
