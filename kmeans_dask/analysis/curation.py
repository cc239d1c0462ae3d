"""Curates rows with a fitted model: finds those to remove, and samples evenly from the others.

A row is removed if it nearly duplicates another row, or is near a row of another input. To find
those, one scan shuffles the rows into scratch files, in buckets of whole clusters
(engine/shuffle.py). Workers compare the rows of each bucket (near_rows.py), and write what they
find to further scratch files, sorted by row number. Later scans read those, so the client never
holds the results.
"""

import contextlib
import functools
import itertools
import math
import uuid
from bisect import bisect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import dask
import numpy as np
from dask.task_spec import DataNode, Task

from kmeans_dask import defaults
from kmeans_dask.analysis import near_rows
from kmeans_dask.analysis.near_rows import PAIR, Comparer, Found, Segments, rows_of
from kmeans_dask.backends.reference.arrays import Array, ceil_div, derive, uniforms
from kmeans_dask.engine import config, shuffle
from kmeans_dask.engine.chunks import Chunk, Reader, Transforms
from kmeans_dask.engine.executor import InputBlocks
from kmeans_dask.engine.memory import MemoryEstimate, Workload
from kmeans_dask.engine.points import Points
from kmeans_dask.engine.reductions import ChunkReduction, Workspace
from kmeans_dask.engine.row_results import PerRow, RowValues, cells_of
from kmeans_dask.engine.shuffle import Regroup, RunFile, bucket_segments, scratch_in
from kmeans_dask.errors import DataError, SettingError, did_you_mean
from kmeans_dask.estimators import checks, opening
from kmeans_dask.estimators.base import model_of
from kmeans_dask.estimators.clusterer import Clusterer
from kmeans_dask.io import formats, source
from kmeans_dask.io.columns import Column
from kmeans_dask.io.filesystems import Location, absolute
from kmeans_dask.io.formats.in_memory import in_arrow
from kmeans_dask.model.assigners import Assigner, Labels, Metric, NearestCentre
from kmeans_dask.model.model import Model
from kmeans_dask.progress import tracked
from kmeans_dask.solvers.sampling import LowestByGroup, RowsByGroup, ranks_within

Item = TypeVar("Item")
#: Buckets differ in size, so there are enough of them for an average one to fill half a run.
_BUCKETS_PER_RUN = 2
#: A scan reads the results of this many rows at once. They take at most 32 MB for each probe.
_RANGE_ROWS = 2**20
#: The nearest row is measured for a sample of this size: enough to see a fraction of 1% at the
#: least, and to know any fraction within 0.7 points at the most.
_FEWEST_MEASURED, _MOST_MEASURED = 500, 20_000
#: Between those sizes, the sample takes this many comparisons for each row of the input, or else
#: this many terms in all. Both are a small part of the search.
_COMPARISONS_PER_ROW, _FREE_TERMS = 10, 2**31
#: The multiples of the threshold for which the duplicates are estimated, and the pairs to show.
_MULTIPLES, _PAIRS_EACH = (0.1, 0.25, 0.5, 0.75, 1, 1.5, 2, 3, 5), 2


