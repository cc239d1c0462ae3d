"""Fitting a tree: it grows on a sample, and its leaves then descend on all the rows.

A row sees the leaves under several nodes, so leaves settle across the borders between those.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from kmeans_dask import defaults
from kmeans_dask.algorithms.lloyd import lloyd, tolerance
from kmeans_dask.algorithms.means import MeanUpdater
from kmeans_dask.algorithms.needs import USUAL_LIMBS, centres_need
from kmeans_dask.algorithms.sampling import Draw, Sample, draw, draw_need
from kmeans_dask.algorithms.splitting import grow
from kmeans_dask.algorithms.summary import summaries
from kmeans_dask.algorithms.updates import Updater
from kmeans_dask.devices.interface import Device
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
#: `n_probe="auto"` takes the fewest of these that cost at most this share more than the most do.
_PROBES, _PROBE_LOSS, _USUAL_PROBES = (3, 4, 6, 8, 12, 16), 0.002, 6
#: Trials differ only in the rows that they mislabel, so few rows tell them apart.
_TRIAL_ROWS = 2048
#: Among many leaves some always move, so a small gain is the last. With this and the probes above,
#: embeddings end about as low as after ten flat iterations.
_LEAST_GAIN_PER_TOL = 4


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


def refine(updater: Updater, descent: Descent, max_iter: int, tol: float) -> Iterator[Descent]:
    """Lloyd's iterations, which also end when one gains little."""
    for state in lloyd(updater, descent, max_iter, tolerance(updater.view, tol)):
        *earlier, last = (entry.inertia for entry in state.history[-2:])
        if earlier and earlier[0] - last <= _LEAST_GAIN_PER_TOL * tol * last and tol:
            yield replace(state, finished=True)
            return
        yield state


@dataclass(frozen=True)
class Growth:
    k: int
    branching: int | None = None  #: None to choose, as for the next.
    n_probe: int | None = None

    def need(self, n_rows: int, load: Load) -> Need:
        size = min(sample_rows(self.k, load.n_features), n_rows)
        return max(draw_need(size, load, is_capped=True), centres_need(self.k, load, USUAL_LIMBS))

    def tree(self, view: View, metric: Metric, seed: int) -> Tree:
        view.executor.require(self.need(view.n_rows, view.load))
        trial = Draw.uniform(view, _TRIAL_ROWS, derive(seed, "probes"))
        if self.n_probe is None:
            view.expect(trial)
        [sample] = summaries(view, metric, self.k, seed, [sample_rows(self.k, view.n_features)])
        nodes, parents = grow(view, sample, metric, self.k, self.branching, derive(seed, "grow"))
        structure = Tree.structure_of(nodes[:-1], parents, self.n_probe or _USUAL_PROBES)
        tree = Tree(nodes[-1], metric, structure)
        return tree if self.n_probe else _with_enough_probes(tree, draw(view, trial), view.device)

    def leaves(self, view: View, metric: Metric, seed: int) -> Array:
        """A start for a flat fit."""
        tree = self.tree(view, metric, seed)
        descent = Descent(tree.centres, tree.centres)
        for state in refine(TreeUpdater(view, tree), descent, defaults.MAX_ITER, defaults.TOL):
            descent = state
            view.listener.notice(f"The start has the inertia {state.history[-1].inertia:.8g}.")
        return descent.centres


def _with_enough_probes(tree: Tree, sample: Sample, device: Device) -> Tree:
    def inertia(trial: Tree) -> float:
        costs = trial.costs(sample.rows, trial.labels(sample.rows, device), device)
        return float(device.total(costs * sample.weights))

    tree.labeller(device)  # Every trial shares what this prepares.
    enough = inertia(tree.probing(_PROBES[-1])) * (1 + _PROBE_LOSS)
    return next(trial for trial in map(tree.probing, _PROBES) if inertia(trial) <= enough)
