"""`View`: what algorithms work on."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from kmeans_dask.data.dataset import Dataset
from kmeans_dask.data.formats.memory import MemorySource
from kmeans_dask.data.source import Source
from kmeans_dask.devices.interface import Device
from kmeans_dask.events import Listener
from kmeans_dask.exact.arrays import Array, ceil_div
from kmeans_dask.runtime import surroundings
from kmeans_dask.runtime.executors.base import Executor
from kmeans_dask.runtime.executors.threads import ThreadExecutor
from kmeans_dask.runtime.memory import Load
from kmeans_dask.runtime.passes import Pass
from kmeans_dask.runtime.steps import Step, Steps, split_encoding, width_after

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
    steps: Steps = ()

    @property
    def dataset(self) -> Dataset:
        return self.executor.dataset

    @property
    def device(self) -> Device:
        return self.executor.device

    @property
    def n_rows(self) -> int:
        """With those that will be skipped."""
        return self.dataset.rows.n_rows

    @property
    def n_features(self) -> int:
        return width_after(self.steps, self.dataset.rows.n_features)

    @property
    def load(self) -> Load:
        return self.executor.load(self.steps)

    @property
    def raw(self) -> "View":
        return replace(self, steps=())

    @property
    def encoded(self) -> "View":
        """In the input's units, with gaps filled in and a column for each category."""
        return replace(self, steps=split_encoding(self.steps)[0])

    def through(self, *steps: Step) -> "View":
        return replace(self, steps=(*self.steps, *steps))

    def run(self, pass_: Pass[Any, Result]) -> Result:
        return self.run_together(pass_)[0]

    def run_together(self, *passes: Pass[Any, Any]) -> list[Any]:
        """In one read. On each chunk, the passes take their turns in this order."""
        had_complaint = self.executor.complaint
        results = self.executor.run(passes, self.steps)
        if self.executor.complaint and not had_complaint:
            self.listener.warning(self.executor.complaint)
        return results

    def expect(self, pass_: Pass[Any, Any]) -> None:
        """Let a pass that will be run later join the next read."""
        self.executor.expect(pass_, self.steps)


@contextlib.contextmanager
def sample_view(
    rows: Array, weights: Array, n_clusters: int, device: Device, cache_bytes: int | None = None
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
        threads = surroundings.threads()
        chunk_rows = max(_FEWEST_ROWS, ceil_div(len(rows), _SAMPLE_CHUNKS))
    with ThreadExecutor(Dataset(sources, chunk_rows), device, threads) as executor:
        if cache_bytes is not None:
            executor.set_cache(cache_bytes)
        yield View(executor)
