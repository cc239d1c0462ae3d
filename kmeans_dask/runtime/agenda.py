"""Which passes share a read, and which need none because their result is known."""

import threading
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from kmeans_dask.runtime.passes import Pass
from kmeans_dask.runtime.steps import Steps, begins_with, digests

#: A job needs five results at a time. The bound keeps a long series of fits from piling them up.
_MOST_KNOWN = 16


class Entry(NamedTuple):
    """A pass over the rows after some steps."""

    pass_: Pass[Any, Any]
    steps: Steps

    @property
    def key(self) -> Hashable:
        return type(self.pass_), self.pass_.key, digests(self.steps)


class Agenda:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._expected: dict[Hashable, Entry] = {}
        self._known: dict[Hashable, Any] = {}  #: Partial results, the least recently used first.

    def expect(self, entry: Entry) -> None:
        with self._lock:
            if entry.key not in self._known:
                self._expected[entry.key] = entry

    def results(self, wanted: list[Entry], read: Callable[[list[Entry]], list[Any]]) -> list[Any]:
        """The partial results of passes with the same steps. `read` is called at most once."""
        with self._lock:
            found = {e.key: self._known.pop(e.key) for e in wanted if e.key in self._known}
            entries = [entry for entry in wanted if entry.key not in found]
            for entry in entries:
                self._expected.pop(entry.key, None)
            joining = self._take_expected(wanted[0].steps) if entries else []
        if entries:
            fused = [*entries, *joining]
            found |= zip((entry.key for entry in fused), read(fused), strict=True)
        with self._lock:
            for entry in [*(entry for entry in wanted if entry.pass_.reusable), *joining]:
                self._known[entry.key] = found[entry.key]
            for key in list(self._known)[:-_MOST_KNOWN]:
                del self._known[key]
        return [found[entry.key] for entry in wanted]

    def _take_expected(self, steps: Steps) -> list[Entry]:
        """Those whose rows this read makes anyway. Further steps might fail where these do not."""
        chain = digests(steps)
        keys = [key for key, e in self._expected.items() if begins_with(chain, digests(e.steps))]
        return [self._expected.pop(key) for key in keys]
