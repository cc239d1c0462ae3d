"""`Points`, the one open handle on an input, the functions that make one, and `ingest`."""

import contextlib
import datetime
import functools
import itertools
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from kmeans_dask import defaults
from kmeans_dask.backends import Array, Backend, ceil_div
from kmeans_dask.engine import config
from kmeans_dask.engine.chunks import Transform, Transforms, split_encoding, width_after
from kmeans_dask.engine.executor import Executor, ThreadExecutor
from kmeans_dask.engine.memory import MemoryPlan, Workload, plan_memory
from kmeans_dask.engine.reductions import Query, Reduction, Result, Traffic
from kmeans_dask.errors import SettingError
from kmeans_dask.events import Listener
from kmeans_dask.io import atomic, formats
from kmeans_dask.io.dataset import Dataset, auto_chunk_rows
from kmeans_dask.io.filesystems import Location, absolute, filesystem
from kmeans_dask.io.formats.in_memory import MemorySource
from kmeans_dask.io.formats.tables import warn_of_dialect
from kmeans_dask.io.manifest import Manifest
from kmeans_dask.io.opening import open_dataset
from kmeans_dask.io.options import ReadOptions
from kmeans_dask.io.source import BlockSizes, Source

if TYPE_CHECKING:
    from kmeans_dask.io.tables.ingest import Ingested

#: In a scan of a sample, a thread with fewer multiply-adds than this costs more than it saves.
_WORK_FOR_THREADS = 2**25


def executor_for(dataset: Dataset) -> Executor:
    """Start an executor on the open Dask cluster, if there is a usable one, or else on threads."""
    backend = config.current_backend(dataset.rows)
    if client := config.usable_client():
        from kmeans_dask.engine.cluster import ClusterExecutor

        return ClusterExecutor(dataset, backend, client)
    return ThreadExecutor(dataset, backend, config.threads(), config.local_scheduler())


