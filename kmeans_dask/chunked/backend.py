"""Where tasks run. This one is Dask's scheduler in this process: threads, unless configured."""

from collections.abc import Callable
from typing import Any

import dask
import dask.threaded
from dask.system import CPU_COUNT
from dask.task_spec import Task
from dask.utils import parse_bytes

from kmeans_dask.chunked.parts import Part

Graph = dict[Any, Any]


class StrandedError(Exception):
    """Every worker that a pass was placed on has gone, so it must be placed again."""


class Backend:
    processes = 1
    shares_memory = True
    in_process = False  #: Whether a task can write to the caller's arrays.

    def __init__(self, get: Callable[..., Any] | None = None) -> None:
        self._get = get or dask.threaded.get
        self.in_process = self._get is dask.threaded.get
        self.threads: int = dask.config.get("num_workers", None) or CPU_COUNT
        limit = dask.config.get("kmeans-dask.memory-limit", None)
        self.memory_limit: int | None = parse_bytes(limit) if limit else None

    def check(self, probe: Callable[[], None], failure: str) -> None:
        """Raise, with `failure` in the message, unless `probe` passes in every other process."""

    def place(self, parts: list[Part]) -> list[Any]:
        """The parts as task arguments. It is called before every pass."""
        return parts

    def hold(self, graph: Graph, tasks: list[Task]) -> list[Any]:
        """Run tasks, and keep their results where later tasks can take them as arguments."""
        return self.compute(graph, tasks)

    def compute(self, graph: Graph, tasks: list[Task]) -> list[Any]:
        keys = [task.key for task in tasks]
        return list(self._get({**graph, **dict(zip(keys, tasks, strict=True))}, keys))

    def close(self) -> None:
        """Release whatever was placed or held."""


class Inline(Backend):
    """The calling thread, for samples so small that handing them over would cost more."""

    def __init__(self) -> None:
        self.threads, self.memory_limit = 1, None

    def compute(self, graph: Graph, tasks: list[Task]) -> list[Any]:
        return [task() for task in tasks]
