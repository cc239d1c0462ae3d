"""The first pass over the rows: their count, moments and range."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from kmeans_dask.errors import DataError, EmptyInputError
from kmeans_dask.exact.arrays import UNWEIGHTED, Array, working_dtype
from kmeans_dask.exact.cluster_sums import plan_splitters
from kmeans_dask.exact.moments import Magnitudes, Moments
from kmeans_dask.runtime.chunks import Chunk
from kmeans_dask.runtime.memory import Load, Need
from kmeans_dask.runtime.passes import ChunkPass, Workspace
from kmeans_dask.runtime.view import View

#: Five sums of about ten limbs each, held twice while they merge.
_BYTES_PER_FEATURE = 800


class Profile(NamedTuple):
    plain: Moments
    weighted: Moments
    magnitudes: Magnitudes
    weight_magnitudes: Magnitudes | None  #: If there are weights.

    @property
    def n_rows(self) -> int:
        """Rows that were not skipped."""
        return int(self.plain.weight)


@dataclass(frozen=True)
class Profiling(ChunkPass[Profile, Profile]):
    name: str = field(compare=False)  #: Of the input.
    has_weights: bool
    reusable = True

    @classmethod
    def of(cls, view: View) -> "Profiling":
        return cls(view.dataset.rows.name, "weights" in view.dataset.sources)

    def compute(self, chunk: Chunk, workspace: Workspace) -> Profile:
        plain, magnitudes = workspace.device.describe(chunk.rows, UNWEIGHTED)
        if not self.has_weights:
            return Profile(plain, plain, magnitudes, None)
        weighted, _ = workspace.device.describe(chunk.rows, chunk.weights)
        return Profile(plain, weighted, magnitudes, Magnitudes.of(chunk.weights[:, None]))

    def merge(self, a: Profile, b: Profile) -> Profile:
        plain, magnitudes = a.plain.plus(b.plain), a.magnitudes.plus(b.magnitudes)
        if a.weight_magnitudes is None or b.weight_magnitudes is None:
            return Profile(plain, plain, magnitudes, None)
        weight_magnitudes = a.weight_magnitudes.plus(b.weight_magnitudes)
        return Profile(plain, a.weighted.plus(b.weighted), magnitudes, weight_magnitudes)

    def finish(self, partial: Profile) -> Profile:
        if partial.n_rows == 0:
            raise EmptyInputError(f"Every row of {self.name} has a missing value: none is left.")
        if partial.weighted.weight == 0:
            raise DataError("Every weight is zero. At least one row needs a weight above zero.")
        return partial

    def need(self, load: Load) -> Need:
        return Need(_BYTES_PER_FEATURE * load.n_features * load.threads)


def profile(view: View) -> Profile:
    return view.run(Profiling.of(view))


def splitters(view: View, found: Profile | None = None) -> Array:
    """How to cut weight × value, and the weight, into limbs that add exactly.

    `found` is the view's profile, if the caller has it.
    """
    found = found or profile(view)
    dtype = np.dtype(np.float64) if view.steps else view.dataset.rows.dtype
    return splitters_for(found.magnitudes, found.weight_magnitudes, dtype, view.n_rows)


def splitters_for(
    values: Magnitudes, weights: Magnitudes | None, dtype: np.dtype[Any], n_rows: int
) -> Array:
    largest = np.append(values.largest, 1.0)
    smallest = np.minimum(np.append(values.smallest, 1.0), largest)
    if weights:
        largest, smallest = largest * weights.largest, smallest * weights.smallest
    digits = 24 if weights is None and working_dtype(dtype) == np.float32 else 53
    finest = np.frexp(smallest)[1] - digits
    if weights is None and dtype.kind != "f":
        finest[:] = 0
    return plan_splitters(np.frexp(largest)[1], finest, n_rows)