class Points:
    """An open input: the rows to cluster. `open_points` returns it, and estimators take it as `X`.

    Inside a ``with`` block, decoded chunks stay cached from one fit or call to the next, as far as
    the memory limit allows. Leaving the block frees them. Without a block, each call reads the
    input anew. Several threads may use the same points at once.

    Attributes
    ----------
    n_rows : int
        The number of rows, including any that will be skipped for missing values.
    n_features : int
        The number of columns in each row.
    shape : tuple of int
        The grid of rows, without the features: ``(n_rows,)`` for a table, and for example
        ``(height, width)`` for a raster.
    feature_names : tuple of str or None
        The names of the columns, if the input has any.
    in_memory : bool
        Whether the input is an array in this process's memory. Results for each row, such as
        labels, are then NumPy arrays, and otherwise lazy Dask arrays.
    nbytes : int
        The decoded size of the rows, with their weights and known labels.
    chunk_rows : int
        The most rows that a thread works on at once.
    block_sizes : tuple of tuple of int
        The lengths of the blocks that are read, along each dimension of `shape`, written as Dask
        writes chunks.
    source : Source
        The description of the stored rows. Its `name` is what messages call the input.
    listener : Listener
        The object that receives notices and warnings about this input.

    Examples
    --------
    Two fits in one ``with`` block read the file only once:

    >>> import numpy as np
    >>> from kmeans_dask import KMeans, open_points
    >>> np.save("rows.npy", [[0.0], [1.0], [10.0], [11.0]])
    >>> with open_points("rows.npy") as points:
    ...     inertias = [KMeans(k, init="random").fit(points).inertia_ for k in (1, 2)]
    ...     rows_read = points.traffic().rows_read
    >>> inertias, rows_read
    ([101.0, 1.0], 4)
    """

    def __init__(self, dataset: Dataset, listener: Listener) -> None:
        self.dataset = dataset
        self.listener = listener
        self.source = dataset.rows
        self.shape = self.source.shape
        self.n_rows = self.source.n_rows
        self.n_features = self.source.n_features
        self.feature_names = self.source.feature_names
        self.in_memory = self.source.in_memory
        self.chunk_rows = dataset.chunk_rows
        self.nbytes = dataset.nbytes
        self.has_weights = "weights" in dataset.sources
        #: The fitted transforms that each row goes through before a reduction sees it.
        self.transforms: Transforms = ()
        # Transformed versions of these points share the next three objects.
        self._lock = threading.Lock()
        #: One item for each open `with` block. The last block to end closes the executor.
        self._open_blocks: list[None] = []
        #: By process id, because a fork copies an executor but not its threads.
        self._executors: dict[int, Executor] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Points, (self.dataset, Listener())

    def __enter__(self) -> Self:
        with self._lock:
            self._open_blocks.append(None)
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._open_blocks.pop()
            if not self._open_blocks and (executor := self._executors.pop(os.getpid(), None)):
                executor.close()

    @functools.cached_property
    def block_sizes(self) -> BlockSizes:
        """The lengths of the input's blocks along each dimension of `shape`."""
        return self.dataset.block_sizes()

    def traffic(self) -> Traffic:
        """Return how much has been read and cached since the outermost ``with`` block began.

        Returns
        -------
        Traffic
            The counts over all processes. Outside a ``with`` block, they are all zero.
        """
        executor = self._executors.get(os.getpid())
        return executor.traffic if executor else Traffic()

    def memory(self, threads: int, limit: int | None) -> MemoryPlan:
        """Return how a process would divide its memory to read this input.

        The plan leaves out the memory of a fit. `project_memory` includes that.

        Parameters
        ----------
        threads : int
            The number of threads in the process.
        limit : int or None
            The process's memory limit in bytes. None means that of the machine or container.

        Returns
        -------
        MemoryPlan
            Its attributes are in bytes: `limit`, `working` for the blocks that are being read,
            `cache` for cached rows and solver state, and `least` for the process with empty caches.

        Raises
        ------
        MemoryLimitError
            If the input cannot be read within the limit.
        """
        return plan_memory(self.dataset, threads, limit)

    def fingerprint(self, content: bool = False) -> str:
        """Return a digest that changes when the input's files change.

        Parameters
        ----------
        content : bool, default=False
            Whether to read and hash every byte. Otherwise the digest uses the files' sizes, and
            their modification times or ETags.

        Returns
        -------
        str
            The digest.

        Raises
        ------
        SettingError
            If the input is not stored in files, as an array in memory is not.
        """
        return self.dataset.fingerprint(content)

    def preview(self) -> Array:
        """Return a few thousand rows from across a stored input, without checking their values.

        Returns
        -------
        ndarray of shape (n_preview_rows, n_features)
            Evenly spaced rows of a few evenly spaced blocks. Missing values are NaN.

        Raises
        ------
        SettingError
            If the input is not stored in files.
        """
        return self.dataset.preview()

    def as_maps(self, rows: Array) -> Any:
        """Reshape rows of features into maps, for an input opened with several `feature_dim`.

        Parameters
        ----------
        rows : ndarray of shape (n_maps, n_features)
            The rows to reshape, such as a model's `cluster_centers_`.

        Returns
        -------
        xarray.DataArray
            One map for each row along the dimension "cluster", with the input's coordinates. Cells
            that were left out of the features are NaN.
        """
        import xarray

        if (maps := self.source.maps) is None:
            raise SettingError(
                "The rows of this input are not maps. Give several dimensions as `feature_dim`."
            )
        arrays = maps.coordinates.arrays.items()
        on_maps = {n: a for n, a in arrays if set(a.dims or ()) <= set(maps.dims)}
        coordinates = {name: (a.dims or (), a.whole(), a.attributes) for name, a in on_maps.items()}
        found = xarray.Dataset({"centres": (("cluster", *maps.dims), maps.of(rows))}, coordinates)
        return xarray.decode_cf(found)["centres"]

    def check_workers(self, output: str) -> None:
        """Check that every worker of the open Dask cluster can take part in a job.

        Each worker must have this process's package versions, read the input and write to `output`.
        Without a cluster there are no workers to check.

        Parameters
        ----------
        output : str
            The path or URL of the folder to which the workers will write.

        Raises
        ------
        WorkerError
            If a worker fails a check.
        ClusterUnavailableError
            If the cluster has no running workers, or cannot be reached.
        """
        with self:
            probe = functools.partial(atomic.prove_writable, output)
            self.executor.check(probe, f"cannot write to {output}")

    # The members below are for the library's own code, which uses them inside a `with` block.

    @property
    def executor(self) -> Executor:
        """The executor that scans these rows. It starts on first use, on the current scheduler."""
        with self._lock:
            assert self._open_blocks, "Points are scanned only inside a `with` block."
            if os.getpid() not in self._executors:
                self._executors[os.getpid()] = executor_for(self.dataset)
            return self._executors[os.getpid()]

    @property
    def backend(self) -> Backend:
        """The backend that computes on these rows. Asking for it starts no executor."""
        executor = self._executors.get(os.getpid())
        return executor.backend if executor else config.current_backend(self.source)

    @property
    def workload(self) -> Workload:
        """The size of these rows and the threads in each process, for estimates of memory."""
        return self.executor.workload(self.transforms)

    @property
    def will_be_reused(self) -> bool:
        """Whether a later call may use the cached rows, because the user keeps the points open.

        That is so if the input is not in memory, and the library's own `with` block is inside
        another one.
        """
        return len(self._open_blocks) > 1 and not self.in_memory

    @property
    def raw(self) -> Self:
        """The same rows as they are stored, without transforms."""
        return self._with_transforms(())

    @property
    def encoded(self) -> Self:
        """The same rows in the input's units, after imputation and one-hot encoding."""
        return self._with_transforms(split_encoding(self.transforms)[0])

    def through(self, *transforms: Transform) -> Self:
        """Return the same rows after further transforms. They share the executor and its caches."""
        return self._with_transforms((*self.transforms, *transforms))

    def _with_transforms(self, transforms: Transforms) -> Self:
        derived = object.__new__(type(self))
        vars(derived).update(vars(self), transforms=transforms)
        derived.n_features = width_after(transforms, self.source.n_features)
        return derived

    def plan(
        self, *reductions: Reduction[Any, Any], rescans: bool = False, keep_inputs: bool = False
    ) -> None:
        """Declare what a later stage will ask of these rows.

        The `reductions` are fused into the next scan that computes these rows anyway, so running
        them later takes no scan. `rescans` says that the rows will be scanned several times, so
        those that memory cannot hold may spill. `keep_inputs` says that a later reduction needs the
        rows before their transforms, so the cache keeps both forms if it has room.
        """
        queries = [Query(reduction, self.transforms) for reduction in reductions]
        self.executor.scan_plan.declare(queries, rescans, keep_inputs)

    def run(self, reduction: Reduction[Any, Result]) -> Result:
        """Return the result of one reduction over these rows."""
        return self.run_together(reduction)[0]

    def run_together(self, *reductions: Reduction[Any, Any]) -> list[Any]:
        """Return the result of each reduction, from one scan at most.

        Each chunk goes to the reductions in the order in which they are given.
        """
        queries = [Query(reduction, self.transforms) for reduction in reductions]
        partials = self.executor.partials(queries, self.listener)
        return [r.finish(partial) for r, partial in zip(reductions, partials, strict=True)]


