"""Logs and progress, on standard error."""

import contextlib
import logging
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import click

log = logging.getLogger("kmeans_dask")


class _Screen(logging.Handler):
    """On a terminal, stages and iterations share one live line. Elsewhere each gets its own."""

    def __init__(self, level: int, live: bool) -> None:
        super().__init__(level)
        self._live = live
        self._progress: Any = None

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if hasattr(record, "quiet"):
            return
        if self._live and (hasattr(record, "progress") or hasattr(record, "stage")):
            self._show(message)
            return
        message = f"Warning: {message}" if record.levelno == logging.WARNING else message
        if self._progress:
            self._progress.console.print(message, markup=False, highlight=False, soft_wrap=True)
        else:
            click.echo(message, err=True)

    def _show(self, message: str) -> None:
        if self._progress is None:
            from rich.console import Console
            from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

            columns = SpinnerColumn(), TimeElapsedColumn(), TextColumn("{task.description}")
            console = Console(stderr=True)
            self._progress = Progress(
                *columns, console=console, transient=True, redirect_stdout=False
            )
            self._progress.start()
            self._progress.add_task("", total=None)
        self._progress.update(self._progress.task_ids[0], description=message)

    def flush(self) -> None:
        if self._progress:
            self._progress.stop()
            self._progress = None


def end_progress() -> None:
    for handler in log.handlers:
        handler.flush()


@contextlib.contextmanager
def showing_logs(verbose: bool, quiet: bool) -> Iterator[None]:
    level = logging.DEBUG if verbose else logging.ERROR if quiet else logging.INFO
    screen, before = _Screen(level, live=sys.stderr.isatty() and not verbose), log.level
    log.setLevel(min(level, logging.INFO))
    log.addHandler(screen)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: log.warning("%s", message)
            yield
    finally:
        screen.flush()
        log.removeHandler(screen)
        log.setLevel(before)
