"""What the commands print: messages on standard error, and results on standard output.

`guarded` wraps every command, and turns an error or a signal into one message and an exit code.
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

from kmeans_dask import Listener, progress, settings
from kmeans_pipeline.errors import Terminated, describe

log = logging.getLogger("kmeans_dask")


class Screen(Listener, logging.Handler):
    """The listener and log handler that shows a command's messages on standard error.

    Notices and warnings go through the "kmeans_dask" logger, and so come back to `emit`. On a
    terminal, progress is one line that updates in place. Elsewhere it is logged like a notice.
    """

    def __init__(self, level: int) -> None:
        logging.Handler.__init__(self, level)
        self.display = progress.Display(sys.stderr)
        self.display.is_live &= level == logging.INFO
        self._status = ""
        self._watching = contextlib.ExitStack()
        if level <= logging.INFO:
            self._watching.enter_context(progress.watch(self._show, self.display.is_live))

    def warning(self, message: str) -> None:
        log.warning("Warning: %s", message)

    def progress(self, message: str) -> None:
        if self.display.is_live:
            self._status = message
        else:
            self.notice(message)

    def _show(self, line: str) -> None:
        self.display.show(f"{line}. {self._status}".strip())

    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(BrokenPipeError):  # The run does not depend on its reader.
            self.display.print(record.getMessage())

    def end_progress(self) -> None:
        """Stop showing progress, and remove its line from the terminal."""
        self._watching.close()
        self.display.show("")


@contextlib.contextmanager
def _showing_logs(verbose: bool, quiet: bool) -> Iterator[Screen]:
    """Yield a `Screen` that shows the library's logs and Python's warnings in the `with` block."""
    level = logging.DEBUG if verbose else logging.ERROR if quiet else logging.INFO
    screen, level_before = Screen(level), log.level
    log.setLevel(min(level, logging.INFO))
    log.addHandler(screen)
    try:
        with warnings.catch_warnings(), settings.overridden({"hide-dask-logs": not verbose}):
            warnings.showwarning = lambda message, *_, **__: screen.warning(str(message))
            yield screen
    finally:
        screen.end_progress()
        log.removeHandler(screen)
        log.setLevel(level_before)


def _raise_terminated(*_: object) -> None:
    raise Terminated("Stopped by SIGTERM.")


def guarded(command: Callable[..., None]) -> Callable[..., None]:
    """Wrap a command so that it shows logs, takes `--verbose`, and exits with the documented codes.

    If the command has a parameter called `screen`, it receives the `Screen`.
    """
    wants_screen = "screen" in inspect.signature(command).parameters

    @click.option("--verbose", "-v", is_flag=True, help="Show debug messages and tracebacks.")
    @functools.wraps(command)
    def wrapper(verbose: bool, **options: Any) -> None:
        handler_before = signal.signal(signal.SIGTERM, _raise_terminated)
        try:
            with _showing_logs(verbose, options.get("quiet", False)) as screen:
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
            signal.signal(signal.SIGTERM, handler_before)

    return wrapper


#: The most clusters and features that a summary shows, so that it fits on one screen.
_MAX_CLUSTERS, _MAX_FEATURES = 20, 5
#: The most lines in one section of a comparison, and the most characters of a list in it.
_MAX_DIFFERENCES, _MAX_LIST_WIDTH = 30, 70


def echo(text: str, nl: bool = True) -> None:
    """Print part of a command's result. Progress ends first, since both may share a terminal."""
    for handler in log.handlers:
        if isinstance(handler, Screen):
            handler.end_progress()
    click.echo(text, nl=nl)


def print_json(values: Any) -> None:
    """Print `values` as one line of strict JSON."""
    from kmeans_pipeline.runs.files import to_json

    echo(to_json(values))


def print_run(metrics: dict[str, Any], run_dir: str | None) -> None:
    """Print the summary of a run: its largest clusters, its scores, and the path of its folder."""
    names = metrics.get("centre_names") or metrics["feature_names"]
    names = names or [f"x{j}" for j in range(metrics["n_features"])]
    clusters = metrics["clusters"]
    if len(clusters) > _MAX_CLUSTERS:
        clusters = sorted(clusters, key=lambda cluster: -cluster["size"])[:_MAX_CLUSTERS]
    # Many unnamed features are probably an embedding, whose first few values tell a reader nothing.
    n_shown = _MAX_FEATURES if metrics["feature_names"] or len(names) <= 2 * _MAX_FEATURES else 0
    rows = [
        [str(c["cluster"]), f"{c['size']:,}", f"{c['share']:.1%}", _number(c["spread"], 3)]
        + [_number(value) for value in (c.get("mean") or c["centre"] or [])[:n_shown]]
        for c in clusters
    ]
    _print_table(["Cluster", "Rows", "Fraction", "Mean distance", *names[:n_shown]], rows)
    for cluster in clusters if metrics["feature_names"] else ():
        if "name" in cluster:
            echo(f"{cluster['cluster']:>7}: {_printable(cluster['name'])}")
    if len(clusters) < metrics["n_clusters"] or len(names) > _MAX_FEATURES:
        echo("Some clusters or features are not shown. metrics.json has them all.")
    n_rows, n_skipped, n_iter = metrics["n_rows"], metrics["n_skipped"], metrics["n_iter"]
    how = f"The fit took {_count(n_iter, 'iteration')} and" if n_iter else "The saved model"
    labelled, k = _count(n_rows - n_skipped, "row"), _count(metrics["n_clusters"], "cluster")
    skipped = f" It skipped {_count(n_skipped, 'other row')}." if n_skipped else ""
    scores, inertia = metrics["scores"], _number(metrics["inertia"], 8)
    echo(f"\n{how} put {labelled} into {k}.{skipped} The inertia is {inertia}.")
    silhouette = "undefined" if scores["silhouette"] is None else _number(scores["silhouette"], 3)
    sample = _count(scores["silhouette_sample_rows"], "row")
    echo(f"On a sample of {sample}, the silhouette is {silhouette}. The best possible is 1.")
    if "ari" in scores:
        echo(f"Agreement with the known labels (ARI) is {scores['ari']:.3f}. A full match is 1.")
    echo(f"Results: {run_dir}")


