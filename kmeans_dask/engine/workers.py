"""A Dask cluster's workers: who is there and answering, and whether they can do our work."""

import asyncio
import concurrent.futures
import contextlib
import pkgutil
import platform
import sys
import time
import uuid
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, NamedTuple

from distributed import KilledWorker
from distributed.comm import CommClosedError

from kmeans_dask.defaults import PACKAGES, READERS
from kmeans_dask.engine import config
from kmeans_dask.engine.executor import Resources
from kmeans_dask.engine.partitions import drop_caches
from kmeans_dask.errors import ClusterUnavailableError, WorkerError
from kmeans_dask.io.filesystems import configured_timeout

#: How often the scheduler is asked about workers: as often as they report to it.
POLL_SECONDS = 0.5
#: Workers of a large cluster report every few seconds, so a shorter silence means nothing.
_SHORTEST_SILENCE = 5.0
#: The workers of a large cluster report at this rate in all, so asking more often shows no more.
_LISTED_PER_SECOND = 200
#: Time for workers to remove their files. Those that miss it do so when Dask frees their shares.
_PARTING_SECONDS = 2.0


class _Heard(NamedTuple):
    heartbeat: float  #: The worker's last one, by the scheduler's clock.
    when: float  #: When we learnt of it, by ours.


class _WorkerLeftError(Exception):
    """A worker left while it was being asked something."""


