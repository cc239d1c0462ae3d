"""LAPACK's bits depend on its thread count, so it always gets one."""

import contextlib
import threading
from collections.abc import Iterator

from threadpoolctl import threadpool_limits

#: The limit is the whole process's. Two fits at once would lift it for each other.
_LOCK = threading.Lock()


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    with _LOCK, threadpool_limits(1):
        yield
