"""An executor that answers an assessment's passes from the shards, and reads no rows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from kmeans_dask.algorithms.gaps import CountGaps
from kmeans_dask.algorithms.outcomes import Costed, SumCosts
from kmeans_dask.algorithms.profile import Profiling
from kmeans_dask.algorithms.sampling import Draw, Picked, Sample
from kmeans_dask.algorithms.tallying import SumClusters, Summed
from kmeans_dask.analysis.agreement import Agreement
from kmeans_dask.analysis.description import SumInputs
from kmeans_dask.analysis.incremental.columns import join_results
from kmeans_dask.analysis.incremental.samples import Kept
from kmeans_dask.analysis.incremental.tallies import Tallies
from kmeans_dask.analysis.scores import Spreads, SumSpreads
from kmeans_dask.analysis.typical import TypicalRows
from kmeans_dask.data.dataset import Dataset
from kmeans_dask.errors import SettingError
from kmeans_dask.exact.sums import ExactSum
from kmeans_dask.model.model import Model
from kmeans_dask.runtime.executors.threads import ThreadExecutor
from kmeans_dask.runtime.passes import Pass
from kmeans_dask.runtime.settings import current_device
from kmeans_dask.runtime.steps import Steps, begins_with, digests
from kmeans_dask.runtime.writing import WriteRows


@dataclass(frozen=True, eq=False)
class Memory:
    """Of all the files together."""

    model: Model
    seed: int  #: Of the sample.
    tallies: Tallies
    kept: Kept
    folders: list[str]
    sizes: list[int]  #: Each file's rows.
    results: dict[str, tuple[int, ...]]  #: The arrays of labels, and the shape of a row in each.


def needs_rows() -> SettingError:
    return SettingError(
        "This needs every row, or another model or settings than the files were labelled with. "
        "Use open_points, or leave output.incremental out."
    )


class Recall(ThreadExecutor):
    def __init__(self, dataset: Dataset, memory: Memory) -> None:
        super().__init__(dataset, current_device(), threads=1)
        self._memory = memory

    def expect(self, pass_: Pass[Any, Any], steps: Steps) -> None:
        """There is no read to join."""

    def run(self, passes: Sequence[Pass[Any, Any]], steps: Steps) -> list[Any]:
        model = self._memory.model
        assigners = {getattr(pass_, "assigner", model.assigner).digest for pass_ in passes}
        has_our_steps = begins_with(digests(model.steps), digests(steps))
        if assigners != {model.assigner.digest} or not has_our_steps:
            raise needs_rows()
        return [self._answer(pass_, len(steps)) for pass_ in passes]

    def _answer(self, pass_: Pass[Any, Any], depth: int) -> Any:
        memory, tallies = self._memory, self._memory.tallies
        inputs, features = tallies.stages[0], tallies.stages[-1]
        match pass_:
            case Profiling():
                stage = features if depth == len(memory.model.steps) else inputs
                return pass_.finish(stage.profile)
            case CountGaps():
                return tallies.gaps
            case SumClusters():
                return Summed(tallies.cluster_sums(features), 0)
            case SumInputs():
                return tallies.cluster_sums(inputs)
            case SumCosts(about=None):
                return Costed(tallies.spreads.inertia, tallies.counts)
            case SumSpreads():
                return self._spreads_about(pass_)
            case TypicalRows():
                return pass_.finish(tallies.typical)
            case Agreement():
                return pass_.finish(tallies.contingency)
            case Draw(seed=memory.seed, score=None) if depth == 0:
                return Picked(self._drawn(pass_), int(tallies.counts.sum()))
            case WriteRows():
                return self._join_labels(pass_)
        raise needs_rows()

    def _drawn(self, draw: Draw) -> Sample:
        sample, cap = self._memory.kept
        size = draw.size if cap == math.inf else min(draw.size, len(sample.keys) - 1)
        return draw.first(size, Picked(sample, 0))

    def _spreads_about(self, pass_: SumSpreads) -> Spreads:
        """Every new row moves the means, so distances to them cannot be kept.

        Their squares follow from those to the centres. For the distances themselves, the kept rows
        show what the way from the centre to the mean adds, which is exact if they are all the rows.
        """
        (sample, cap), tallies, device = self._memory.kept, self._memory.tallies, self.device
        assigner, k, known = pass_.assigner, pass_.assigner.n_clusters, tallies.spreads
        _, sample = sample.images(self._memory.model.steps, device)
        labels, weights = assigner.labels(sample.rows, device), sample.weights
        squares = device.own_costs(sample.rows, pass_.means, labels)
        if cap == math.inf:
            within = device.total(weights * squares)
            distances = device.totals_by_label(weights * np.sqrt(squares), labels, k)
            return known._replace(squares_about_means=within, distances_to_means=distances)
        masses = tallies.stages[-1].sums.rounded()[:, -1]
        moves = masses * np.square(pass_.means - assigner.centres).sum(axis=1)
        gains = np.sqrt(squares) - np.sqrt(device.own_costs(sample.rows, assigner.centres, labels))
        weights = weights / np.minimum(1, weights * cap)
        sampled = np.bincount(labels, weights, k)
        mean_gains = np.bincount(labels, weights * gains, k) / np.where(sampled > 0, sampled, 1)
        return known._replace(
            squares_about_means=known.squares_about_means + ExactSum.of(-moves),
            distances_to_means=known.distances_to_means + ExactSum.of((masses * mean_gains)[None]),
        )

    def _join_labels(self, writing: WriteRows) -> None:
        memory = self._memory
        targets = {output.target.basename: output.target for output in writing.outputs}
        if any(memory.results.get(name) != array.shape[1:] for name, array in targets.items()):
            raise needs_rows()
        join_results(memory.folders, targets)
