"""A run's log, warnings and timings."""

import contextlib
import time
from collections.abc import Iterator

from pipeline.events import RunListener
from pipeline.runs.files import Folder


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
