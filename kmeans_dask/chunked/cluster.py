"""Tasks on a Dask cluster whose workers may join, leave or die."""

import contextlib
import pkgutil
import platform
import time
import uuid
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from typing import Any

import dask
from dask.task_spec import Task
from dask.utils import parse_timedelta
from distributed import KilledWorker
from distributed.comm import CommClosedError

from kmeans_dask import defaults
from kmeans_dask.chunked.backend import Backend, Graph, StrandedError
from kmeans_dask.chunked.parts import Part
from kmeans_dask.errors import ClusterUnavailableError, WorkerError

#: Packages whose version can change a result, or what a pickle means.
_PACKAGES = ("kmeans_dask", "numpy", "numba", "zarr", "dask", "distributed")
_POLL_SECONDS = 0.5


def _same(part: Part) -> Part:
    return part


class ClusterBackend(Backend):
    """Each part lives in a future, so Dask runs tasks beside it and frees it with the client."""

    shares_memory = False

    def __init__(self, client: Any) -> None:
        self._client, self._address = client, getattr(client.scheduler, "address", "the cluster")
        self._timeout = parse_timedelta(dask.config.get("kmeans-dask.timeout", defaults.TIMEOUT))
        self._workers: dict[str, dict[str, Any]] = {}
        self._probes: list[tuple[Callable[[], None], str]] = []
        self._placed: dict[int, tuple[str, Any]] = {}
        self._held: list[Any] = []
        self._survey()
        workers = self._workers.values()
        self.processes, self.threads = len(workers), sum(w["nthreads"] for w in workers)
        self.memory_limit = min(filter(None, (w["memory_limit"] for w in workers)), default=None)

    @contextlib.contextmanager
    def _connected(self) -> Iterator[None]:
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

    def _survey(self) -> None:
        """Wait until there are workers, and check those that are new."""
        deadline = time.monotonic() + self._timeout
        while not (workers := self._list_workers()):
            if time.monotonic() > deadline:
                raise ClusterUnavailableError(
                    f"The Dask scheduler at {self._address} has had no workers for "
                    f"{self._timeout:g} s. Start some, and try again."
                )
            time.sleep(_POLL_SECONDS / 5)
        if new := [address for address in workers if address not in self._workers]:
            self._check_versions(new)
            for probe, failure in self._probes:
                self._probe(new, probe, failure)
        self._workers, self._surveyed = workers, time.monotonic()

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
        with self._connected():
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

    def place(self, parts: list[Part]) -> list[Any]:
        """Give each worker its share, moving as few parts as possible."""
        if time.monotonic() - self._surveyed > _POLL_SECONDS:
            self._survey()
        threads = {address: worker["nthreads"] for address, worker in self._workers.items()}
        total, load = sum(threads.values()), Counter[str]()
        homeless = []
        for i in range(len(parts)):
            home = self._placed[i][0] if i in self._placed else ""
            if load[home] < len(parts) * threads.get(home, 0) / total:
                load[home] += 1
            else:
                homeless.append(i)
        with self._connected():
            for i in homeless:
                home = min(threads, key=lambda address: (load[address] + 1) / threads[address])
                load[home] += 1
                key = f"kmeans-part-{uuid.uuid4().hex}"
                where = {"workers": [home], "allow_other_workers": True}
                self._placed[i] = home, self._client.submit(_same, parts[i], key=key, **where)
        return [self._placed[i][1] for i in range(len(parts))]

    def _submit(self, graph: Graph, tasks: list[Task]) -> list[Any]:
        with self._connected(), warnings.catch_warnings():
            # Dask advises scattering, but scattered data is lost for good with its worker.
            warnings.filterwarnings("ignore", "Sending large graph")
            whole = {**graph, **{task.key: task for task in tasks}}
            return self._client.get(whole, [task.key for task in tasks], sync=False)

    def hold(self, graph: Graph, tasks: list[Task]) -> list[Any]:
        futures = self._submit(graph, tasks)
        self._held += futures
        return futures

    def compute(self, graph: Graph, tasks: list[Task]) -> list[Any]:
        futures, placed_on = self._submit(graph, tasks), set(self._workers)
        try:
            while True:
                # A time limit on the gather itself would restart a slow transfer for ever.
                with self._connected(), contextlib.suppress(TimeoutError):
                    errors = (future.exception(_POLL_SECONDS) for future in futures)
                    if (error := next(filter(None, errors), None)) is not None:
                        raise error
                    break
                self._survey()
                # Dask never gives a new worker a task that waits for a dead one, however loosely.
                if placed_on.isdisjoint(self._workers):
                    raise StrandedError
            with self._connected():
                return self._client.gather(futures)
        finally:
            for future in futures:
                future.release()

    def close(self) -> None:
        for future in [future for _, future in self._placed.values()] + self._held:
            future.release()
        self._placed, self._held = {}, []
