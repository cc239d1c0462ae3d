"""`Points`: the caller's handle on an input. It lends one executor to all calls in its `with`."""

import contextlib
import functools
import os
import threading
from collections.abc import Iterator, Sequence
from typing import Any, Self

from kmeans_dask import defaults
from kmeans_dask.data.dataset import Dataset
from kmeans_dask.data.opening import open_dataset
from kmeans_dask.data.source import BlockSizes
from kmeans_dask.errors import SettingError
from kmeans_dask.events import Listener
from kmeans_dask.exact.arrays import Array
from kmeans_dask.locations.writing import prove_writable
from kmeans_dask.runtime.executors import executor_for
from kmeans_dask.runtime.executors.base import Executor
from kmeans_dask.runtime.memory import MemoryPlan, plan_memory
from kmeans_dask.runtime.spreading import on_workers
from kmeans_dask.runtime.traffic import Traffic
from kmeans_dask.runtime.view import View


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