def print_runs(listing: list[dict[str, Any]]) -> None:
    """Print the result of `History.listing` as a table with one line for each run."""
    if not listing:
        echo("The job has no runs yet.")
        return
    rows = []
    for run in listing:
        marks = "".join(f" ({mark})" for mark in ("latest", "promoted", "pinned") if run[mark])
        counts = [_number(run[name], 12) for name in ("n_rows", "n_clusters", "n_iter")]
        rows.append([run["run"], run["status"] + marks, *counts, _number(run["inertia"], 8)])
    _print_table(["Run", "Status", "Rows", "Clusters", "Iterations", "Inertia"], rows, n_left=2)


def print_comparison(found: dict[str, Any]) -> None:
    """Print the result of `commands.compare`, with the most changed clusters first."""
    for side, location, status in zip(("From", "To"), found["runs"], found["status"], strict=True):
        echo(f"{side} {location} ({status})")
    for section in ("settings", "versions", "data", "scores", "clusters"):
        pairs, as_text = list(found[section].items()), _value_text
        if section == "clusters":
            pairs.sort(key=lambda pair: -_change_in_fraction(*pair[1]))
            as_text = _cluster_text
        echo(f"\n{section.capitalize()}:{'' if pairs else ' the same.'}")
        for key, (before, after) in pairs[:_MAX_DIFFERENCES]:
            echo(_printable(f"  {key}: {as_text(before)} -> {as_text(after)}"))
        if len(pairs) > _MAX_DIFFERENCES:
            echo(f"  And {len(pairs) - _MAX_DIFFERENCES:,} more, which --json lists.")


def _change_in_fraction(*clusters: dict[str, Any] | None) -> float:
    """Return how much a cluster's fraction of the rows differs between two runs.

    `clusters` are its two records, one from each run. None counts as a fraction of 0.
    """
    before, after = (cluster["share"] if cluster else 0 for cluster in clusters)
    return abs(after - before)


def _value_text(value: Any) -> str:
    """Return a setting or a score as short text for a comparison."""
    if isinstance(value, list):
        return textwrap.shorten(str(value), _MAX_LIST_WIDTH)
    return _number(value, 8) if value is None or isinstance(value, float) else str(value)


def _cluster_text(value: Any) -> str:
    """Return a cluster's size and the start of its centre as text, or "-" if it is absent."""
    if value is None:
        return "-"
    centre = value["centre"] or []
    place = ", ".join(map(_number, centre[:_MAX_FEATURES])) + ", …" * (len(centre) > _MAX_FEATURES)
    return f"{value['size']:,} rows ({value['share']:.1%})" + (f" at [{place}]" if centre else "")


def _print_table(header: Sequence[str], rows: Iterable[Sequence[str]], n_left: int = 0) -> None:
    """Print a table. The first `n_left` columns are aligned left, and the others right."""
    from rich import box, console, table, text

    grid = table.Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for i, name in enumerate(map(_printable, header)):
        grid.add_column(text.Text(name), justify="left" if i < n_left else "right", overflow="fold")
    for row in rows:
        grid.add_row(*map(text.Text, row))
    printer = console.Console(width=None if console.Console().is_terminal else 200)
    with printer.capture() as captured:
        printer.print(grid)
    echo(captured.get(), nl=False)


def _number(value: float | None, digits: int = 5) -> str:
    """Return a number with `digits` significant digits, or "-" if it is None or NaN."""
    return "-" if value is None or math.isnan(value) else f"{value:,.{digits}g}"


def _count(n: int, noun: str) -> str:
    return f"{n:,} {noun}{'s' * (n != 1)}"


def _printable(text: str) -> str:
    """Escape text that holds terminal control codes, as a name taken from the data might."""
    return text if text.isprintable() else ascii(text)
