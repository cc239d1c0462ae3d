"""`Model`: what is saved, scored and plotted. It never changes: an edit gives a new one."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from kmeans_dask.backends.reference.arrays import Array
from kmeans_dask.engine.chunks import Transforms, apply_transforms, split_encoding, width_after
from kmeans_dask.engine.config import current_backend
from kmeans_dask.errors import SettingError
from kmeans_dask.io.options import MissingMarkers
from kmeans_dask.io.source import Source
from kmeans_dask.model.assigners import COSINE, Assigner
from kmeans_dask.model.state import Iteration, SolverState
from kmeans_dask.model.transforms import Encoding


@dataclass(frozen=True, eq=False, kw_only=True)
class FeatureMap:
    """The input that was fitted, and the steps from its rows to features."""

    n_features: int
    feature_names: tuple[str, ...] | None = None
    transforms: Transforms = ()
    markers: MissingMarkers = field(default_factory=MissingMarkers)

    @property
    def width(self) -> int:
        return width_after(self.transforms, self.n_features)

    @property
    def encoding(self) -> Encoding | None:
        return next(
            (transform for transform in self.transforms if isinstance(transform, Encoding)), None
        )

    @property
    def unit_transforms(self) -> Transforms:
        """The steps from the input's units to the features."""
        return split_encoding(self.transforms)[1]

    @property
    def keeps_means(self) -> bool:
        """Whether the mean of some features, taken back to the input's units, is the rows' mean."""
        return all(transform.keeps_means for transform in self.unit_transforms)

    @property
    def input_names(self) -> tuple[str, ...]:
        return self.feature_names or tuple(f"x{j}" for j in range(self.n_features))

    @property
    def column_names(self) -> tuple[str, ...]:
        """Of a centre in the input's units. Each category has a column, for its share."""
        return self.encoding.column_names(self.input_names) if self.encoding else self.input_names

    @property
    def categories(self) -> tuple[str, ...]:
        """The names of the input's columns that hold them."""
        return (
            tuple(self.input_names[j] for j in self.encoding.categorical) if self.encoding else ()
        )

    @property
    def is_category(self) -> Array:
        """Which of `column_names` are those of categories."""
        if self.encoding is None:
            return np.zeros(self.n_features, bool)
        return np.isin(self.encoding.origins, self.encoding.categorical)

    @property
    def imputes(self) -> bool:
        return self.encoding is not None and self.encoding.fills is not None

    def in_columns(self, rows: Array, names: Sequence[str]) -> Array:
        """Rows with those columns, in the order of ours. A category that they lack has no share."""
        places = {name: place for place, name in enumerate(names)}
        padded = np.column_stack([rows, np.zeros(len(rows))])
        return padded[:, [places.get(name, -1) for name in self.column_names]]

    def features_of(self, rows: Array, what: str) -> Array:
        """For a few rows in the input's units that the caller gave, which messages call `what`."""
        backend = current_backend()
        for transform in self.unit_transforms:
            rows = transform.apply(rows, backend)
            if not backend.all_usable(rows):
                raise SettingError(f"A centre in {what} {transform.complaint}.")
        return rows

    def in_input_units(self, features: Array) -> Array:
        """Features as the input would show them, or as they are if a step cannot be undone."""
        rows = features
        for transform in reversed(self.transforms):
            inverted = transform.invert(rows, current_backend())
            if inverted is None:
                return features
            rows = inverted
        return rows


class Baseline(NamedTuple):
    """The rows of a fit, with which later rows are compared."""

    means: Array  #: Of each column, in the input's units.
    spreads: Array  #: Their standard deviations.
    cost: float  #: The inertia for each unit of weight.
    gaps: Array | None = None  #: If they are filled in, their share in each of the input's columns.


