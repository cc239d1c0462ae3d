"""`Points`, the one open handle on an input, and the functions that make one."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self, TypeVar

import numpy as np

from kmeans_dask import defaults
from kmeans_dask.backends.interface import Backend
from kmeans_dask.backends.reference.arrays import Array, ceil_div
from kmeans_dask.engine import config
from kmeans_dask.engine.chunks import Transform, Transforms, split_encoding, width_after
from kmeans_dask.engine.executor import Executor, ThreadExecutor
from kmeans_dask.engine.memory import MemoryPlan, Workload, plan_memory
from kmeans_dask.engine.reductions import Query, Reduction, Traffic
from kmeans_dask.errors import SettingError
from kmeans_dask.events import Listener
from kmeans_dask.io.atomic import prove_writable
from kmeans_dask.io.dataset import Dataset
from kmeans_dask.io.filesystems import Location, absolute, filesystem
from kmeans_dask.io.formats import format_of, manifest_of
from kmeans_dask.io.formats.in_memory import MemorySource
from kmeans_dask.io.formats.tables import ParquetFormat
from kmeans_dask.io.manifest import Manifest
from kmeans_dask.io.opening import open_dataset
from kmeans_dask.io.options import ReadOptions
from kmeans_dask.io.source import BlockSizes, Source
from kmeans_dask.io.tables.ingest import Ingested, write_store


def executor_for(dataset: Dataset) -> Executor:
    """On Dask's current scheduler, unless waiting for that could never end."""
    backend = config.current_backend(dataset.rows)
    if client := config.usable_client():
        from kmeans_dask.engine.cluster import ClusterExecutor

        return ClusterExecutor(dataset, backend, client)
    return ThreadExecutor(dataset, backend, config.threads(), config.local_scheduler())


Result = TypeVar("Result")
#: Multiply-adds in a pass, below which a second thread costs more than it gives.
_WORK_FOR_THREADS = 2**25
#: A sample is shared among up to this many threads, in chunks that still fill a search's tiles.
_SAMPLE_CHUNKS, _FEWEST_ROWS = 8, 256


class _Session:
    """The executor that a `Points` shares with those derived from it, and its count of users."""

    def __init__(self, make_executor: Callable[[], Executor]) -> None:
        self.make_executor = make_executor
        self.lock = threading.Lock()
        self.users = 0
        #: By process id, because a fork copies an executor but not its threads.
        self.executors: dict[int, Executor] = {}


class Points:
    """Rows to cluster, from `open_points`.

    Inside a `with` block, decoded chunks are kept from one pass or fit to the next, as far as
    memory allows. Leaving the block frees them. Threads may share the points.
    """

    def __init__(
        self, dataset: Dataset, listener: Listener, session: _Session | None = None
    ) -> None:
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
        #: The fitted transforms that each row goes through before a reduction sees it.
        self.transforms: Transforms = ()
        self._session = session or _Session(functools.partial(executor_for, dataset))

    def __reduce__(self) -> tuple[Any, ...]:
        return Points, (self.dataset, Listener())

    def __enter__(self) -> Self:
        with self._session.lock:
            self._session.users += 1
        return self

    def __exit__(self, *_: object) -> None:
        session = self._session
        with session.lock:
            session.users -= 1
            if session.users == 0 and (executor := session.executors.pop(os.getpid(), None)):
                executor.close()

    @functools.cached_property
    def block_sizes(self) -> BlockSizes:
        return self.dataset.block_sizes()

    def traffic(self) -> Traffic:
        """How much has been read and kept, since the outermost `with` block began."""
        executor = self._session.executors.get(os.getpid())
        return executor.traffic if executor else Traffic()

    def memory(self, threads: int, limit: int | None) -> MemoryPlan:
        """What a process with so many threads and such a limit would use."""
        return plan_memory(self.dataset, threads, limit)

    def fingerprint(self, content: bool = False) -> str:
        """A digest that changes when the stored files do. Only `content` reads them."""
        return self.dataset.fingerprint(content)

    def preview(self) -> Array:
        """A few thousand stored rows from across the input, NaN and all."""
        return self.dataset.preview()

    def as_maps(self, rows: Array) -> Any:
        """Rows of features, such as `cluster_centers_`, on the grid of several `feature_dim`.

        It gives an xarray object, with NaN in the cells that were left out.
        """
        import xarray

        if (maps := self.source.maps) is None:
            raise SettingError("These rows are no maps. Give several dimensions as `feature_dim`.")
        arrays = maps.coordinates.arrays.items()
        on_maps = {n: a for n, a in arrays if set(a.dims or ()) <= set(maps.dims)}
        coordinates = {name: (a.dims or (), a.whole(), a.attributes) for name, a in on_maps.items()}
        found = xarray.Dataset({"centres": (("cluster", *maps.dims), maps.of(rows))}, coordinates)
        return xarray.decode_cf(found)["centres"]

    def check_workers(self, output: str) -> None:
        """Raise unless every worker has our versions, reads the input and writes to a folder."""
        with self:
            probe = functools.partial(prove_writable, output)
            self.executor.check(probe, f"cannot write to {output}")

    # The members below are for the library's own code, which uses them inside a `with` block.

    @property
    def executor(self) -> Executor:
        """The executor that scans these rows. It starts on first use, on the current scheduler."""
        session = self._session
        with session.lock:
            assert session.users, "Points are scanned only inside a `with` block."
            if os.getpid() not in session.executors:
                session.executors[os.getpid()] = session.make_executor()
            return session.executors[os.getpid()]

    @property
    def backend(self) -> Backend:
        executor = self._session.executors.get(os.getpid())
        return executor.backend if executor else config.current_backend(self.source)

    @property
    def load(self) -> Workload:
        return self.executor.load(self.transforms)

    @property
    def will_be_reused(self) -> bool:
        """Whether the rows are stored, and the caller holds them open for calls after this one."""
        return self._session.users > 1 and not self.in_memory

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
        vars(derived).update(vars(self))
        derived.transforms = transforms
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
        """Return the results of reductions from one scan. They see each chunk in this order."""
        queries = [Query(reduction, self.transforms) for reduction in reductions]
        partials = self.executor.partials(queries, self.listener)
        return [r.finish(partial) for r, partial in zip(reductions, partials, strict=True)]