def find_duplicates(
    model: Clusterer,
    X: Any,
    threshold: float = 0.05,
    *,
    priority: Any = None,
    n_probe: int = 1,
    scratch: Location | None = None,
) -> Any:
    """Find, for each row, the best row within a threshold that should be kept in its place.

    The search is exact within the clusters that a row is compared with.

    Parameters
    ----------
    model : estimator
        A fitted clustering estimator without a kernel.
    X : array-like, path or Points
        The rows, which must be dense.
    threshold : float, default=0.05
        The largest distance between duplicates, in the units of `model.transform`.
    priority : str, array-like or None, default=None
        The name of a column of numbers or times, or an array with a number for each row. The
        highest is kept, and on a tie the earlier row. A missing value is the lowest.
    n_probe : int, default=1
        How many clusters' rows each row is compared with: its own, and then the nearest others.
    scratch : path or None, default=None
        A folder or URL that all the workers share. The rows' features pass through temporary files
        there. None means Dask's temporary folder.

    Returns
    -------
    array of int64
        For each row, the number of the row that it duplicates, or -1. As with `predict`, the array
        is lazy unless X is in memory.

    Examples
    --------
    >>> from kmeans_dask import KMeans, find_duplicates
    >>> X = [[0.0], [1.0], [0.01], [9.0], [9.0]]
    >>> find_duplicates(KMeans(2).fit(X), X).tolist()
    [-1, -1, 0, -1, 3]
    >>> find_duplicates(KMeans(2).fit(X), X, priority=[1, 1, 5, 1, 1]).tolist()
    [2, -1, -1, -1, 3]
    """
    fitted, (points, priority) = model_of(model), open_with_priority(model, X, priority)
    search = Search(fitted, points, "threshold", threshold, priority, n_probe)
    parent = absolute(scratch or config.local_folder())
    if not points.in_memory:
        return points.source.placed(_lazy_duplicates(points, fitted, search, parent))
    with points.through(*fitted.transforms) as features, scratch_in(parent) as folder:
        found, _ = search.run(features, folder)
        return points.source.placed(features.run(RowValues(features, found)))


def open_with_priority(model: Clusterer, X: Any, priority: Any) -> tuple[Points, Any]:
    """Open the input. Return it, and the priorities if `priority` names a column, or else that."""
    if not isinstance(priority, str):
        return opening.open_like_fit(model, X), priority
    if isinstance(X, Points) or formats.format_of(X).has_columns:
        points = opening.open_like_fit(model, X, carry=[priority])
        return points, ColumnPriority(points.dataset.column(priority))
    import pyarrow as pa

    if priority not in (names := getattr(X, "column_names", getattr(X, "columns", ()))):
        raise DataError(f"X has no column {priority!r}. {did_you_mean(priority, map(str, names))}")
    [cells] = dask.compute(X[priority])
    cells = in_arrow(cells) if hasattr(cells, "iloc") else pa.chunked_array(cells)
    return opening.open_like_fit(model, X), as_priorities(cells, f"{priority!r} in X")


@dataclass(frozen=True, eq=False)
class ColumnPriority:
    """The priorities in a column of numbers or times. With a `sign` of -1, the lowest is best."""

    column: Column
    sign: int = 1

    def numbers(self, cells: Any) -> Array:
        """Return the priorities in some of the column's cells. The highest is best."""
        name = f"{self.column.name!r} in {self.column.origin}"
        return self.sign * as_priorities(cells, name, **self.column.dialect)


def as_priorities(cells: Any, name: str, **dialect: Any) -> Array:
    """Return Arrow cells of numbers or times in the form that `ranks_of` takes. Missing is NaN."""
    import pyarrow as pa

    from kmeans_dask.io.tables import cells as text

    notation, cells = text.Dialect(**dialect), text.plain(cells)
    cells = text.as_text(cells, notation.null_values) if text.is_text(cells.type) else cells
    try:
        values = text.as_numbers(cells, notation).astype(np.float64)
    except text.BadCellError as error:
        for zone in (None, "UTC") if text.is_text(cells.type) else ():  # Text may give its offset.
            with contextlib.suppress(pa.ArrowException):
                cells = cells.cast(pa.timestamp("us", zone))
                break
        if not pa.types.is_temporal(cells.type):
            raise DataError(
                f"{name} must hold numbers or times, to say which duplicate to keep, but {error}. "
                "Correct it, or name another column."
            ) from error
        cells = cells.cast(f"int{cells.type.bit_width}")
        values = cells.to_numpy(zero_copy_only=False).astype(np.float64)
    errors = np.zeros(len(values))
    if pa.types.is_integer(cells.type) or text.is_text(cells.type):
        for i in np.flatnonzero((np.abs(values) >= 2**53) & (np.abs(values) < 2**64)).tolist():
            with contextlib.suppress(ValueError):  # The text is no plain integer.
                errors[i] = int(cells[i].as_py()) - int(values[i])
    return values + 1j * errors


