"""A share: the parts that one task works through on a Dask worker, with all of its threads."""

import functools
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from dask.sizeof import sizeof
from distributed import get_worker
from distributed.protocol.pickle import dumps, loads

from kmeans_dask.runtime.memory import Lease
from kmeans_dask.runtime.parts import Part
from kmeans_dask.runtime.reading import Supplied
from kmeans_dask.runtime.reads import Findings, Read

#: By worker. Fits that run together share its threads, as the memory plan assumes.
_pools: weakref.WeakValueDictionary[str, ThreadPoolExecutor] = weakref.WeakValueDictionary()


class Order:
    """A read as it travels. It is pickled once, and the scheduler never opens it."""

    def __init__(self, read: Read, number: int, base: int | None) -> None:
        self.pickled = dumps(read)
        self.number = number
        #: The number of the series' last read, if only the changes since then are wanted.
        self.base = base

    def open(self) -> Read:
        return loads(self.pickled)


class Reply(NamedTuple):
    """Of some shares."""

    findings: Findings | None
    seconds: dict[str, float]  #: By worker.
    can_be_base: bool

    def plus(self, other: "Reply", read: Read) -> "Reply":
        both = {w: s + self.seconds.get(w, 0) for w, s in other.seconds.items()}
        findings = read.merge(self.findings, other.findings)
        return Reply(findings, self.seconds | both, self.can_be_base and other.can_be_base)


def merge_replies(order: Order, *replies: Reply) -> Reply:
    read = order.open()
    return functools.reduce(lambda a, b: a.plus(b, read), replies)


class _Sent(NamedTuple):
    number: int
    partial: Any
    lease: Lease


class Share:
    """It lives in a future, so Dask runs tasks beside it and frees it with the client."""

    def __init__(self, parts: list[Part], expected_bytes: int) -> None:
        self._parts = parts
        self._expected_bytes = expected_bytes
        self._sent: dict[str, _Sent] = {}  #: By series, its latest result.
        self._pool: ThreadPoolExecutor | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Share, (self._parts, self._expected_bytes)

    def __sizeof__(self) -> int:
        """Dask asks once, while the caches are empty. The answer keeps tasks beside the share."""
        return self._expected_bytes

    def run(self, order: Order, supplied: Supplied | None) -> Reply:
        began, read, worker = time.perf_counter(), order.open(), get_worker()
        for name in set(self._sent) - read.live_states:
            self._sent.pop(name, None)
        last = self._sent.pop(read.series or "", None)
        if order.base is not None and (last is None or last.number != order.base):
            return Reply(None, {}, can_be_base=False)
        if read.keeping.may_spill:  # Only the task's own thread knows the worker's folder.
            self._parts[0].spill_folder.prepare()
        findings = self._run_parts(read, supplied, worker)
        is_kept = False
        if findings and read.series:
            [pass_], [partial] = read.passes, findings.partials
            if last and order.base is not None:
                findings = findings._replace(partials=[pass_.minus(partial, last.partial)])
            lease = last.lease if last else Lease.take(sizeof(partial), read.keeping.cache_bytes)
            if lease:
                self._sent[read.series], is_kept = _Sent(order.number, partial, lease), True
        return Reply(findings, {worker.address: time.perf_counter() - began}, is_kept)

    def _run_parts(self, read: Read, supplied: Supplied | None, worker: Any) -> Findings | None:
        def run(part: Part) -> Findings | None:
            return part.run(read, supplied)

        if len(self._parts) == 1 or worker.state.nthreads == 1:
            return functools.reduce(read.merge, map(run, self._parts))
        unstarted = ThreadPoolExecutor(worker.state.nthreads, "kmeans-dask")
        self._pool = _pools.setdefault(worker.address, unstarted)
        return functools.reduce(read.merge, self._pool.map(run, self._parts))