@contextlib.contextmanager
def sample_view(
    rows: Array, weights: Array, n_clusters: int, backend: Backend, cache_bytes: int | None = None
) -> Iterator[Points]:
    """A sample that is in this process, and is worked on here even if a cluster is open.

    `cache_bytes` is what the plan of the whole input allows to caches.
    """
    sources: dict[str, Source] = {"rows": MemorySource(rows, "the sample")}
    if (weights != weights[0]).any():
        sources["weights"] = MemorySource(weights[:, None], "the sample's weights")
    # The constants stand for the work on each row and each distance besides the products.
    work = len(rows) * (rows.shape[1] + 8) * (n_clusters + 32)
    if work < _WORK_FOR_THREADS:
        threads, chunk_rows = 1, len(rows)
    else:
        threads = config.threads()
        chunk_rows = max(_FEWEST_ROWS, ceil_div(len(rows), _SAMPLE_CHUNKS))
    dataset = Dataset(sources, chunk_rows)
    session = _Session(lambda: ThreadExecutor(dataset, backend, threads))
    with Points(dataset, Listener(), session) as points:
        if cache_bytes is not None:
            points.executor.set_cache(cache_bytes)
        yield points


def on_workers(function: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
    """As `map`, with the executor's checks of versions, and its limits on waiting."""
    with executor_for(Dataset({"rows": MemorySource(np.zeros((1, 1)), "no input")}, 1)) as executor:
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
    format: defaults.Format | None = None,
    nodata: float | None = None,
    carry: Sequence[str] | None = None,
    categories: Sequence[str] | None = None,
    keep_gaps: bool = False,
    null_values: Sequence[str] | None = None,
    version: int | None = None,
    **dialect: Any,
) -> "Points":
    """Describe an input. Every estimator takes the result as `X`.

    The arguments are those of a job's `input` section. `weights` and `reference` (known labels,
    for scores) are arrays, paths, or names of arrays or columns beside the points. With
    `positional`, features that have no names are taken to be `columns`, in order. `carry` names the
    columns that `export_labels` should copy. For an estimator with `Prepare`, name its `one_hot`
    columns as `categories`, and set `keep_gaps` if it imputes.

    A text table is converted, in a temporary folder or in `convert_in`, where the copy serves again
    until the table's `fingerprint` changes. Without `keep_copy`, that folder is only searched for a
    copy, and never written to. Maps are read once if cells may be missing. Nothing else is read.
    """
    arguments = dict(locals())
    data, dialect = arguments.pop("X"), arguments.pop("dialect")
    arguments["listener"] = listener = listener or Listener()
    return Points(open_dataset(data, spread=on_workers, **arguments, **dialect), listener)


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
    **dialect: Any,
) -> Ingested:
    """Write CSV, Parquet, Delta or Iceberg tables as one Zarr group, with rows in their order.

    The settings are those of a job's `input`. `limit` stops after so many rows.
    """
    patterns = [tables] if isinstance(tables, str | os.PathLike) else list(tables)
    if not patterns or (limit is not None and limit < 1):
        raise SettingError("There is nothing to convert. Give a table, and a limit of 1 or more.")
    special = {"weights": weights, "reference": reference}
    options = ReadOptions.of(
        columns,
        id_column=id_column,
        named={role: name for role, name in special.items() if name is not None},
        null_values=null_values,
        listener=listener,
        spread=map if limit else on_workers,
        **dialect,
    )
    manifests = [_manifest_of_table(pattern, format, version) for pattern in patterns]
    if all(manifest.format != "csv" for manifest in manifests):
        ParquetFormat.warn_of_dialect(options)
    return write_store(manifests, absolute(path), options, limit)


def _manifest_of_table(pattern: Location, format: str | None, version: int | None) -> Manifest:
    """A single file whose ending does not name a table format is taken to be text."""
    fs, path = filesystem(pattern)
    if not format_of(pattern, format, may_list=False).is_table and fs.isfile(path):
        format = format or "csv"
    manifest = manifest_of(pattern, format, version)
    if not format_of(manifest).is_table:
        raise SettingError(f"ingest converts tables, and {pattern} is {manifest.format}.")
    return manifest
