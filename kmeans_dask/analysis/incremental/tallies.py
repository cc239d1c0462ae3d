"""All that scores need of some rows, in a form that adds up exactly from file to file."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from kmeans_dask.algorithms.gaps import expect_gaps, gap_counts
from kmeans_dask.algorithms.lowest import Entries
from kmeans_dask.algorithms.profile import Profile, Profiling, splitters
from kmeans_dask.analysis.agreement import Agreement, Contingency
from kmeans_dask.analysis.description import SumInputs
from kmeans_dask.analysis.scores import Spreads, SumSpreads
from kmeans_dask.analysis.typical import TypicalRows
from kmeans_dask.exact.arrays import Array
from kmeans_dask.exact.cluster_sums import ClusterSums
from kmeans_dask.exact.sums import LIMB_BITS, ExactSum
from kmeans_dask.model.assigners import Assigner
from kmeans_dask.runtime.memory import Load, Need
from kmeans_dask.runtime.passes import Accumulator, Pass, Workspace
from kmeans_dask.runtime.view import View


class Stage(NamedTuple):
    """The rows after some steps."""

    profile: Profile
    sums: ExactSum  #: (clusters, columns + 1). The last column sums the weights.


class Tallies(NamedTuple):
    stages: list[Stage]  #: In the input's units and then, if those differ, as features.
    counts: Array
    spreads: Spreads  #: With the model's centres for means.
    typical: Entries
    pairs: Array  #: Rows of a cluster, a known label, and how often the two meet.
    gaps: Array | None  #: As from `CountGaps`.

    def from_row(self, first: int) -> "Tallies":
        return self._replace(typical=self.typical._replace(indices=self.typical.indices + first))

    def plus(self, other: "Tallies", assigner: Assigner) -> "Tallies":
        profiling = Profiling("", has_weights=True)
        stages = [
            Stage(profiling.merge(ours.profile, theirs.profile), ours.sums + theirs.sums)
            for ours, theirs in zip(self.stages, other.stages, strict=True)
        ]
        return Tallies(
            stages,
            self.counts + other.counts,
            SumSpreads(assigner, assigner.centres).merge(self.spreads, other.spreads),
            TypicalRows(assigner).merge(self.typical, other.typical),
            _as_pairs(Agreement(assigner).merge(self.contingency, other.contingency)),
            None if self.gaps is None else self.gaps + other.gaps,
        )

    @property
    def contingency(self) -> Contingency:
        return Contingency(*self.pairs.T)

    def cluster_sums(self, stage: Stage) -> ClusterSums:
        """Each limb of an exact sum is a float64 without rounding. The largest come first."""
        places = stage.sums.lowest + np.arange(len(stage.sums.limbs))
        limbs = np.ldexp(stage.sums.limbs, LIMB_BITS * places[:, None, None])
        limbs = np.ascontiguousarray(limbs[::-1].swapaxes(0, 1))
        return ClusterSums(limbs, self.counts, np.empty((0, limbs.shape[2])))


@dataclass(frozen=True, eq=False)
class _Unfinished(Pass[Any, Any]):
    """Another pass's partial result. One file may lack what only the whole input must have."""

    inner: Pass[Any, Any]
    reusable = True

    def start(self, workspace: Workspace) -> Accumulator[Any]:
        return self.inner.start(workspace)

    def merge(self, a: Any, b: Any) -> Any:
        return self.inner.merge(a, b)

    def finish(self, partial: Any) -> Any:
        return partial

    def need(self, load: Load) -> Need:
        return self.inner.need(load)


def tallies_of(view: View, assigner: Assigner, writing: Pass[Any, Any]) -> Tallies:
    """In two reads, of which the second also writes the labels."""
    views = [view.encoded, view] if view.encoded.steps != view.steps else [view]
    profiling = _Unfinished(Profiling.of(view))
    views[0].expect(profiling)
    expect_gaps(view)
    profiles = [each.run(profiling) for each in reversed(views)][::-1]
    summing = [
        SumInputs(assigner, splitters(each, found), len(each.steps))
        for each, found in zip(views, profiles, strict=True)
    ]
    spreads, typical, contingency, _, *sums = view.run_together(
        SumSpreads(assigner, assigner.centres),
        _Unfinished(TypicalRows(assigner)),
        _Unfinished(Agreement(assigner)),
        writing,
        *summing,
    )
    totals = (ExactSum.of(own.limbs.swapaxes(0, 1)) for own in sums)
    stages = list(map(Stage, profiles, totals))
    return Tallies(
        stages, sums[0].counts, spreads, typical, _as_pairs(contingency), gap_counts(view)
    )


def _as_pairs(contingency: Contingency) -> Array:
    return np.stack(contingency, axis=1, dtype=float)
