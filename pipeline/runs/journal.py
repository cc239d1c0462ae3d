"""A run's log, warnings and timings."""

import contextlib
import io
import logging
import time
from collections.abc import Iterator

from pipeline.runs.files import Folder

log = logging.getLogger("kmeans_dask")


class Journal(logging.Handler):
    def __init__(self, folder: Folder) -> None:
        super().__init__(logging.DEBUG)
        self.warnings: list[str] = []
        self.timings: dict[str, float] = {}
        self._folder, self._text = folder, io.StringIO()
        self.formatter = logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%FT%TZ")
        self.formatter.converter = time.gmtime

    def __enter__(self) -> "Journal":
        log.addHandler(self)
        return self

    def __exit__(self, *_: object) -> None:
        log.removeHandler(self)
        with contextlib.suppress(OSError):
            self.flush()

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno == logging.WARNING:
            self.warnings.append(record.getMessage())
        line = self.format(record) + "\n"
        if not self._folder.is_local:
            self._text.write(line)
            return
        # A full disk is reported by the writes that matter.
        with (
            contextlib.suppress(OSError),
            self._folder.fs.open(self._folder.of("run.log"), "ab") as file,
        ):
            file.write(line.encode(errors="backslashreplace"))

    def flush(self) -> None:
        """An object store cannot append, so there the log is rewritten after each stage."""
        if self._text.tell():
            self._folder.write("run.log", self._text.getvalue())

    def close(self) -> None:
        self._text = io.StringIO()
        super().close()

    @contextlib.contextmanager
    def stage(self, name: str) -> Iterator[None]:
        log.info("Stage: %s", name, extra={"stage": name})
        began = time.perf_counter()
        yield
        self.timings[name] = round(time.perf_counter() - began, 3)
        self.flush()
