"""How much a run read and kept, for its manifest and its log.

How a run ended.

A run's log, warnings and timings.
"""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from dask.utils import format_bytes

from kmeans_dask import Points
from kmeans_pipeline.events import RunListener
from kmeans_pipeline.runs.files import Folder


def reads_of(points: Points) -> dict[str, Any]:
    """Call it before the points' `with` block ends."""
    facts = points.traffic()._asdict()
    return {"input_reads": round(facts.pop("rows_read") / points.n_rows, 2), **facts}


def describe_reads(reads: dict[str, Any]) -> str:
    size = {name: format_bytes(value) for name, value in reads.items() if "bytes" in name}
    times = "once" if reads["input_reads"] == 1 else f"{reads['input_reads']:g} times"
    return (
        f"The input was read {times}. Cached: {size['cached_bytes']} of chunks, and "
        f"{size['state_bytes']} of bounds and border rows. Spilled: {size['spilled_bytes']}, "
        f"with {size['bytes_read_from_spill']} read back."
    )


_HEADLINE = ("n_rows", "n_clusters", "n_iter", "inertia")


@dataclass
class Result:
    """Filled in as the run goes, so that it also describes one that fails."""

    status: str = "failed"
    run_dir: str | None = None
    resumed_from: int | None = None
    metrics: dict[str, Any] = field(default_factory=dict)

    def facts(self) -> dict[str, Any]:
        headline = {name: self.metrics.get(name) for name in _HEADLINE}
        return headline | {"resumed_from": self.resumed_from}

    def summary(self) -> dict[str, Any]:
        return {"status": self.status, "run_dir": self.run_dir} | self.facts()


class Journal(RunListener):
    """It records what it hears, and passes that on."""

    def __init__(self, folder: Folder, onward: RunListener) -> None:
        self.warnings: list[str] = []
        self.timings: dict[str, float] = {}
        self._folder = folder
        self._onward = onward
        self._lines: list[str] = []

    def __enter__(self) -> "Journal":
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(OSError):
            self.flush()

    def notice(self, message: str) -> None:
        self.record("INFO", message)
        self._onward.notice(message)

    def warning(self, message: str) -> None:
        self.warnings.append(message)
        self.record("WARNING", message)
        self._onward.warning(message)

    def progress(self, message: str) -> None:
        self.record("INFO", message)
        self._onward.progress(message)

    def record(self, level: str, message: str) -> None:
        line = f"{time.strftime('%Y-%m-%dT%H:%M:%SZ', time.gmtime())} {level} {message}\n"
        if not self._folder.is_local:
            self._lines.append(line)
            return
        # A full disk is reported by the writes that matter.
        with (
            contextlib.suppress(OSError),
            self._folder.fs.open(self._folder.of("run.log"), "ab") as file,
        ):
            file.write(line.encode(errors="backslashreplace"))

    def flush(self) -> None:
        """An object store cannot append, so there the log is rewritten after each stage."""
        if self._lines:
            self._folder.write("run.log", "".join(self._lines).encode(errors="backslashreplace"))

    @contextlib.contextmanager
    def stage(self, name: str) -> Iterator[None]:
        self.progress(f"Stage: {name}")
        began = time.perf_counter()
        yield
        self.timings[name] = round(time.perf_counter() - began, 3)
        self.flush()