@dataclass(frozen=True, eq=False)
class FitRecord:
    """What the fit saw. No label depends on it."""

    solver_state: SolverState  #: In the space of the features.
    inertia: float
    sizes: Array
    masses: Array | None = None  #: The weight that each centre has met, for `partial_fit`.
    eigengap: float | None = None
    baseline: Baseline | None = None  #: Models of 0.1.0 have none.

    @classmethod
    def blank(cls, centres: Array) -> "FitRecord":
        """For centres that were given, and have met no rows."""
        sizes = np.zeros(len(centres), np.int64)
        return cls(SolverState(centres, centres, finished=True), float("nan"), sizes)

    def renumbered(self, order: Array) -> "FitRecord":
        masses = None if self.masses is None else self.masses[order]
        solver_state = self.solver_state.reordered(order)
        return replace(self, solver_state=solver_state, sizes=self.sizes[order], masses=masses)


@dataclass(frozen=True, eq=False, kw_only=True)
class Model(FeatureMap):
    """Fitted steps, then an assigner."""

    assigner: Assigner
    record: FitRecord
    #: With a kernel, whose centres have no place in the input: a row for each cluster.
    representatives: Array | None = None

    @property
    def n_clusters(self) -> int:
        return self.assigner.n_clusters

    @property
    def has_kernel(self) -> bool:
        return self.representatives is not None

    @functools.cached_property
    def centres(self) -> Array:
        """In the input's units, unless there is a kernel."""
        return self.in_input_units(self.assigner.centres)

    def comparable(self, inputs: Array, features: Array) -> Array:
        """Rows in the units of `places`. For the cosine distance those are directions."""
        return self.in_input_units(features) if self.assigner.metric.name == COSINE.name else inputs

    @property
    def places(self) -> Array:
        """A point in the input's space for each cluster."""
        return self.centres if self.representatives is None else self.representatives

    @functools.cached_property
    def history(self) -> tuple[Iteration, ...]:
        """In the units of `centres`."""
        return tuple(
            e if e.centres is None else replace(e, centres=self.in_input_units(e.centres))
            for e in self.record.solver_state.history
        )

    def renumbered(self, order: Array) -> "Model":
        """The same, but that cluster `order[i]` has the number i."""
        return replace(
            self,
            assigner=self.assigner.renumbered(order),
            record=self.record.renumbered(order),
            representatives=None if self.representatives is None else self.representatives[order],
        )

    def with_centres(self, centres: Array) -> "Model":
        """With other `centres`. The fit's record stays if their number does."""
        if self.assigner.structure:
            raise SettingError(
                "This model's labels depend on a tree or on offsets, which fit only its own "
                "centres. For other centres, use KMeans.from_centers."
            )
        features, representatives = centres.copy(), self.representatives
        if representatives is None:
            features = self.features_of(features, "cluster_centers_")
        # The way through the steps and back rounds, so a centre that stays keeps its old bits.
        old = {centre.tobytes(): c for c, centre in enumerate(self.centres)}
        for c, centre in enumerate(centres):
            if centre.tobytes() in old:
                features[c] = self.assigner.centres[old[centre.tobytes()]]
        if representatives is not None:
            representatives = nearest_rows(representatives, self.unit_transforms, features)
        record = FitRecord.blank(features)
        if len(centres) == self.n_clusters:
            record = replace(
                self.record, solver_state=replace(self.record.solver_state, centres=features)
            )
        assigner = self.assigner.with_centres(features)
        return replace(self, assigner=assigner, record=record, representatives=representatives)


def nearest_rows(rows: Array, transforms: Transforms, centres: Array) -> Array:
    """For each centre, the one of `rows` whose features are nearest."""
    backend = current_backend()
    search = backend.search(apply_transforms(transforms, rows, backend))
    return rows[search.nearest_few(centres, 1)[0][:, 0]]


#: More columns than this without names are those of an embedding, and mean nothing one by one.
_MOST_UNNAMED_COLUMNS = 64
#: The most means that metrics.json lists, which take about 20 MB of text.
_MOST_LISTED_MEANS = 2**20


def is_describable(source: Source, k: int) -> bool:
    """Return whether `k` clusters of these rows get names and column means in their metrics."""
    has_meaning = bool(source.feature_names) or source.n_features <= _MOST_UNNAMED_COLUMNS
    return has_meaning and k * source.n_features <= _MOST_LISTED_MEANS
