"""Messages and progress, on standard error."""

import contextlib
import logging
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import click

from pipeline.events import RunListener

log = logging.getLogger("kmeans_dask")


class Screen(RunListener):
    """On a terminal, progress has one live line. Everything else is printed through the logger."""

    def __init__(self, live: bool) -> None:
        self._live = live
        self._display: Any = None

    def notice(self, message: str) -> None:
        log.info("%s", message)

    def warning(self, message: str) -> None:
        log.warning("Warning: %s", message)

    def progress(self, message: str) -> None:
        if not self._live:
            self.notice(message)
            return
        self._display = self._display or _live_line()
        self._display.update(self._display.task_ids[0], description=message)

    def print(self, text: str) -> None:
        if self._display:
            self._display.console.print(text, markup=False, highlight=False, soft_wrap=True)
        else:
            click.echo(text, err=True)

    def end_progress(self) -> None:
        if self._display:
            self._display.stop()
            self._display = None


def _live_line() -> Any:
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    columns = SpinnerColumn(), TimeElapsedColumn(), TextColumn("{task.description}")
    line = Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
    line.start()
    line.add_task("", total=None)
    return line


class _Printer(logging.Handler):
    def __init__(self, screen: Screen, level: int) -> None:
        super().__init__(level)
        self._screen = screen

    def emit(self, record: logging.LogRecord) -> None:
        self._screen.print(record.getMessage())


@contextlib.contextmanager
def showing_logs(verbose: bool, quiet: bool) -> Iterator[Screen]:
    level = logging.DEBUG if verbose else logging.ERROR if quiet else logging.INFO
    screen = Screen(live=sys.stderr.isatty() and level == logging.INFO)
    printer, level_before = _Printer(screen, level), log.level
    log.setLevel(min(level, logging.INFO))
    log.addHandler(printer)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: screen.warning(str(message))
            yield screen
    finally:
        screen.end_progress()
        log.removeHandler(printer)
        log.setLevel(level_before)