class Workers:
    """Every wait here ends, after `kmeans-dask.timeout` at the latest."""

    def __init__(self, client: Any) -> None:
        self.address = getattr(client.scheduler, "address", "the cluster")
        self.timeout = configured_timeout()
        self.patience = max(self.timeout, _SHORTEST_SILENCE)
        self.n_removed = 0  #: For their silence.
        self._client = client
        self._listed: dict[str, dict[str, Any]] = {}
        self._listed_at = 0.0
        self._heard: dict[str, _Heard] = {}
        self._checked: set[str] = set()
        self._relieved: set[str] = set()
        self._probes: list[tuple[Callable[[], None], str]] = []

    def resources(self, threads: dict[str, int]) -> Resources:
        """Of workers that `ready` has just given."""
        limits = [self._listed[worker]["memory_limit"] for worker in threads]
        limit = min(filter(None, [*limits, config.configured_memory_limit()]), default=None)
        return Resources(len(threads), sum(threads.values()), limit)

    def ready(self) -> dict[str, int]:
        """The threads of each worker that runs and has passed the checks. It waits for one."""
        deadline = time.monotonic() + self.timeout
        demand = None
        try:
            while not (ready := self.check_newcomers()):
                if time.monotonic() > deadline:
                    raise self._none_running()
                # An adaptive cluster starts workers only for a task that waits.
                demand = demand or self._client.submit(int, key=f"kmeans-demand-{uuid.uuid4().hex}")
                time.sleep(POLL_SECONDS / 5)
                self._listed_at = 0.0
        finally:
            if demand:
                demand.release()
        return ready

    def _none_running(self) -> ClusterUnavailableError:
        if self._listed:
            return ClusterUnavailableError(
                f"Every worker of the Dask scheduler at {self.address} has been paused for "
                f"{self.timeout:g} s, short of memory. Free some or add workers, and try again."
            )
        return ClusterUnavailableError(
            f"The Dask scheduler at {self.address} has had no workers for {self.timeout:g} s. "
            "Start some, and try again."
        )

    def present(self) -> dict[str, dict[str, Any]]:
        """What the scheduler knows of each worker. One that has fallen silent is removed."""
        if time.monotonic() - self._listed_at > self._listing_seconds:
            self._listed = self._call(self._client.scheduler.identity, n_workers=-1)["workers"]
            self._listed_at = time.monotonic()
            self._remove_silent()
            self._relieve_paused()
        return self._listed

    @property
    def _listing_seconds(self) -> float:
        return min(max(POLL_SECONDS, len(self._listed) / _LISTED_PER_SECOND), _SHORTEST_SILENCE)

    def are_idle(self) -> bool:
        counts = (worker["metrics"].get("task_counts", {}) for worker in self._listed.values())
        return not any(count.get("executing") or count.get("long-running") for count in counts)

    def _remove_silent(self) -> None:
        """Dask does the same, but only after five minutes. Until then its tasks would wait."""
        now = time.monotonic()
        for address, worker in list(self._listed.items()):
            heard = self._heard.get(address)
            if heard is None or heard.heartbeat != worker["last_seen"]:
                self._heard[address] = _Heard(worker["last_seen"], now)
            elif now - heard.when > self.patience:
                reason = f"kmeans-silent-{uuid.uuid4().hex}"
                self._call(self._client.scheduler.unregister, address=address, stimulus_id=reason)
                del self._listed[address]
                self.n_removed += 1

    def _relieve_paused(self) -> None:
        """Our caches may be what keeps a worker from running."""
        paused = {address for address, w in self._listed.items() if w["status"] == "paused"}
        if newly_paused := (paused & self._checked) - self._relieved:
            self.begin(lambda: self._run(drop_caches, workers=list(newly_paused)))
        self._relieved = paused

    def _call(self, method: Any, **arguments: Any) -> Any:
        if self._client.status != "running":
            raise self._lost()
        try:
            return self._client.sync(method, callback_timeout=self.timeout, **arguments)
        except OSError as error:
            raise self._lost() from error

    def begin(self, request: Callable[[], Awaitable[Any]]) -> concurrent.futures.Future[Any]:
        """Start a request on the client's own thread, so that we can watch it and give it up."""

        async def answer() -> Any:
            return await request()

        return asyncio.run_coroutine_threadsafe(answer(), self._client.loop.asyncio_loop)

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
            broken = isinstance(error, concurrent.futures.CancelledError | CommClosedError)
            if not broken and self._client.status == "running":
                raise
            raise self._lost() from error

    def _lost(self) -> ClusterUnavailableError:
        return ClusterUnavailableError(f"Lost the Dask scheduler at {self.address}. Try again.")

    def check(self, probe: Callable[[], None], failure: str) -> None:
        """Now, and on each worker that joins later."""
        while True:
            with contextlib.suppress(_WorkerLeftError):
                self._probe(list(self.ready()), probe, failure)
                break
        self._probes.append((probe, failure))

    def check_newcomers(self) -> dict[str, int]:
        """The threads of each worker that is running."""
        while True:
            running = {a: w for a, w in self.present().items() if w["status"] == "running"}
            with contextlib.suppress(_WorkerLeftError):
                if new := [address for address in running if address not in self._checked]:
                    self._check_versions(new)
                    for probe, failure in self._probes:
                        self._probe(new, probe, failure)
                    self._checked.update(new)
                return {address: worker["nthreads"] for address, worker in running.items()}

    def _run(self, function: Callable[..., Any], *arguments: Any, workers: list[str]) -> Any:
        options = {"workers": workers, "on_error": "return", "asynchronous": True}
        return self._client.run(function, *arguments, **options)

    def tell(self, function: Callable[..., None], *arguments: Any) -> None:
        """Run it on the workers that have been checked, as far as they answer at once."""
        if self._client.status == "running":
            workers = list(self._checked & self._listed.keys())
            told = self.begin(lambda: self._run(function, *arguments, workers=workers))
            concurrent.futures.wait([told], _PARTING_SECONDS)
            told.cancel()

    def _ask(self, workers: list[str], function: Callable[..., Any], *arguments: Any) -> Any:
        """Each worker's answer or exception."""
        # Long enough for a silent worker to be noticed first, and for a cold import.
        deadline = time.monotonic() + 2 * self.patience + _SHORTEST_SILENCE
        asked = self.begin(lambda: self._run(function, *arguments, workers=workers))
        try:
            while not concurrent.futures.wait([asked], POLL_SECONDS).done:
                # The scheduler would go on calling a dead worker for half a minute.
                if not set(workers) <= set(self.present()):
                    raise _WorkerLeftError
                if time.monotonic() > deadline:
                    raise ClusterUnavailableError(
                        f"A worker among {workers[:5]} does not answer. Restart it, and try again."
                    )
        finally:
            asked.cancel()
        with self.connected():
            answers = asked.result()
        if any(isinstance(answer, OSError) for answer in answers.values()):
            time.sleep(POLL_SECONDS)  # The scheduler may not have noticed a death yet.
            if not set(workers) <= set(self.present()):
                raise _WorkerLeftError
        return answers.items()

    def _check_versions(self, workers: list[str]) -> None:
        # Only standard-library functions are safe to send to a worker that might lack our package.
        ours = platform.python_version_tuple()[:2]
        for worker, theirs in self._ask(workers, platform.python_version_tuple):
            _require_answer(worker, theirs)
            if tuple(theirs[:2]) != ours:
                raise WorkerError(
                    f"Worker {worker} runs Python {'.'.join(theirs[:2])}, but this process runs "
                    f"{'.'.join(ours)}. Start the workers from the same environment."
                )
        # Importing a reader costs a worker time and memory, so only those in use here are checked.
        readers = [package for package in READERS if sys.modules.get(package)]
        for package in ("kmeans_dask", *PACKAGES, *readers):
            name, attribute = package.replace("_", "-"), f"{package}:__version__"
            version = pkgutil.resolve_name(attribute)
            for worker, theirs in self._ask(workers, pkgutil.resolve_name, attribute):
                _require_answer(worker, theirs)
                # A worker that lacks a reader which it needs fails the check of the input.
                if package in readers and isinstance(theirs, ModuleNotFoundError):
                    continue
                if theirs != version:
                    has = "lacks" if isinstance(theirs, Exception) else f"has version {theirs} of"
                    raise WorkerError(
                        f"Worker {worker} {has} the package {name} (import name {package}). "
                        f"Install {name} {version} on every worker."
                    )

    def _probe(self, workers: list[str], probe: Callable[[], None], failure: str) -> None:
        for worker, error in self._ask(workers, probe):
            if isinstance(error, ConnectionError | CommClosedError):
                raise ClusterUnavailableError(f"Worker {worker} {failure}: {error}")
            if error is not None:
                raise WorkerError(
                    f"Worker {worker} {failure}: {error}. Use a path or URL that every worker "
                    "shares, and give the workers its credentials."
                )


def _require_answer(worker: str, answer: Any) -> None:
    if isinstance(answer, OSError):
        raise ClusterUnavailableError(f"Cannot reach the worker {worker} ({answer}). Try again.")
