"""A fitted model, apart from any estimator: steps, a geometry and centres."""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from kmeans_dask.algorithms.geometry import Geometry
from kmeans_dask.chunked.chunks import Step
from kmeans_dask.chunked.results import PerRow
from kmeans_dask.features.adaptive import Embedding
from kmeans_dask.features.classical import KernelMap
from kmeans_dask.features.directions import UnitLength
from kmeans_dask.features.scaling import Scaling
from kmeans_dask.features.whitening import Whitening
from kmeans_dask.numerics.arrays import Array
from kmeans_dask.numerics.codebook import Codebook

#: The names under which steps are saved.
STEPS: dict[str, type[Step]] = {
    "scaling": Scaling,
    "unit length": UnitLength,
    "whitening": Whitening,
    "kernel map": KernelMap,
    "embedding": Embedding,
}


def step_to_tree(step: Step) -> dict[str, Any]:
    kind = next(name for name, cls in STEPS.items() if type(step) is cls)
    return {"kind": kind} | {
        f.name: getattr(step, f.name) for f in dataclasses.fields(step) if f.init
    }


def step_from_tree(tree: dict[str, Any]) -> Step:
    return STEPS[tree["kind"]](**{key: value for key, value in tree.items() if key != "kind"})


def own_distances(geometry: Geometry, book: Codebook, rows: Array) -> Array:
    return geometry.as_distance(geometry.own_costs(book, rows))


@dataclass(frozen=True, eq=False)
class Fitted:
    steps: tuple[Step, ...]
    geometry: Geometry
    centres: Array  #: In the space that the steps lead to.

    def __reduce__(self) -> tuple[Any, ...]:
        return Fitted, (self.steps, self.geometry, self.centres)

    @functools.cached_property
    def book(self) -> Codebook:
        return Codebook(self.centres)

    def in_input_units(self, centres: Array) -> Array:
        """Centres as the input would show them, unless a step cannot be undone."""
        rows: Array | None = centres
        for step in reversed(self.steps):
            rows = None if rows is None else step.invert(rows)
        return centres if rows is None else rows

    @property
    def labels(self) -> PerRow:
        return PerRow(functools.partial(self.geometry.assign, self.book), np.int32)

    @property
    def distances(self) -> PerRow:
        function = functools.partial(self.geometry.distances, self.centres)
        return PerRow(function, np.float64, (len(self.centres),))

    @property
    def own_distances(self) -> PerRow:
        return PerRow(functools.partial(own_distances, self.geometry, self.book), np.float64)
