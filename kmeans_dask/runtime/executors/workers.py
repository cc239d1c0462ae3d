"""A Dask cluster's workers: who is there, and whether they can do our work."""

import contextlib
import pkgutil
import platform
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from typing import Any

from distributed import KilledWorker
from distributed.comm import CommClosedError

from kmeans_dask.errors import ClusterUnavailableError, WorkerError
from kmeans_dask.runtime import settings
from kmeans_dask.runtime.executors.base import Resources

#: Packages whose version can change a result, or what a pickle means.
_PACKAGES = ("kmeans_dask", "numpy", "numba", "zarr", "dask", "distributed")
#: How often the scheduler is asked about workers: as often as they report to it.
POLL_SECONDS = 0.5


class Workers:
    def __init__(self, client: Any) -> None:
        self._client = client
        self._address = getattr(client.scheduler, "address", "the cluster")
        self._timeout = settings.timeout()
        self._workers: dict[str, dict[str, Any]] = {}
        self._probes: list[tuple[Callable[[], None], str]] = []
        self._refresh()

    @property
    def resources(self) -> Resources:
        workers = self._workers.values()
        limit = min(filter(None, (worker["memory_limit"] for worker in workers)), default=None)
        return Resources(len(workers), sum(worker["nthreads"] for worker in workers), limit)

    def threads(self) -> dict[str, int]:
        """By the address of each worker that has passed the checks. There is one at least."""
        if time.monotonic() - self._refreshed > POLL_SECONDS:
            self._refresh()
        return {address: worker["nthreads"] for address, worker in self._workers.items()}

    @contextlib.contextmanager
    def connected(self) -> Iterator[None]:
        try:
            yield
        except KilledWorker as error:
            raise WorkerError(
                f"Workers died while running the same task, the last at "
                f"{error.last_worker.address}. Read its log: it may have run out of memory."
            ) from error
        except Exception as error:
            broken = isinstance(error, CancelledError | CommClosedError)
            if not broken and self._client.status == "running":
                raise
            raise self._lost() from error

    def _lost(self) -> ClusterUnavailableError:
        return ClusterUnavailableError(f"Lost the Dask scheduler at {self._address}. Try again.")

    def _refresh(self) -> None:
        """Wait until there are workers, and check those that are new."""
        deadline = time.monotonic() + self._timeout
        while not (workers := self._list_workers()):
            if time.monotonic() > deadline:
                raise ClusterUnavailableError(
                    f"The Dask scheduler at {self._address} has had no workers for "
                    f"{self._timeout:g} s. Start some, and try again."
                )
            time.sleep(POLL_SECONDS / 5)
        if new := [address for address in workers if address not in self._workers]:
            self._check_versions(new)
            for probe, failure in self._probes:
                self._probe(new, probe, failure)
        self._workers, self._refreshed = workers, time.monotonic()

    def _list_workers(self) -> dict[str, dict[str, Any]]:
        if self._client.status != "running":
            raise self._lost()
        try:
            ask, limit = self._client.scheduler.identity, self._timeout
            return self._client.sync(ask, n_workers=-1, callback_timeout=limit)["workers"]
        except OSError as error:
            raise self._lost() from error

    def _ask(self, workers: list[str], function: Callable[..., Any], *arguments: Any) -> Any:
        """Each worker's answer or exception. A worker that has just died gives neither."""
        with self.connected():
            answers = self._client.run(function, *arguments, workers=workers, on_error="return")
        if any(isinstance(answer, OSError) for answer in answers.values()):
            alive = self._list_workers()
            return [(worker, answer) for worker, answer in answers.items() if worker in alive]
        return answers.items()

    def _check_versions(self, workers: list[str]) -> None:
        # Only standard-library functions are safe to send to a worker that might lack our package.
        ours = platform.python_version_tuple()[:2]
        for worker, theirs in self._ask(workers, platform.python_version_tuple):
            if not isinstance(theirs, OSError) and tuple(theirs[:2]) != ours:
                raise WorkerError(
                    f"Worker {worker} runs Python {'.'.join(theirs[:2])}, but this process runs "
                    f"{'.'.join(ours)}. Start the workers from the same environment."
                )
        for package in _PACKAGES:
            name, attribute = package.replace("_", "-"), f"{package}:__version__"
            version = pkgutil.resolve_name(attribute)
            for worker, theirs in self._ask(workers, pkgutil.resolve_name, attribute):
                if theirs != version and not isinstance(theirs, OSError):
                    has = "lacks" if isinstance(theirs, Exception) else f"has version {theirs} of"
                    raise WorkerError(
                        f"Worker {worker} {has} the package {name} (import name {package}). "
                        f"Install {name} {version} on every worker."
                    )

    def _probe(self, workers: list[str], probe: Callable[[], None], failure: str) -> None:
        for worker, error in self._ask(workers, probe):
            if error is not None and not isinstance(error, CommClosedError):
                raise WorkerError(
                    f"Worker {worker} {failure}: {error}. Use a path or URL that every worker "
                    "shares, and give the workers its credentials."
                )

    def check(self, probe: Callable[[], None], failure: str) -> None:
        self._probe(list(self._workers), probe, failure)
        self._probes.append((probe, failure))
