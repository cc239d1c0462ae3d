"""Messages and progress, on standard error.

From errors and signals to one message and an exit code.

Results as text, on standard output.
"""

import contextlib
import functools
import inspect
import logging
import math
import signal
import sys
import textwrap
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import click

from kmeans_pipeline.errors import Terminated, describe
from kmeans_pipeline.events import RunListener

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


def _terminate(*_: object) -> None:
    raise Terminated("Stopped by SIGTERM.")


def guarded(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command `--verbose` and exit codes, and the `screen` if it has that parameter."""
    wants_screen = "screen" in inspect.signature(command).parameters

    @click.option("--verbose", "-v", is_flag=True, help="Show more, and tracebacks.")
    @functools.wraps(command)
    def wrapper(verbose: bool, **options: Any) -> None:
        before = signal.signal(signal.SIGTERM, _terminate)
        try:
            with showing_logs(verbose, options.get("quiet", False)) as screen:
                command(**options, **({"screen": screen} if wants_screen else {}))
        except (click.ClickException, SystemExit, BrokenPipeError):
            raise
        except BaseException as error:
            if verbose:
                traceback.print_exc()
            code, message = describe(error)
            click.echo(f"Error: {message}", err=True)
            sys.exit(code)
        finally:
            signal.signal(signal.SIGTERM, before)

    return wrapper


_MOST_CLUSTERS, _MOST_FEATURES = 20, 5
#: Lines of a comparison's section, and characters of a value in it.
_MOST_DIFFERENCES, _LONGEST_VALUE = 30, 70
_MARKS = ("latest", "promoted", "pinned")


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]], left: int = 0) -> None:
    """The first `left` columns hold text, and the rest numbers."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for i, name in enumerate(header):
        table.add_column(
            Text(_printable(name)), justify="left" if i < left else "right", overflow="fold"
        )
    for row in rows:
        table.add_row(*map(Text, row))
    console = Console()
    (console if console.is_terminal else Console(width=200)).print(table)


def number(value: float | None, digits: int = 5) -> str:
    return "-" if value is None or math.isnan(value) else f"{value:,.{digits}g}"


def _printable(text: str) -> str:
    """A category could hold a terminal's control codes."""
    return text if text.isprintable() else ascii(text)


def print_run(metrics: dict[str, Any], run_dir: str | None) -> None:
    names = metrics.get("centre_names") or metrics["feature_names"]
    names = names or [f"x{j}" for j in range(metrics["n_features"])]
    clusters = metrics["clusters"]
    if len(clusters) > _MOST_CLUSTERS:
        clusters = sorted(clusters, key=lambda cluster: -cluster["size"])[:_MOST_CLUSTERS]
    # A few coordinates of an embedding say nothing.
    shown = _MOST_FEATURES if metrics["feature_names"] or len(names) <= 2 * _MOST_FEATURES else 0
    rows = [
        [str(c["cluster"]), f"{c['size']:,}", f"{c['share']:.1%}", number(c["spread"], 3)]
        + [number(value) for value in (c.get("mean") or c["centre"] or [])[:shown]]
        for c in clusters
    ]
    print_table(["Cluster", "Rows", "Share", "Spread", *names[:shown]], rows)
    for cluster in clusters if metrics["feature_names"] else ():
        if "name" in cluster:
            click.echo(f"{cluster['cluster']:>7}: {_printable(cluster['name'])}")
    if len(clusters) < metrics["n_clusters"] or len(names) > _MOST_FEATURES:
        click.echo("metrics.json has every cluster and every feature.")
    skipped = f" ({metrics['n_skipped']:,} skipped)" if metrics["n_skipped"] else ""
    click.echo(
        f"\n{metrics['n_rows']:,} rows{skipped} in {metrics['n_clusters']:,} clusters after "
        f"{metrics['n_iter']} iteration{'s' * (metrics['n_iter'] != 1)}. "
        f"Inertia {number(metrics['inertia'], 8)}."
    )
    scores = metrics["scores"]
    known = f" ARI {scores['ari']:.3f} against the reference." if "ari" in scores else ""
    sampled = f"on a sample of {scores['silhouette_sample_rows']:,} rows"
    click.echo(f"Silhouette {number(scores['silhouette'], 3)}, {sampled}.{known}")
    click.echo(f"Results: {run_dir}")


def print_runs(listing: list[dict[str, Any]]) -> None:
    if not listing:
        click.echo("The job has no runs yet.")
        return
    rows = [
        [run["run"], run["status"] + "".join(f" ({mark})" for mark in _MARKS if run[mark])]
        + [number(run[name], 12) for name in ("n_rows", "n_clusters", "n_iter")]
        + [number(run["inertia"], 8)]
        for run in listing
    ]
    print_table(["Run", "Status", "Rows", "Clusters", "Iterations", "Inertia"], rows, left=2)


def print_comparison(found: dict[str, Any]) -> None:
    for side, location, status in zip(("From", "To"), found["runs"], found["status"], strict=True):
        click.echo(f"{side} {location} ({status})")
    for section in ("settings", "versions", "data", "scores", "clusters"):
        pairs, word = list(found[section].items()), _value
        if section == "clusters":
            pairs, word = sorted(pairs, key=lambda pair: -_change_in_share(*pair[1])), _cluster
        click.echo(f"\n{section.capitalize()}:{'' if pairs else ' the same.'}")
        for key, (before, after) in pairs[:_MOST_DIFFERENCES]:
            click.echo(_printable(f"  {key}: {word(before)} -> {word(after)}"))
        if pairs[_MOST_DIFFERENCES:]:
            click.echo(f"  And {len(pairs) - _MOST_DIFFERENCES:,} more, which --json lists.")


def _change_in_share(*clusters: dict[str, Any] | None) -> float:
    before, after = (cluster["share"] if cluster else 0 for cluster in clusters)
    return abs(after - before)


def _value(value: Any) -> str:
    if isinstance(value, float):
        return number(value, 8)
    if isinstance(value, list):
        return textwrap.shorten(str(value), _LONGEST_VALUE)
    return "-" if value is None else str(value)


def _cluster(value: Any) -> str:
    if value is None:
        return "-"
    centre = value["centre"] or []
    place = ", ".join(map(number, centre[:_MOST_FEATURES])) + ", …" * (len(centre) > _MOST_FEATURES)
    return f"{value['size']:,} rows ({value['share']:.1%})" + f" at [{place}]" * bool(centre)
