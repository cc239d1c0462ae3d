"""Fitting a tree: it grows on a sample, and its leaves then descend on all the rows.

A row sees the leaves under several nodes, so leaves settle across the borders between those.
"""

from dataclasses import dataclass

from kmeans_dask import defaults
from kmeans_dask.algorithms.lloyd import lloyd
from kmeans_dask.algorithms.means import MeanUpdater
from kmeans_dask.algorithms.needs import USUAL_LIMBS, centres_need
from kmeans_dask.algorithms.sampling import draw_need
from kmeans_dask.algorithms.splitting import grow
from kmeans_dask.algorithms.summary import summaries
from kmeans_dask.exact.arrays import Array
from kmeans_dask.exact.draws import derive
from kmeans_dask.model.assigners import Assigner
from kmeans_dask.model.metrics import Metric
from kmeans_dask.model.progress import Descent
from kmeans_dask.model.tree import Tree
from kmeans_dask.runtime.memory import Load, Need
from kmeans_dask.runtime.view import View

#: Rows of the sample for each leaf. Wide rows get fewer, to stay within 128 MB of float32.
_ROWS_PER_LEAF, _FEWEST_PER_LEAF, _MOST_VALUES, _FEWEST_ROWS = 24, 4, 2**25, 2**13


def sample_rows(k: int, n_features: int) -> int:
    wanted = min(max(_ROWS_PER_LEAF * k, _FEWEST_ROWS), _MOST_VALUES // n_features)
    return max(wanted, _FEWEST_PER_LEAF * k)


class TreeUpdater(MeanUpdater):
    #: A leaf that went to a far row would lie outside the nodes that the row probes.
    relocates = False

    def __init__(self, view: View, tree: Tree) -> None:
        super().__init__(view, tree.metric)
        self._tree = tree

    def assigner_for(self, centres: Array, work_per_row: float | None = None) -> Assigner:
        self._tree = self._tree.with_centres(centres)
        self._tree.labeller(self.view.device)
        return self._tree


@dataclass(frozen=True)
class Growth:
    k: int
    branching: int | None = None  #: None to choose.
    n_probe: int = defaults.N_PROBE

    def need(self, n_rows: int, load: Load) -> Need:
        size = min(sample_rows(self.k, load.n_features), n_rows)
        return max(draw_need(size, load, is_capped=True), centres_need(self.k, load, USUAL_LIMBS))

    def tree(self, view: View, metric: Metric, seed: int) -> Tree:
        view.executor.require(self.need(view.n_rows, view.load))
        [sample] = summaries(view, metric, self.k, seed, [sample_rows(self.k, view.n_features)])
        nodes, parents = grow(view, sample, metric, self.k, self.branching, derive(seed, "grow"))
        return Tree(nodes[-1], metric, Tree.structure_of(nodes[:-1], parents, self.n_probe))

    def leaves(self, view: View, metric: Metric, seed: int) -> Array:
        """A start for a flat fit."""
        tree = self.tree(view, metric, seed)
        descent, rounds = Descent(tree.centres, tree.centres), defaults.TREE_MAX_ITER
        for state in lloyd(TreeUpdater(view, tree), descent, rounds, 0):
            descent = state
            view.listener.notice(f"Refined the start {state.iteration} of {rounds} times.")
        return descent.centres