def _checked_priority(priority: Any, points: Points) -> ColumnPriority | Array:
    """Return a column of priorities as it is, and an array in the form that `ranks_of` takes."""
    if isinstance(priority, ColumnPriority):
        shape = priority.column.shape
    else:
        import pandas as pd

        shape, priority = np.shape(priority), np.ravel(priority)
        if priority.dtype.kind != "c":  # Otherwise `open_with_priority` has converted them.
            priority = as_priorities(in_arrow(pd.Series(priority)), "priority")
    if shape not in (points.shape, (points.n_rows,)):
        raise DataError(f"The priority has shape {shape}, and needs a value for each row.")
    return priority


class Search:
    """One search for near rows: where the shuffle sends each row, and how rows are compared."""

    def __init__(
        self, model: Model, points: Points, name: str, threshold: Any, priority: Any, n_probe: Any
    ) -> None:
        """Check the arguments of `find_duplicates`. `name` is the caller's for the threshold."""
        points.source.require_dense("find_duplicates" if name == "threshold" else name)
        if model.has_kernel:
            raise SettingError(
                "A kernel maps different rows to nearby features, so its distances cannot identify "
                "duplicates. Use a model without a kernel."
            )
        self.priority = None if priority is None else _checked_priority(priority, points)
        self.assigner, self.threshold = model.assigner, checks.real(name, threshold)
        most_cost = _cost_threshold(self.threshold, model.assigner.metric)
        self.comparer = Comparer(config.current_backend(), model.assigner.metric.norm, most_cost, 0)
        self.n_probe = min(checks.whole("n_probe", n_probe), model.n_clusters)
        #: The chance that a row's nearest row is measured, and the seed of that draw.
        self.measured_fraction, self.seed = 0.0, 0

    def plan_evidence(self, sizes: Array, seed: int) -> None:
        """Let `run` also measure the pairs for `evidence`. `sizes` are those of the clusters."""
        n_rows, n_features = int(sizes.sum()), self.assigner.centres.shape[1]
        affordable = max(_COMPARISONS_PER_ROW * n_rows, _FREE_TERMS / n_features)
        count = affordable / (self.n_probe * np.square(sizes, dtype=float).sum() / n_rows)
        self.measured_fraction = min(max(count, _FEWEST_MEASURED), _MOST_MEASURED, n_rows) / n_rows
        self.seed = derive(seed, "evidence")

    def planned(self, n_bytes: int, limit: int, threads: int, url: str) -> tuple[Regroup, Comparer]:
        """Return the shuffle, which still needs its folder, and the comparer of its buckets.

        `n_bytes` is the size of all the features, and `limit` is the memory limit in bytes.
        The shuffle's folder will lie under `url`, which may also be a local path.
        """
        size = shuffle.run_bytes(self.n_probe * n_bytes, limit, threads, url)
        n_buckets = max(_BUCKETS_PER_RUN * ceil_div(self.n_probe * n_bytes, size), threads)
        regroup = Regroup(self.records, min(n_buckets, self.assigner.n_clusters), size, "")
        return regroup, replace(self.comparer, batch_bytes=size)

    def run(
        self, points: Points, folder: str, others: Points | None = None
    ) -> tuple["NearRows", list[Array]]:
        """Find the rows that duplicate another or, with `others`, that are near any of those.

        Both inputs are transformed, and each is scanned once. The results stay in the scratch
        folder `folder`. Also return the measured pairs, for `evidence`.
        """
        centres, workload = self.assigner.centres, points.workload
        if others is not None:  # `near_others` needs each row in the cluster of its nearest centre.
            self.assigner = NearestCentre(centres, self.assigner.metric)
        executor, n_bytes = points.executor, points.n_rows * workload.row_bytes
        regroup, comparer = self.planned(n_bytes, executor.memory.limit, workload.threads, folder)
        compare: Callable[[Segments], Found] = comparer.duplicates
        with scratch_in(folder) as shuffled, executor.stage():
            if others is not None:
                with others:
                    runs = others.run(replace(regroup, n_buckets=1, folder=shuffled))
                compare = functools.partial(comparer.near_others, centres, bucket_segments(0, runs))
            runs = points.run(replace(regroup, folder=shuffled))
            buckets = (bucket_segments(bucket, runs) for bucket in range(regroup.n_buckets))
            task = functools.partial(_compare_bucket, compare, points.n_rows, folder)
            done = tracked(executor.map(task, buckets), "Comparing", regroup.n_buckets, "buckets")
            written, measured = zip(*done, strict=True)
        return NearRows(_chained(*written)), _chained(*measured)

    def records(self, chunk: Chunk, workspace: Workspace) -> Array:
        """Return a record of each row for its own cluster, and for each other that it probes."""
        rows, indices = chunk.rows, chunk.indices
        is_measured = workspace.backend.uniforms(self.seed, indices) < self.measured_fraction
        labels = Labels(self.assigner).of(chunk, workspace)
        visitors, visited = self._probes(rows, labels, is_measured, workspace)
        owners = np.append(np.arange(len(rows)), visitors)
        records = np.zeros(len(owners), [*near_rows.FIELDS, ("row", rows.dtype, rows.shape[1:])])
        if isinstance(self.priority, ColumnPriority):
            priorities = self.priority.numbers(cells_of(self.priority.column, chunk, workspace))
        else:
            priorities = np.zeros(len(rows)) if self.priority is None else self.priority[indices]
        records["rank"] = near_rows.ranks_of(priorities, indices)[owners]
        records["group"] = np.append(labels, visited)
        records["is_member"][: len(rows)], records["is_measured"] = True, is_measured[owners]
        records["row"][: len(rows)], records["row"][len(rows) :] = rows, rows[visitors]
        return records

    def _probes(
        self, rows: Array, labels: Array, is_measured: Array, workspace: Workspace
    ) -> tuple[Array, Array]:
        """Return the position of a row and the number of another cluster, for each probe."""
        if self.n_probe == 1 or not len(rows):
            return np.empty(0, int), np.empty(0, int)
        assigner, backend = self.assigner, workspace.backend
        nearest, costs = assigner.centre_index(backend).nearest_few(rows, self.n_probe)
        is_other = nearest != labels[:, None]
        owners, places = np.nonzero(is_other & (is_other.cumsum(axis=1) < self.n_probe))
        visited, centres = nearest[owners, places], assigner.centres
        if not assigner.needs_only_centres:  # A tree's or a balanced model's borders are others.
            return owners, visited
        between = backend.own_costs(centres[visited], centres, labels[owners], self.comparer.norm)
        may_cross = self.comparer.may_cross(costs[owners, 0], costs[owners, places], between)
        is_needed = may_cross | is_measured[owners]  # Evidence covers larger thresholds too.
        return owners[is_needed], visited[is_needed]

    def evidence(self, found: list[Array], n_duplicates: int) -> dict[str, Any]:
        """Return the entries of metrics.json that help to choose a threshold.

        `found` pairs a sample of the rows with their nearest rows of lower rank.
        """
        metric, measured = self.assigner.metric, _best_of_each(found, "cost")
        measured = measured[np.argsort(measured["cost"], kind="stable")]
        distances = metric.as_distance(metric.scaled(measured["cost"]))
        # For a threshold of zero, the steps end at half of the usual distance.
        unit = self.threshold or (np.median(distances) / 2 / _MULTIPLES[-1] if len(measured) else 0)
        multiples = (float(f"{unit * multiple:.3g}") for multiple in _MULTIPLES if multiple != 1)
        rows = np.column_stack([measured["index"], rows_of(measured["other"])])
        steps, start, fraction = [], 0, self.measured_fraction
        for threshold in sorted({self.threshold, *multiples}):
            stop = int(np.searchsorted(distances, threshold, "right"))
            count = round(stop / fraction)
            count = min(count, n_duplicates) if threshold <= self.threshold else count
            count = max(count, n_duplicates) if threshold >= self.threshold else count
            shown = range(start, stop)[-_PAIRS_EACH:]
            pairs = [{"rows": rows[i].tolist(), "distance": float(distances[i])} for i in shown]
            steps.append({"threshold": threshold, "n_duplicates": count, "pairs": pairs})
            start = stop
        return {"threshold": self.threshold, "measured_fraction": fraction, "steps": steps}