@contextlib.contextmanager
def open_sample(
    rows: Array, weights: Array, n_clusters: int, backend: Backend, cache_bytes: int | None = None
) -> Iterator[Points]:
    """Open a weighted sample as points that this process scans, even if a cluster is open.

    If all the `weights` are equal, every row gets the weight 1. `n_clusters` is used only to judge
    whether the work is large enough for several threads. `cache_bytes` limits the sample's cache,
    so that it keeps to the memory plan of the whole input.
    """
    sources: dict[str, Source] = {"rows": MemorySource(rows, "the sample")}
    if (weights != weights[0]).any():
        sources["weights"] = MemorySource(weights[:, None], "the sample's weights")
    # The two constants stand for the fixed work on each distance and on each row.
    work = len(rows) * (rows.shape[1] + 8) * (n_clusters + 32)
    threads = min(config.threads(), ceil_div(work, _WORK_FOR_THREADS))
    dataset = Dataset(sources, min(ceil_div(len(rows), threads), auto_chunk_rows(sources["rows"])))
    with Points(dataset, Listener()) as points:
        points._executors[os.getpid()] = ThreadExecutor(dataset, backend, threads)
        if cache_bytes is not None:
            points.executor.set_cache(cache_bytes)
        yield points


def on_workers(function: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
    """Yield `function` of each item, computed on the open Dask cluster or else on threads.

    This is for work before an input is open. An executor for a one-row input provides the checks of
    the workers' versions, the retries and the time limits.
    """
    dataset = Dataset({"rows": MemorySource(np.zeros((1, 1)), "no input")}, 1)
    with contextlib.closing(executor_for(dataset)) as executor:
        yield from executor.map(function, items)


def open_points(
    X: Any,
    *,
    weights: Any = None,
    reference: Any = None,
    array: str | None = None,
    feature_dim: str | int | Sequence[str | int] | None = None,
    columns: Sequence[str] | None = None,
    missing: defaults.Missing = defaults.MISSING,
    absent_chunks: defaults.AbsentChunks = "error",
    chunk_rows: int | None = None,
    positional: bool = False,
    id_column: str | None = None,
    convert_in: str | None = None,
    keep_copy: bool = True,
    fingerprint: defaults.Fingerprint = "files",
    listener: Listener | None = None,
    format: defaults.FormatName | None = None,
    nodata: float | None = None,
    carry: Sequence[str] | None = None,
    categories: Sequence[str] | None = None,
    keep_gaps: bool = False,
    null_values: Sequence[str] | None = None,
    version: int | None = None,
    where: str | None = None,
    date: datetime.date | str | None = None,
    select: Mapping[str, Sequence[Any]] | None = None,
    files_are: defaults.FilesAre | None = None,
    **dialect: Any,
) -> "Points":
    """Open an input with its reading options. Every estimator takes the result as `X`.

    Most options are those of a job's ``input`` section. Opening reads little more than metadata.
    But a text or Arrow table is converted once, the columns in `where` are read, and an input with
    several `feature_dim` is read once if cells may be missing.

    Parameters
    ----------
    X : array-like, table or path
        The rows: a NumPy, SciPy, Dask, Zarr or xarray array, a data frame, or the path or URL of a
        file, a folder or a glob, or a list of those. docs/inputs.md lists the formats.
    weights : array-like, path or str, optional
        One non-negative weight for each row: an array, a path, or the name of a column or an array
        of the input.
    reference : array-like, path or str, optional
        One known label for each row, in the same forms as `weights`. The scores ``ari`` and ``nmi``
        compare the clusters with these labels.
    array : str, optional
        The array to use, in a group that holds several.
    feature_dim : str, int or sequence of those, optional
        The dimension that holds the features, by name or number. With several dimensions, each row
        is a whole map; see `Points.as_maps`.
    columns : sequence of str, optional
        The features to use: a table's columns, a group's variables, or named bands.
    missing : {"error", "skip"}, default="error"
        Whether a row with a missing value (NaN) raises `DataError`, or is skipped and gets the
        label -1.
    absent_chunks : {"error", "warn", "fill"}, default="error"
        What to do about a Zarr chunk that is not stored: raise `DataError`, or read it as the
        array's fill value with or without a warning.
    chunk_rows : int, optional
        The most rows that a thread works on at once. By default a chunk has up to about a million
        values. It never changes a result.
    positional : bool, default=False
        Whether features that have no names are taken to be `columns`, in that order.
    id_column : str, optional
        A column or an array that identifies each row in exported labels.
    convert_in : str, optional
        A folder that keeps the converted copy of a text table. The copy is used again until the
        table's fingerprint changes. By default the copy is temporary.
    keep_copy : bool, default=True
        If False, `convert_in` is only searched for an existing copy, and is never written to.
    fingerprint : {"files", "content"}, default="files"
        How a change of the input is noticed: by the files' sizes and their modification times or
        ETags, or by reading all their bytes.
    listener : Listener, optional
        The object that receives notices and warnings. By default notices are logged, and warnings
        are issued as `DataWarning`.
    format : str, optional
        The files' format, such as "parquet" or "delta". By default it is detected.
    nodata : float, optional
        A value that means missing, where the file does not say so. Rows that hold it get the
        label -1.
    carry : sequence of str, optional
        Columns or arrays of the input that `export_labels` copies beside the labels.
    categories : sequence of str, optional
        Columns that hold categories. For an estimator with `Prepare`, give its `one_hot` columns.
    keep_gaps : bool, default=False
        Whether missing values stay in the rows as NaN. Set it for an estimator whose `Prepare`
        imputes them.
    null_values : sequence of str, optional
        Text that means missing in a table, such as ``["?"]``, besides empty cells and the usual
        markers such as ``NA``.
    version : int, optional
        A Delta table's version or an Iceberg table's snapshot id. By default the current one.
    where : str, optional
        A SQL condition on a table's columns and partition keys, or on an AnnData's `obs`, such as
        ``"amount > 0 and not cancelled"``. Only the rows that meet it are read.
    date : date or str, optional
        The value of ``$date`` in `where`. By default it is today, in UTC.
    select : dict, optional
        Inclusive ranges of a cube's or a raster's coordinates, such as ``{"x": [500, 900]}``. Only
        the cells within them are read. None leaves an end open.
    files_are : {"tiles", "bands", "dates"}, optional
        How several rasters form one input. By default their grids tell.
    **dialect
        How a text table is written: `separator`, `decimal`, `thousands`, `encoding`, `skip_rows`,
        `header` and `units_rows`. docs/tables.md describes them and their defaults.

    Returns
    -------
    Points
        The open input. Use it in a ``with`` block to keep its rows cached between calls.

    Examples
    --------
    >>> import numpy as np
    >>> from kmeans_dask import KMeans, open_points
    >>> X = np.array([[0.0], [1.0], [np.nan], [10.0]])
    >>> points = open_points(X, weights=[3, 1, 1, 1], missing="skip")
    >>> model = KMeans(2, init=[[0.0], [9.0]]).fit(points)
    >>> model.cluster_centers_.tolist(), model.labels_.tolist()
    ([[0.25], [10.0]], [0, 0, -1, 1])
    """
    arguments = dict(locals())
    data, dialect = arguments.pop("X"), arguments.pop("dialect")
    arguments["listener"] = listener = listener or Listener()
    return Points(open_dataset(data, map_on_workers=on_workers, **arguments, **dialect), listener)


def ingest(
    tables: Location | Sequence[Location],
    path: Location,
    *,
    columns: Sequence[str] | None = None,
    id_column: str | None = None,
    weights: str | None = None,
    reference: str | None = None,
    limit: int | None = None,
    listener: Listener | None = None,
    format: str | None = None,
    null_values: Sequence[str] | None = None,
    version: int | None = None,
    where: str | None = None,
    date: datetime.date | str | None = None,
    **dialect: Any,
) -> "Ingested":
    """Convert tables, such as CSV or Parquet files, into one Zarr group, keeping the rows' order.

    Parameters
    ----------
    tables : path or sequence of paths
        The tables to convert. Each is the path or URL of a file, a folder or a glob.
    path : path
        The path or URL of the Zarr group to write.
    columns : sequence of str, optional
        The columns to use as features. By default they are chosen as for `open_points`.
    id_column : str, optional
        A column that identifies each row. It is stored beside the features.
    weights : str, optional
        A column with one weight for each row. It is stored beside the features.
    reference : str, optional
        A column with one known label for each row. It is stored beside the features.
    limit : int, optional
        The most rows to convert. By default all of them.
    listener : Listener, optional
        The object that receives notices and warnings. By default notices are logged, and warnings
        are issued as `DataWarning`.
    format : str, optional
        The tables' format, such as "csv" or "parquet". By default it is detected.
    null_values : sequence of str, optional
        Text that means missing, besides empty cells and the usual markers such as ``NA``.
    version : int, optional
        A Delta table's version or an Iceberg table's snapshot id. By default the current one.
    where, date : str, optional
        A SQL condition that chooses the rows, and its ``$date``, as for `open_points`.
    **dialect
        How a text table is written, as for `open_points`.

    Returns
    -------
    Ingested
        A named tuple with `n_rows`, the names of the feature `columns`, and `id_column`: the one
        that was given, or else a column that could serve as one, or None.

    Examples
    --------
    >>> from pathlib import Path
    >>> from kmeans_dask import ingest, open_points
    >>> _ = Path("shop.csv").write_text("visits,spend\\n3,20.5\\n1,4.5\\n3,18.0\\n")
    >>> ingest("shop.csv", "shop.zarr").n_rows
    3
    >>> open_points("shop.zarr").feature_names
    ('visits', 'spend')
    """
    from kmeans_dask.io.tables.ingest import write_store  # It loads Zarr and Arrow.

    patterns = formats.paths_in(tables)
    if not patterns or (limit is not None and limit < 1):
        raise SettingError("There is nothing to convert. Give a table, and a limit of 1 or more.")
    special = {"weights": weights, "reference": reference}
    named = {role: name for role, name in special.items() if name is not None}
    given = dialect | {"id_column": id_column, "null_values": null_values, "listener": listener}
    run_tasks = map if limit else on_workers
    options = ReadOptions.of(columns, named=named, map_on_workers=run_tasks, **given)
    manifests, condition = [], formats.condition_of(where, date)
    # A shell passes each file of a glob as an argument, so neighbours of one format are one table.
    listed = [(pattern, _manifest_of_table(pattern, format, version)) for pattern in patterns]
    groups = itertools.groupby(listed, lambda own: own[1] if own[1].snapshot else own[1].format)
    for _, group in groups:
        paths, (manifest, *others) = zip(*group, strict=True)
        if others or condition:
            manifest = formats.manifest_of(paths, manifest.format, version, condition)
        manifests.append(manifest)
    if all(manifest.format != "csv" for manifest in manifests):
        warn_of_dialect(options)
    return write_store(manifests, absolute(path), options, limit)


def _manifest_of_table(pattern: Location, format: str | None, version: int | None) -> Manifest:
    """List the files of the table at a path, URL or glob, or raise if it is not a table.

    `format` is detected if it is None, and a single file without a table format's extension is then
    taken to be CSV. `version` selects a Delta version or an Iceberg snapshot.
    """
    fs, path = filesystem(pattern)
    if not formats.format_of(pattern, format, may_list=False).is_table and fs.isfile(path):
        format = format or "csv"
    manifest = formats.manifest_of(pattern, format, version)
    if not formats.format_of(manifest).is_table:
        raise SettingError(f"ingest converts tables, and {pattern} is {manifest.format}.")
    return manifest
