"""`Model`, the immutable result of a fit, which estimators hold and which is saved and scored.

Rows pass through three forms. Raw rows are as the input stores them. Rows in the input's units have
been imputed and one-hot encoded, and centres are reported in that form. Features are rows after all
the transforms, and distances are measured between them.
"""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from kmeans_dask.backends.reference.arrays import Array
from kmeans_dask.engine import chunks, config
from kmeans_dask.errors import SettingError
from kmeans_dask.io.options import MissingMarkers
from kmeans_dask.io.source import Source
from kmeans_dask.model.assigners import Assigner, padded
from kmeans_dask.model.state import Iteration, SolverState
from kmeans_dask.model.transforms import Encoding, KernelTransform

#: The name of a category that was a timestamp or a time.
_TIME_OF_DAY = re.compile(r"^\d{4}-\d\d-\d\d \d\d:|^\d\d:\d\d:\d\d\.\d")


@dataclass(frozen=True, eq=False, kw_only=True)
class FeatureMap:
    """The columns of a fit's input, and the fitted transforms that take its rows to features."""

    n_features: int  #: The number of columns in a raw row.
    feature_names: tuple[str, ...] | None = None
    transforms: chunks.Transforms = ()
    markers: MissingMarkers = field(default_factory=MissingMarkers)

    @property
    def width(self) -> int:
        """The number of columns after all the transforms."""
        return chunks.width_after(self.transforms, self.n_features)

    @property
    def encoding(self) -> Encoding | None:
        """The transform that imputes and one-hot encodes, if there is one."""
        return next((t for t in self.transforms if isinstance(t, Encoding)), None)

    @property
    def kernel(self) -> KernelTransform | None:
        """The kernel's transform, if there is one. It is always the last transform."""
        return next((t for t in self.transforms if isinstance(t, KernelTransform)), None)

    @property
    def before_kernel(self) -> "FeatureMap":
        """The same map without the kernel's transform. Landmarks are in this map's features."""
        names, transforms = self.feature_names, self.transforms[: -1 if self.kernel else None]
        return FeatureMap(n_features=self.n_features, feature_names=names, transforms=transforms)

    @property
    def unit_transforms(self) -> chunks.Transforms:
        """The transforms after the encoding, which take rows in the input's units to features."""
        return chunks.split_encoding(self.transforms)[1]

    @property
    def keeps_means(self) -> bool:
        """Whether undoing the transforms on a mean of features gives the mean of the rows."""
        return all(transform.keeps_means for transform in self.unit_transforms)

    @property
    def input_names(self) -> tuple[str, ...]:
        """The names of the raw columns, or x0, x1 and so on if the input had no names."""
        return self.feature_names or tuple(f"x{j}" for j in range(self.n_features))

    @property
    def column_names(self) -> tuple[str, ...]:
        """The names of a centre's columns in the input's units, with one for each category."""
        return self.encoding.column_names(self.input_names) if self.encoding else self.input_names

    @property
    def categories(self) -> tuple[str, ...]:
        """The names of the raw columns that are one-hot encoded."""
        columns = self.encoding.categorical if self.encoding else ()
        return tuple(self.input_names[j] for j in columns)

    @property
    def is_category(self) -> Array:
        """A mask of the `column_names` that come from one-hot encoding."""
        if self.encoding is None:
            return np.zeros(self.n_features, bool)
        return np.isin(self.encoding.origins, self.encoding.categorical)

    @property
    def imputes(self) -> bool:
        """Whether the transforms fill in missing values."""
        return self.encoding is not None and self.encoding.fills is not None

    def in_columns(self, rows: Array, names: Sequence[str]) -> Array:
        """Rearrange rows whose columns are `names` into `column_names`. Absent columns get 0."""
        positions = {name: position for position, name in enumerate(names)}
        return padded(rows, np.float64)[:, [positions.get(name, -1) for name in self.column_names]]

    def features_of(self, rows: Array, what: str) -> Array:
        """Return the features of centres that a user gave in the input's units.

        Raise `SettingError` if a transform makes a centre unusable. `what` names the setting in
        that error.
        """
        backend = config.current_backend()
        for transform in self.unit_transforms:
            rows = transform.apply(rows, backend)
            if not backend.all_usable(rows):
                raise SettingError(f"A centre in {what} {transform.complaint}.")
        return rows

    def in_input_units(self, features: Array) -> Array:
        """Undo the transforms after the encoding. A kernel has no inverse: its `features` stay."""
        for transform in () if self.kernel else reversed(self.unit_transforms):
            features = transform.invert(features, config.current_backend())
        return features


class Baseline(NamedTuple):
    """Statistics of a fit's rows, against which drift is measured. Models store the field names."""

    means: Array  #: The mean of each column, in the input's units.
    spreads: Array  #: The standard deviation of each column, in the input's units.
    cost: float  #: The inertia, divided by the total weight of the rows.
    gaps: Array | None = None  #: With imputation, the fraction of missing values per raw column.


@dataclass(frozen=True, eq=False)
class FitRecord:
    """The history and the statistics of a fit. No label depends on them."""

    solver_state: SolverState  #: The solver's last state. Its centres are features.
    inertia: float
    sizes: Array  #: The number of rows in each cluster.
    total_weights: Array | None = None  #: The weight behind each centre so far, for `partial_fit`.
    eigengap: float | None = None  #: Only the adaptive kernel has an eigengap.
    baseline: Baseline | None = None  #: None for given centres, and for models from release 0.1.0.

    @classmethod
    def blank(cls, centres: Array) -> "FitRecord":
        """Return the record of centres that a user gave, which were not fitted to any rows."""
        sizes = np.zeros(len(centres), np.int64)
        return cls(SolverState(centres, centres, finished=True), float("nan"), sizes)

    def renumbered(self, order: Array) -> "FitRecord":
        """Return a copy of this record in which cluster `order[i]` has the number i."""
        weights = None if self.total_weights is None else self.total_weights[order]
        state = self.solver_state.reordered(order)
        return replace(self, solver_state=state, sizes=self.sizes[order], total_weights=weights)