def _cost_threshold(threshold: float, metric: Metric) -> float:
    """Convert a threshold on distances into the equivalent threshold on a backend's costs.

    The result is the largest cost whose distance, after rounding, is at most `threshold`.
    """

    def distance_at(bits: int) -> float:
        return metric.as_distance(metric.scaled(np.array([bits]).view(np.float64)))[0]

    all_costs = range(np.float64(math.inf).view(np.int64))  # Floats sort as their bits do.
    return float(np.int64(bisect(all_costs, threshold, key=distance_at) - 1).view(np.float64))


def _best_of_each(found: Iterable[Array], field: str = "other") -> Array:
    """Return each row's pair with the lowest `field`, and then rank, by ascending row number."""
    pairs = shuffle.joined([np.empty(0, PAIR), *found])
    pairs = pairs[np.lexsort((pairs["other"], pairs[field], pairs["index"]))]
    return pairs[np.unique(pairs["index"], return_index=True)[1]]


def _others_of(pairs: Array, indices: Array) -> Array:
    """Return the row that each given row is paired with, or -1. `pairs` is `_best_of_each`."""
    if not len(pairs):
        return np.full(len(indices), -1)
    found = pairs[np.minimum(np.searchsorted(pairs["index"], indices), len(pairs) - 1)]
    return np.where(found["index"] == indices, rows_of(found["other"]), -1)


