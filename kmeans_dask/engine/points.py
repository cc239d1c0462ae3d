"""Executors run passes over one input, and own its caches.

`View`: what algorithms work on.

Work that needs no input's executor, on Dask's current scheduler.

`Points`: the caller's handle on an input. It lends one executor to all calls in its `with`.

`ingest`: tables to Zarr, on Dask's current scheduler.
"""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeVar

import numpy as np

from kmeans_dask import defaults
from kmeans_dask.backends.interface import Backend
from kmeans_dask.backends.reference.arrays import Array, ceil_div
from kmeans_dask.engine import config
from kmeans_dask.engine.chunks import Transform, Transforms, split_encoding, width_after
from kmeans_dask.engine.executor import Executor, ThreadExecutor
from kmeans_dask.engine.memory import MemoryPlan, Workload, plan_memory
from kmeans_dask.engine.reductions import Reduction, Traffic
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
    backend = config.current_backend(dataset.rows.is_sparse)
    if client := config.usable_client():
        from kmeans_dask.engine.cluster import ClusterExecutor

        return ClusterExecutor(dataset, backend, client)
    return ThreadExecutor(dataset, backend, config.threads(), config.local_scheduler())


Result = TypeVar("Result")
#: Multiply-adds in a pass, below which a second thread costs more than it gives.
_WORK_FOR_THREADS = 2**25
#: A sample is shared among up to this many threads, in chunks that still fill a search's tiles.
_SAMPLE_CHUNKS, _FEWEST_ROWS = 8, 256


@dataclass(frozen=True)
class View:
    """An executor's rows, seen through zero or more fitted steps."""

    executor: Executor
    listener: Listener = field(default_factory=Listener)
    transforms: Transforms = ()

    @property
    def dataset(self) -> Dataset:
        return self.executor.dataset

    @property
    def backend(self) -> Backend:
        return self.executor.backend

    @property
    def n_rows(self) -> int:
        """With those that will be skipped."""
        return self.dataset.rows.n_rows

    @property
    def n_features(self) -> int:
        return width_after(self.transforms, self.dataset.rows.n_features)

    @property
    def load(self) -> Workload:
        return self.executor.load(self.transforms)

    @property
    def raw(self) -> "View":
        return replace(self, transforms=())

    @property
    def encoded(self) -> "View":
        """In the input's units, with gaps filled in and a column for each category."""
        return replace(self, transforms=split_encoding(self.transforms)[0])

    def through(self, *transforms: Transform) -> "View":
        return replace(self, transforms=(*self.transforms, *transforms))

    def run(self, reduction: Reduction[Any, Result]) -> Result:
        return self.run_together(reduction)[0]

    def run_together(self, *reductions: Reduction[Any, Any]) -> list[Any]:
        """In one read. On each chunk, the passes take their turns in this order."""
        had_complaint = self.executor.complaint
        results = self.executor.run(reductions, self.transforms)
        if self.executor.complaint and not had_complaint:
            self.listener.warning(self.executor.complaint)
        return results

    def expect(self, reduction: Reduction[Any, Any]) -> None:
        """Let a pass that will be run later join the next read."""
        self.executor.expect(reduction, self.transforms)


@contextlib.contextmanager
def sample_view(
    rows: Array, weights: Array, n_clusters: int, backend: Backend, cache_bytes: int | None = None
) -> Iterator[View]:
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
    with ThreadExecutor(Dataset(sources, chunk_rows), backend, threads) as executor:
        if cache_bytes is not None:
            executor.set_cache(cache_bytes)
        yield View(executor)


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
    listener = listener or Listener()
    dataset = open_dataset(
        X,
        weights=weights,
        reference=reference,
        array=array,
        feature_dim=feature_dim,
        columns=columns,
        missing=missing,
        absent_chunks=absent_chunks,
        chunk_rows=chunk_rows,
        positional=positional,
        id_column=id_column,
        convert_in=convert_in,
        keep_copy=keep_copy,
        fingerprint=fingerprint,
        listener=listener,
        format=format,
        nodata=nodata,
        carry=carry,
        categories=categories,
        keep_gaps=keep_gaps,
        null_values=null_values,
        version=version,
        spread=on_workers,
        **dialect,
    )
    return Points(dataset, listener)


class Points:
    """Rows to cluster, from `open_points`.

    Inside a `with` block, decoded chunks are kept from one pass or fit to the next, as far as
    memory allows. Leaving the block frees them. Threads may share the points.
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
        self._lock = threading.Lock()
        self._users = 0
        #: By process: a fork copies an executor, but not its threads.
        self._executors: dict[int, Executor] = {}

    @functools.cached_property
    def block_sizes(self) -> BlockSizes:
        return self.dataset.block_sizes()

    def __reduce__(self) -> tuple[Any, ...]:
        return Points, (self.dataset, Listener())

    def __enter__(self) -> Self:
        with self._lock:
            self._users += 1
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if self._users == 0 and (executor := self._executors.pop(os.getpid(), None)):
                executor.close()

    @contextlib.contextmanager
    def view(self) -> Iterator[View]:
        """The rows as they are stored, on Dask's current scheduler."""
        with self:
            with self._lock:
                executor = self._executors.get(os.getpid()) or executor_for(self.dataset)
                self._executors[os.getpid()] = executor
            yield View(executor, self.listener)

    def traffic(self) -> Traffic:
        """How much has been read and kept, since the outermost `with` block began."""
        executor = self._executors.get(os.getpid())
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
        with self.view() as view:
            probe = functools.partial(prove_writable, output)
            view.executor.check(probe, f"cannot write to {output}")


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
