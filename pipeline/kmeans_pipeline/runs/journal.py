"""What a run records while it works: its log, warnings, timings and result."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from kmeans_dask.events import Listener
from kmeans_dask.progress import watch
from kmeans_pipeline.runs.files import Folder

#: The keys of metrics.json that a `Result` repeats.
_FIGURES = ("n_rows", "n_clusters", "n_iter", "inertia")


@dataclass
class Result:
    """The outcome of `run_job`. It is filled in step by step, so a failure has one too."""

    status: str = "failed"  #: "succeeded", "skipped", "planned" or "failed".
    run_dir: str | None = None
    n_rows: int | None = None
    n_clusters: int | None = None
    n_iter: int | None = None
    inertia: float | None = None
    resumed_from: int | None = None  #: The iteration of the checkpoint that the fit resumed from.
    metrics: dict[str, Any] = field(default_factory=dict, repr=False)  #: From metrics.json.
    plan: dict[str, Any] = field(default_factory=dict, repr=False)  #: What a dry run found.

    def set_metrics(self, metrics: dict[str, Any]) -> None:
        self.metrics = metrics
        for name in _FIGURES:
            setattr(self, name, metrics.get(name))

    def facts(self) -> dict[str, Any]:
        """Return the main figures of the run, as its manifest stores them."""
        return {name: getattr(self, name) for name in (*_FIGURES, "resumed_from")}

    def summary(self) -> dict[str, Any]:
        """Return the object that `kmeans-dask run --json` prints."""
        return {"status": self.status, "run_dir": self.run_dir} | self.facts()


class Journal(Listener):
    """A listener that writes each message to the run's run.log, and passes it on to `listener`.

    It also collects the run's warnings and the time of each stage, for the manifest and the report.
    Inside its `with` block, the log gets a line of progress at intervals. Leaving it saves the log.
    """

    def __init__(self, folder: Folder, listener: Listener) -> None:
        self.warnings: list[str] = []
        self.timings: dict[str, float] = {}
        self._folder, self._listener = folder, listener
        self._remote_log = bytearray()  #: The whole log, if the folder is on an object store.

    def __enter__(self) -> Self:
        self._watching = watch(self._record_progress)
        self._watching.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self._watching.__exit__(None, None, None)
        with contextlib.suppress(OSError):
            self.flush()

    def _record_progress(self, line: str) -> None:
        self.record("INFO", f"{line}.")
        with contextlib.suppress(OSError):
            self.flush()

    def notice(self, message: str) -> None:
        self.record("INFO", message)
        self._listener.notice(message)

    def warning(self, message: str) -> None:
        self.warnings.append(message)
        self.record("WARNING", message)
        self._listener.warning(message)

    def progress(self, message: str) -> None:
        self.record("INFO", message)
        self._listener.progress(message)

    def record(self, level: str, message: str) -> None:
        """Add a line to run.log, without showing it to the user."""
        timestamp = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
        line = f"{timestamp} {level} {message}\n".encode(errors="backslashreplace")
        if not self._folder.is_local:
            self._remote_log += line
            return
        # The log must not stop the run. If the disk is full, writing the results will report it.
        with contextlib.suppress(OSError), Path(self._folder.path, "run.log").open("ab") as file:
            file.write(line)

    def flush(self) -> None:
        """Upload run.log if the run's folder is on an object store, which cannot append to a file.

        On a local disk this does nothing, because each line is written at once.
        """
        if self._remote_log:
            self._folder.write("run.log", bytes(self._remote_log))

    @contextlib.contextmanager
    def stage(self, name: str) -> Iterator[None]:
        """Announce the stage `name`, time the `with` block, and then save the log."""
        self.progress(f"Stage: {name}")
        began = time.perf_counter()
        yield
        self.timings[name] = round(time.perf_counter() - began, 3)
        self.flush()


class SilentListener(Listener):
    """A listener that drops all messages."""

    def notice(self, message: str) -> None:
        """Drop the message."""

    warning = notice