@dataclass(frozen=True, eq=False)
class NearRows(PerRow):
    """For each row, the number of the near row that a search found, or -1.

    The results lie in scratch files, whose buckets are ranges of `_RANGE_ROWS` row numbers.
    """

    runs: list[RunFile]
    dtype = np.int64

    def of(self, chunk: Chunk, workspace: Workspace) -> Array:
        indices, held = chunk.indices, workspace.lasting.get(self, {})
        found, ranges = np.full(len(indices), -1), indices // _RANGE_ROWS
        held = {n: held[n] if n in held else self._read(n) for n in np.unique(ranges).tolist()}
        workspace.lasting[self] = held
        for number, pairs in held.items():
            found[ranges == number] = _others_of(pairs, indices[ranges == number])
        return found

    def _read(self, number: int) -> Array:
        return _best_of_each(segment.read() for segment in bucket_segments(number, self.runs))

    def is_near(self, chunk: Chunk, workspace: Workspace) -> Array:
        """Return a mask of the chunk's rows for which the search found a near row."""
        return self.of(chunk, workspace) >= 0


def _compare_bucket(
    compare: Callable[[Segments], Found], n_rows: int, folder: str, segments: Segments
) -> tuple[list[RunFile], list[Array]]:
    """Write the near pairs of one bucket to files in `folder`. Return those, and measured pairs."""
    runs, measured, n_ranges = [], [], ceil_div(n_rows, _RANGE_ROWS)
    for pairs, nearest in compare(segments):
        if len(pairs):
            runs.append(shuffle.write_run(pairs, pairs["index"] // _RANGE_ROWS, n_ranges, folder))
        measured.append(nearest)
    return runs, measured


def _lazy_duplicates(points: Points, model: Model, search: Search, parent: str) -> Any:
    """Return a Dask array with, for each row, the number of the row that it duplicates, or -1.

    `points` are the rows before the model's transforms. Computing the array writes scratch files
    under the folder `parent`.
    """
    import dask.array as da

    dataset, sizes = points.dataset.without("reference"), points.block_sizes
    threads, name = config.threads(), f"kmeans-duplicates-{uuid.uuid4().hex}"
    n_bytes = dataset.bytes_as(8 * model.width) if model.transforms else dataset.nbytes
    limit = points.memory(threads, config.least_memory_limit()).limit
    regroup, comparer = search.planned(n_bytes, limit, threads, parent)
    (graph, supplied), blocks = InputBlocks.of(dataset, sizes), source.regions(sizes)

    def add(key: Any, function: Any, *arguments: Any) -> Any:
        graph[key] = Task(key, function, *arguments)
        return graph[key].ref()

    # The model is in one node of the graph, so that it is not copied into every task.
    steps = Reader(dataset, comparer.backend), tuple(supplied), model.transforms, regroup
    graph[f"model-{name}"] = node = DataNode(f"model-{name}", steps)
    folder = add(f"scratch-{name}", shuffle.make_scratch, parent)
    step, written = max(1, len(blocks) * regroup.run_bytes // n_bytes), []
    for start in range(0, len(blocks), step):
        numbers = range(start, min(start + step, len(blocks)))
        arrays = (of_role[number] for number in numbers for of_role in supplied.values())
        arguments = folder, blocks[start : start + step], *arrays
        written.append(add((f"write-{name}", start), _shuffle_blocks, node.ref(), *arguments))
    runs = add(f"runs-{name}", _chained, *written)
    buckets = range(regroup.n_buckets)
    found = [add((f"compare-{name}", i), _duplicates_of_bucket, comparer, i, runs) for i in buckets]
    duplicates = add(f"copies-{name}", _join_and_clean_up, folder, *found)
    for index, region in zip(np.ndindex(*map(len, sizes)), blocks, strict=True):
        add((name, *index), _originals_in_block, points.shape, region, duplicates)
    return da.Array(graph, name, sizes, meta=np.empty((0,) * len(sizes), np.int64))


#: A reader, the roles of the sources whose blocks Dask passes in, the transforms, and the shuffle.
_Steps = tuple[Reader, tuple[str, ...], Transforms, Regroup]


def _shuffle_blocks(
    steps: _Steps, folder: str, blocks: list[source.Region], *supplied: Array
) -> list[RunFile]:
    """Transform the rows of some blocks, and write them by cluster to scratch files in `folder`.

    `supplied` has the arrays that Dask passes in: one for each role of the first block, then of the
    second, and so on.
    """
    reader, roles, transforms, regroup = steps
    workspace, arrays = Workspace(reader.backend), iter(supplied)
    writer = replace(regroup, folder=folder).start(workspace)
    for region in blocks:
        for chunk in reader.chunks(region, {role: next(arrays) for role in roles}, transforms):
            writer.add(chunk)
            workspace.shared.clear()
    return writer.result()


def _chained(*lists: list[Item]) -> list[Item]:
    return list(itertools.chain(*lists))


def _duplicates_of_bucket(comparer: Comparer, bucket: int, runs: list[RunFile]) -> list[Array]:
    return [pairs for pairs, _ in comparer.duplicates(bucket_segments(bucket, runs))]


def _join_and_clean_up(folder: str, *found: list[Array]) -> Array:
    shuffle.remove_scratch(folder)
    return _best_of_each(itertools.chain(*found))


def _originals_in_block(shape: tuple[int, ...], region: source.Region, pairs: Array) -> Array:
    indices = source.row_indices(shape, region, np.arange(math.prod(source.region_shape(region))))
    return _others_of(pairs, indices).reshape(source.region_shape(region))


#: A function that returns a mask of some of a chunk's rows.
Mask = Callable[[Chunk, Workspace], Array]


@dataclass(frozen=True, eq=False)
class Marks(PerRow):
    """A per-row result that is true for the rows of a mask, such as `excluded` or `sampled`."""

    mask: Mask
    dtype = np.bool_

    def of(self, chunk: Chunk, workspace: Workspace) -> Array:
        return self.mask(chunk, workspace)


def is_among(rows: Array, chunk: Chunk, workspace: Workspace) -> Array:
    """Return a mask of the chunk's rows whose numbers are in `rows`, which must be sorted."""
    indices = chunk.indices
    return rows.searchsorted(indices, "right") > rows.searchsorted(indices)


@dataclass(frozen=True, eq=False)
class CountRemoved(ChunkReduction[Array, Array]):
    """Counts the rows that each of some searches removes, and then those that any removes."""

    searches: Sequence[Mask]  #: Each is true for a row that it removes.

    def masks(self, chunk: Chunk, workspace: Workspace) -> Array:
        found = [search(chunk, workspace) for search in self.searches]
        return np.array([*found, np.any([np.zeros(len(chunk.rows), bool), *found], axis=0)])

    def compute(self, chunk: Chunk, workspace: Workspace) -> Array:
        return self.masks(chunk, workspace).sum(axis=1)

    def estimate_memory(self, workload: Workload) -> MemoryEstimate:
        return MemoryEstimate(0)  # The results that it reads are smaller than the search's runs.


def sample_clusters(
    model: Clusterer, X: Any, n_rows: int = 10_000, random_state: Any = defaults.SEED
) -> Array:
    """Draw a random sample with equally many rows from each cluster.

    A cluster with too few rows gives all that it has, and the others make up for it. A tree model
    divides the sample evenly at each level. Rows of weight zero are never drawn. If `X` was opened
    with ids, the draws go by those, so that added rows change little of the sample.

    Parameters
    ----------
    model : estimator
        A fitted clustering estimator.
    X : array-like, path or Points
        The rows.
    n_rows : int, default=10000
        The size of the sample. If X has fewer rows, all are returned, with a warning.
    random_state : int, NumPy random generator or None, default=0
        The seed of the sample.

    Returns
    -------
    ndarray of int64
        The numbers of the sampled rows, in ascending order.

    Examples
    --------
    >>> from kmeans_dask import KMeans, sample_clusters
    >>> X = [[0.0]] * 97 + [[9.0]] * 3
    >>> sample_clusters(KMeans(2).fit(X), X, n_rows=6)[3:].tolist()
    [97, 98, 99]
    """
    fitted, points = model_of(model), opening.open_like_fit(model, X)
    size, seed = checks.whole("n_rows", n_rows), checks.seed_of(random_state)
    with points.through(*fitted.transforms) as features:
        points.plan(rescans=True)
        return even_sample(features, fitted.assigner, size, seed, CountRemoved([]))


def even_sample(
    points: Points, assigner: Assigner, size: int, seed: int, left_out: CountRemoved
) -> Array:
    """Return the sorted numbers of `size` rows, spread evenly over the clusters, from two scans.

    The rows that `left_out` counts and rows of weight zero are never drawn. If too few rows remain,
    all are returned, with a warning.
    """
    eligible = _CountEligible(assigner, left_out)
    sizes = points.run(eligible)
    if sizes.sum() < size:
        points.listener.warning(
            f"A sample of {size:,} rows was asked for, but there are only {sizes.sum():,} to draw "
            "from. The sample holds all of them."
        )
    sizes_by_level = [sizes]
    for parents in assigner.parents[:0:-1]:
        sizes_by_level.insert(0, np.bincount(parents, sizes_by_level[0]).astype(np.int64))
    quotas = np.array([min(size, sizes.sum())])
    for depth, (parents, caps) in enumerate(zip(assigner.parents, sizes_by_level, strict=True)):
        quotas = _divide_evenly(quotas, parents, caps, derive(seed, "shares", depth))
    return points.run(_DrawQuotas(eligible, quotas, derive(seed, "even"), points.dataset.ids))


def _divide_evenly(totals: Array, parents: Array, caps: Array, seed: int) -> Array:
    """Divide each parent's total evenly among its children in a tree, and return their shares.

    Child i belongs to parent `parents[i]`, and gets at most `caps[i]`. The remainder goes to random
    children, one each.
    """

    def taken(limits: Array) -> Array:
        return np.bincount(parents, np.minimum(caps, limits[parents])).astype(np.int64)

    low, high = np.zeros_like(totals), totals.copy()
    # Bisect for the highest limit per child that stays within each total.
    while (low < high).any():
        middle = (low + high + 1) // 2
        fits = taken(middle) <= totals
        low, high = np.where(fits, middle, low), np.where(fits, high, middle - 1)
    quotas, remainders = np.minimum(caps, low[parents]), totals - taken(low)
    order = np.lexsort((uniforms(seed, np.arange(len(caps))), quotas == caps, parents))
    quotas[order[ranks_within(parents[order]) < remainders[parents[order]]]] += 1
    return quotas


@dataclass(frozen=True, eq=False)
class _CountEligible(ChunkReduction[Array, Array]):
    """Counts each cluster's rows that may be sampled: those with weight that are not left out."""

    assigner: Assigner
    left_out: CountRemoved

    def rows_of(self, chunk: Chunk, workspace: Workspace) -> tuple[Array, Array]:
        """Return the positions and the labels of a chunk's rows that may be sampled."""
        positions = np.flatnonzero(chunk.weighted(~self.left_out.masks(chunk, workspace)[-1]))
        return positions, Labels(self.assigner).of(chunk, workspace)[positions]

    def compute(self, chunk: Chunk, workspace: Workspace) -> Array:
        return np.bincount(self.rows_of(chunk, workspace)[1], minlength=self.assigner.n_clusters)

    def estimate_memory(self, workload: Workload) -> MemoryEstimate:
        return MemoryEstimate(8 * self.assigner.n_clusters)


@dataclass(eq=False)
class _DrawQuotas(LowestByGroup[Array]):
    """Draws `quotas[c]` random rows from each cluster c, and gives their sorted row numbers.

    Only the rows that `eligible` counts can be drawn.
    """

    eligible: _CountEligible
    quotas: Array
    seed: int
    ids: Column | None  #: If given, a row's random number derives from its id, and not its place.

    def entries(self, chunk: Chunk, workspace: Workspace) -> tuple[Array, Array, Array]:
        positions, labels = self.eligible.rows_of(chunk, workspace)
        keys = _hashes(cells_of(self.ids, chunk, workspace)) if self.ids else chunk.indices
        return positions, labels, workspace.backend.uniforms(self.seed, keys[positions])

    def finish(self, partial: RowsByGroup) -> Array:
        return np.sort(partial.indices)

    def estimate_memory(self, workload: Workload) -> MemoryEstimate:
        n_bytes, n_rows = super().estimate_memory(workload).n_bytes, self.quotas.sum()
        return MemoryEstimate(n_bytes, f"A sample of {n_rows:,} rows", "ask for fewer rows")


def _hashes(ids: Any) -> Array:
    """Return a number for each id in an Arrow array, which is the same in every run."""
    import pandas as pd
    import pyarrow as pa

    from kmeans_dask.io.tables.cells import plain

    if pa.types.is_integer((ids := plain(ids)).type) or pa.types.is_temporal(ids.type):
        ids = ids.cast(pa.string())  # A text table has the same ids as text.
    texts = np.array(ids.to_pylist(), object)
    return (pd.util.hash_array(texts, categorize=False) >> 1).astype(np.int64)