@dataclass(frozen=True, eq=False, kw_only=True)
class Model(FeatureMap):
    """A fitted clustering: transforms, an assigner that labels their output, and a fit record."""

    assigner: Assigner
    record: FitRecord
    #: One input row for each cluster of a kernel model, whose centres are not in the input's space.
    representatives: Array | None = None

    @property
    def n_clusters(self) -> int:
        return self.assigner.n_clusters

    @property
    def has_kernel(self) -> bool:
        return self.kernel is not None

    @property
    def score_space(self) -> str:
        """The name that metrics.json gives to the space in which the scores are measured."""
        return "kernel" if self.kernel else "features"

    @functools.cached_property
    def centres(self) -> Array:
        """The centres in the input's units or, for a kernel model, in the kernel's features."""
        return self.in_input_units(self.assigner.centres)

    @property
    def prototypes(self) -> Array:
        """One point per cluster in the input's units: its centre, or its representative row."""
        return self.centres if self.representatives is None else self.representatives

    @functools.cached_property
    def history(self) -> tuple[Iteration, ...]:
        """The fit's iterations, with their centres in the same units as `centres`."""
        return self.record.solver_state.history_after(self.in_input_units)

    def in_centre_units(self, inputs: Array, features: Array) -> Array:
        """Return some rows in a form that can be compared with the reported centres.

        `inputs` are the rows in the input's units, and `features` are the same rows after all the
        transforms. The result is `inputs`, except under the cosine distance. Centres are only
        directions there, so the result is `features`, which have length 1, with the other
        transforms undone.
        """
        return self.in_input_units(features) if self.assigner.metric.has_unit_centres else inputs

    def result_name(self, name: str) -> str:
        """Return the name for an export's result, such as "label", that no input column has."""
        is_taken = name in map(str.lower, self.input_names)
        return self.result_name(f"{name}_") if is_taken else name

    def flat_rule(self, target: str) -> tuple[Array, Array]:
        """Return `Assigner.flat_rule` for an export, or raise if `target` cannot hold the model."""
        if self.kernel or not (rule := self.assigner.flat_rule()):
            name = "kernel of a KernelKMeans" if self.kernel else "tree of a HierarchicalKMeans"
            raise SettingError(f"{target} cannot express the {name}. Label the rows with predict.")
        for column, names in enumerate(self.encoding.names if self.encoding else ()):
            if any(map(_TIME_OF_DAY.search, names)):
                raise SettingError(
                    f"{target} cannot express the categories of {self.input_names[column]!r}. "
                    "Every program spells times in its own way. Make them plain text, and refit."
                )
        return rule

    def renumbered(self, order: Array) -> "Model":
        """Return a copy of this model in which cluster `order[i]` has the number i."""
        assigner, record = self.assigner.renumbered(order), self.record.renumbered(order)
        representatives = None if self.representatives is None else self.representatives[order]
        return replace(self, assigner=assigner, record=record, representatives=representatives)

    def with_centres(self, centres: Array) -> "Model":
        """Return a copy of this model with other centres, in the units of `Model.centres`.

        The copy keeps the fit record if the number of clusters is unchanged. Raise `SettingError`
        if the labels also depend on a tree or on offsets.
        """
        if not self.assigner.needs_only_centres:
            raise SettingError(
                "The centres of this model cannot be replaced, because its labels also depend on a "
                "tree or on offsets. For other centres, use KMeans.from_centers."
            )
        features, representatives = centres.copy(), self.representatives
        if representatives is None:
            features = self.features_of(features, "cluster_centers_")
        # Undoing and redoing the transforms rounds, so an unchanged centre keeps its old features.
        old = dict(zip(map(np.ndarray.tobytes, self.centres), self.assigner.centres, strict=True))
        for c, centre in enumerate(centres):
            features[c] = old.get(centre.tobytes(), features[c])
        if representatives is not None:
            representatives = nearest_rows(representatives, self.unit_transforms, features)
        record = FitRecord.blank(features)
        if len(centres) == self.n_clusters:
            state = replace(self.record.solver_state, centres=features)
            record = replace(self.record, solver_state=state)
        assigner = self.assigner.with_centres(features)
        return replace(self, assigner=assigner, record=record, representatives=representatives)


def nearest_rows(rows: Array, transforms: chunks.Transforms, centres: Array) -> Array:
    """Return, for each centre, the row of `rows` that is nearest to it after the transforms."""
    backend = config.current_backend()
    index = backend.centre_index(chunks.apply_transforms(transforms, rows, backend))
    return rows[index.nearest_few(centres, 1)[0][:, 0]]


#: An input with more unnamed columns is taken for an embedding, whose columns mean nothing alone.
_MAX_UNNAMED_COLUMNS = 64
#: The largest number of column means that metrics.json lists. They take about 20 MB of text.
_MAX_LISTED_MEANS = 2**20


def is_describable(source: Source, k: int) -> bool:
    """Return whether `k` clusters of these rows get names and column means in their metrics.

    They do not if the input has many unnamed columns, as an embedding has, or if there would be too
    many means to list.
    """
    has_meaning = bool(source.feature_names) or source.n_features <= _MAX_UNNAMED_COLUMNS
    return has_meaning and k * source.n_features <= _MAX_LISTED_MEANS
