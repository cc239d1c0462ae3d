"""The workers of a Dask cluster: which are running, and whether they can run this library.

Dask can wait for minutes, or for ever, for a worker that is frozen or lacks a package. The code
here finds such workers first, and puts a time limit on every request.
"""

import asyncio
import contextlib
import pkgutil
import platform
import sys
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future, wait
from typing import Any

from dask.task_spec import Task
from distributed import KilledWorker
from distributed.comm import CommClosedError

from kmeans_dask import defaults, progress
from kmeans_dask.engine import config, executor
from kmeans_dask.errors import ClusterUnavailableError, WorkerError
from kmeans_dask.io.filesystems import configured_timeout

#: How often the scheduler is asked about workers: as often as they send it a heartbeat.
POLL_SECONDS = 0.5
#: In a large cluster, heartbeats are a few seconds apart, so a shorter silence means nothing.
_SHORTEST_SILENCE = 5.0
#: A large cluster sends this many heartbeats a second in all, so asking faster shows nothing new.
_HEARTBEATS_PER_SECOND = 200
#: How long to wait for workers to remove their spill files. A worker that takes longer removes them
#: when Dask frees its partitions.
_CLEANUP_SECONDS = 2.0
#: An adaptive cluster wants a thread for five seconds of waiting tasks, and takes a task that has
#: never run for half a second.
_TASKS_PER_THREAD = 10
#: The tasks that ask for this many threads take the scheduler about a second to accept.
_MOST_THREADS = 512


class WorkerLostError(Exception):
    """A worker left or stalled during a request. The engine then repeats the request."""


def release_all(futures: list[Any]) -> None:
    """Release Dask futures, and empty their list."""
    while futures:
        futures.pop().release()


class Demand:
    """A request for threads, by which an adaptive cluster grows. Other clusters ignore it.

    Such a cluster grows only for waiting tasks, and a scan has just one task for each worker. So
    the request is a number of tasks that wait for a resource which no worker has.
    """

    def __init__(self, client: Any) -> None:
        self._client = client
        self._waiting: list[Any] = []

    def raise_to(self, n_threads: int) -> None:
        """Ask for at least this many threads, until `release`."""
        if (n_more := min(n_threads, _MOST_THREADS) * _TASKS_PER_THREAD - len(self._waiting)) > 0:
            name = f"kmeans-demand-{uuid.uuid4().hex}"
            graph = {(name, i): Task((name, i), int) for i in range(n_more)}
            self._waiting += self._client.get(graph, [*graph], sync=False, resources={name: 1})

    def release(self) -> None:
        release_all(self._waiting)


