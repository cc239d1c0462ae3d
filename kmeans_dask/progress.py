"""How far long work has come, and its display on a terminal, in a notebook or in a log.

Work declares itself with `track`, which costs next to nothing. Inside `watch`, a thread reports
the innermost such work at intervals, so that even work that counts nothing is never silent.
"""

import contextlib
import shutil
import threading
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import timedelta
from typing import TextIO, TypeVar

T = TypeVar("T")
#: The seconds between two lines in a log, and between two updates of a line on a screen.
LOG_SECONDS, _SCREEN_SECONDS = 15.0, 0.25
#: A process remembers the counts of this many tasks. A worker is never told that one has ended.
_MOST_COUNTS = 16
_BAR_WIDTH = 20
#: The name under which a Dask worker's heartbeat holds its `counts`.
METRIC = "kmeans-dask"

#: By a task's token, what this process has done of it, and what the Dask workers last reported.
_done: Counter[str] = Counter()
done_on_workers: Counter[str] = Counter()
_lock = threading.Lock()
_watched: ContextVar[list["Task"] | None] = ContextVar("watched", default=None)


@dataclass(frozen=True)
class Task:
    """Some work whose progress is counted. Copies in other threads and processes count for it."""

    name: str
    total: int | None = None
    unit: str = "rows"
    token: str = field(default_factory=lambda: uuid.uuid4().hex)
    began: float = field(default_factory=time.monotonic)

    def advance(self, count: int = 1) -> None:
        with _lock:
            _done[self.token] = _done.pop(self.token, 0) + count  # The latest comes last.
            if len(_done) > _MOST_COUNTS:
                del _done[next(iter(_done))]

    def describe(self, with_bar: bool) -> str:
        """Return a line with the count, the rate and the time left, as far as they are known."""
        done = _done[self.token] + done_on_workers[self.token]
        seconds = time.monotonic() - self.began
        if not (done and seconds):
            return f"{self.name}, for {_clock(seconds)}"
        rate = f"{done / seconds:,.{0 if done > 10 * seconds else 1}f} {self.unit}/s"
        if not self.total:
            return f"{self.name}: {done:,} {self.unit}, {rate}"
        fraction = min(done / self.total, 1)  # Work that a lost worker did is counted twice.
        bar = f"[{'#' * int(fraction * _BAR_WIDTH):{_BAR_WIDTH}}] " * with_bar
        left = _clock(seconds / fraction - seconds)
        return f"{self.name}: {bar}{fraction:.0%} of {self.total:,}, {rate}, {left} left"


def _clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds))).removeprefix("0:")


def counts(*_: object) -> dict[str, int]:
    """Return what this process has done of its latest tasks. Workers add it to their heartbeat."""
    with _lock:
        return dict(_done)


@contextlib.contextmanager
def track(name: str, total: int | None = None, unit: str = "rows") -> Iterator[Task]:
    """Yield a new `Task`, which any watcher of this thread shows until the `with` block ends."""
    task, tasks = Task(name, total, unit), _watched.get() or []
    tasks.append(task)
    try:
        yield task
    finally:
        tasks.remove(task)


def tracked(items: Iterable[T], name: str, total: int | None, unit: str) -> Iterator[T]:
    """Yield the items, and count each as a step of a task."""
    with track(name, total, unit) as task:
        for item in items:
            yield item
            task.advance()


@contextlib.contextmanager
def watch(show: Callable[[str], None], is_live: bool = False) -> Iterator[None]:
    """Call `show` with a line about this thread's progress at intervals, from another thread.

    `is_live` is for a screen, which gets a bar and frequent updates.
    """
    tasks, has_ended = _watched.get() or [Task("Working")], threading.Event()

    def report() -> None:
        while not has_ended.wait(_SCREEN_SECONDS if is_live else LOG_SECONDS):
            show(tasks[-1].describe(is_live))

    before, thread = _watched.set(tasks), threading.Thread(target=report, daemon=True)
    thread.start()
    try:
        yield
    finally:
        has_ended.set()
        thread.join()
        _watched.reset(before)


class Display:
    """Lines of text on a stream. On a screen, a last line of progress is updated in place."""

    def __init__(self, stream: TextIO) -> None:
        self.is_live = stream.isatty() or type(stream).__module__.startswith("ipykernel")
        self._stream, self._width, self._lock = stream, 0, threading.Lock()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Show this thread's progress until the `with` block ends."""
        try:
            with watch(self.show, self.is_live):
                yield
        finally:
            self.show("")

    def print(self, text: str) -> None:
        """Print a line that stays."""
        self._replace(f"{text}\n", 0)

    def show(self, text: str) -> None:
        """Show a line of progress. An empty one removes it from a screen."""
        if self.is_live:
            text = text[: shutil.get_terminal_size((200, 0)).columns - 1]
            self._replace(text, len(text))
        elif text:
            self.print(text)

    def _replace(self, text: str, width: int) -> None:
        with self._lock:
            self._stream.write(f"\r{'':{self._width}}\r" * bool(self._width) + text)
            self._stream.flush()
            self._width = width