class Workers:
    """Monitors and checks a Dask client's workers. `kmeans-dask.timeout` limits its waits."""

    def __init__(self, client: Any) -> None:
        self.address = getattr(client.scheduler, "address", "the cluster")
        self.timeout = configured_timeout()
        #: The seconds without a heartbeat, or without progress, after which a worker is given up.
        self.patience = max(self.timeout, _SHORTEST_SILENCE)
        #: The workers whose heartbeats have stopped. They are not used, but they are not closed
        #: either, because they may only be busy with another client's task.
        self.silent: set[str] = set()
        self.demand = Demand(client)
        self._client = client
        self._listed: dict[str, dict[str, Any]] = {}  #: The scheduler's last report, by address.
        self._listed_at = 0.0
        #: Each worker's last heartbeat on the scheduler's clock, and when we first saw it on ours.
        self._heard: dict[str, tuple[float, float]] = {}
        self._checked: set[str] = set()
        self._paused: set[str] = set()
        self._probes: list[tuple[Callable[[], None], str]] = []

    def resources(self, threads: dict[str, int]) -> executor.Resources:
        """Return the number of workers, their total threads, and their lowest memory limit.

        `threads` maps each worker's address to its number of threads, as `ready` has just returned
        it. A lower `kmeans-dask.memory-limit` takes the place of the workers' limits.
        """
        limits = [self._listed[worker]["memory_limit"] for worker in threads]
        limit = min(filter(None, [*limits, config.configured_memory_limit()]), default=None)
        return executor.Resources(len(threads), sum(threads.values()), limit)

    @progress.track("Waiting for a worker")
    def ready(self) -> dict[str, int]:
        """Return the number of threads of each running worker, by its address.

        New workers are first checked, as in `check_newcomers`. Wait until at least one worker runs,
        and raise `ClusterUnavailableError` if none does within the timeout.
        """
        deadline = time.monotonic() + self.timeout
        while not (ready := self.check_newcomers()) and time.monotonic() <= deadline:
            self.demand.raise_to(1)
            time.sleep(POLL_SECONDS / 5)
            self._listed_at = 0.0
        if ready:
            return ready
        self.demand.release()
        if self._listed:
            raise ClusterUnavailableError(
                f"Every worker of the Dask scheduler at {self.address} has been paused for "
                f"{self.timeout:g} s, short of memory. Free some or add workers, and try again."
            )
        raise ClusterUnavailableError(
            f"The Dask scheduler at {self.address} has had no workers for {self.timeout:g} s"
            f"{', apart from silent ones' * any(self.silent)}. Start some, and try again."
        )

    def present(self) -> dict[str, dict[str, Any]]:
        """Return the scheduler's information on each worker, by its address.

        It may be a few seconds old. Silent workers are left out. Whenever it is fetched, workers
        that Dask has just paused for lack of memory are told to drop their caches.
        """
        interval = max(POLL_SECONDS, len(self._listed) / _HEARTBEATS_PER_SECOND)
        if time.monotonic() - self._listed_at > min(interval, _SHORTEST_SILENCE):
            listed = self._fetch_report()
            self._listed_at, self.silent = time.monotonic(), self._silent_among(listed)
            self._listed = {a: worker for a, worker in listed.items() if a not in self.silent}
            counts = (w["metrics"].get(progress.METRIC, {}) for w in self._listed.values())
            progress.done_on_workers = sum(map(Counter, counts), Counter[str]())
            paused = {address for address, w in self._listed.items() if w["status"] == "paused"}
            if newly_paused := (paused & self._checked) - self._paused:
                self._run(list(newly_paused), executor.drop_caches)
            self._paused = paused
        return self._listed

    def are_idle(self) -> bool:
        """Return whether no worker was running a task at the last report."""
        counts = (worker["metrics"].get("task_counts", {}) for worker in self._listed.values())
        return not any(count.get("executing") or count.get("long-running") for count in counts)

    def _silent_among(self, listed: dict[str, dict[str, Any]]) -> set[str]:
        """Return the workers whose last heartbeat is too old, by our clock or beside the others'.

        Dask removes such workers only after five minutes, and our tasks would wait until then.
        """
        now, beats = time.monotonic(), {a: worker["last_seen"] for a, worker in listed.items()}
        newest, known = max(beats.values(), default=0), self._heard
        self._heard = {a: (beat, now - (newest - beat)) for a, beat in beats.items()}
        # A heartbeat that was seen before keeps the time at which it was first seen.
        self._heard |= {a: (beat, at) for a, (beat, at) in known.items() if beats.get(a) == beat}
        return {a for a, (_, heard_at) in self._heard.items() if now - heard_at > self.patience}

    def _fetch_report(self) -> dict[str, dict[str, Any]]:
        """Ask the scheduler about all its workers, with a time limit."""
        if self._client.status != "running":
            raise self._lost()
        try:
            ask = self._client.scheduler.identity
            return self._client.sync(ask, callback_timeout=self.timeout, n_workers=-1)["workers"]
        except OSError as error:
            raise self._lost() from error

    def begin(self, request: Callable[..., Any], *arguments: Any, **options: Any) -> Future[Any]:
        """Start a client's method on its event loop, and return a future that can be cancelled."""

        async def answer() -> Any:
            return await request(*arguments, **options, asynchronous=True)

        return asyncio.run_coroutine_threadsafe(answer(), self._client.loop.asyncio_loop)

    @contextlib.contextmanager
    def connected(self) -> Iterator[None]:
        """Turn Dask's errors for dead workers or a lost scheduler into this library's errors."""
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
        return ClusterUnavailableError(f"Lost the Dask scheduler at {self.address}. Try again.")

    def check(self, probe: Callable[[], None], failure: str) -> None:
        """Call `probe` on every worker, now and when one joins, to check that it succeeds.

        If it raises, so does this, with `failure` (such as "cannot read X") in the message.
        """
        while True:
            with contextlib.suppress(WorkerLostError):
                self._probe(list(self.ready()), probe, failure)
                break
        self._probes.append((probe, failure))

    def check_newcomers(self) -> dict[str, int]:
        """Check any new workers, and return each running worker's number of threads, by address.

        Raise `WorkerError` if a new worker has other versions of Python or of a package, or fails a
        function that was given to `check`.
        """
        while True:
            running = {a: w for a, w in self.present().items() if w["status"] == "running"}
            with contextlib.suppress(WorkerLostError):
                if new := [address for address in running if address not in self._checked]:
                    self._check_versions(new)
                    for probe, failure in self._probes:
                        self._probe(new, probe, failure)
                    self._checked.update(new)
                return {address: worker["nthreads"] for address, worker in running.items()}

    def _run(self, workers: list[str], function: Callable[..., Any], *values: Any) -> Future[Any]:
        """Start to call `function(*values)` on the workers, outside any task."""
        return self.begin(self._client.run, function, *values, workers=workers, on_error="return")

    def tell(self, function: Callable[..., None], *arguments: Any) -> None:
        """Call `function` on the checked workers. Wait only briefly, and ignore any failure."""
        if self._client.status == "running":
            told = self._run(list(self._checked & self._listed.keys()), function, *arguments)
            wait([told], _CLEANUP_SECONDS)
            told.cancel()

    def _ask(self, workers: list[str], function: Callable[..., Any], *arguments: Any) -> Any:
        """Call `function` on the workers, and return (address, result or exception) pairs.

        Raise `WorkerLostError` if one of them leaves, and `ClusterUnavailableError` if one does not
        answer in time.
        """
        # Long enough for a silent worker to be noticed first, and for a cold import.
        deadline = time.monotonic() + 2 * self.patience + _SHORTEST_SILENCE
        asked = self._run(workers, function, *arguments)
        try:
            while not wait([asked], POLL_SECONDS).done:
                # The scheduler would go on calling a dead worker for half a minute.
                if not set(workers) <= set(self.present()):
                    raise WorkerLostError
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
                raise WorkerLostError
        return answers.items()

    def _check_versions(self, workers: list[str]) -> None:
        """Raise `WorkerError` unless the workers have this process's Python and packages."""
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
        readers = [package for package in defaults.READERS if sys.modules.get(package)]
        for package in ("kmeans_dask", *defaults.PACKAGES, *readers):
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
        """Call `probe` on the workers at these addresses, and raise if it raises on any of them.

        `failure` says what went wrong in the message, such as "cannot read X".
        """
        for worker, error in self._ask(workers, probe):
            if isinstance(error, ConnectionError | CommClosedError):
                raise ClusterUnavailableError(f"Worker {worker} {failure}: {error}")
            if error is not None:
                raise WorkerError(
                    f"Worker {worker} {failure}: {error}. Use a path or URL that every worker "
                    "shares, and give the workers its credentials."
                )


def _require_answer(worker: str, answer: Any) -> None:
    """Raise if a worker's answer is a connection error."""
    if isinstance(answer, OSError):
        raise ClusterUnavailableError(f"Cannot reach the worker {worker} ({answer}). Try again.")
