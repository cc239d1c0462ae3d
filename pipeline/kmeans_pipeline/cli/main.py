"""The `kmeans-dask` command, with each subcommand and its flags.

A subcommand imports the modules that do its work only when it runs. This keeps `--help` fast, since
it loads no numeric library.
"""

import atexit
import gc
import itertools
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, get_args

import click
from click import Choice, argument, option

import kmeans_dask
from kmeans_dask import defaults
from kmeans_dask.errors import SettingError
from kmeans_pipeline.cli import terminal
from kmeans_pipeline.cli.terminal import Screen, echo, guarded
from kmeans_pipeline.errors import describe

#: Imports create a million lasting objects. With Python's usual 700, collecting garbage among them,
#: and again at the exit, takes a third of a small job's time.
_OBJECTS_PER_COLLECTION = 50_000


class _MainGroup(click.Group):
    """The top-level command. It checks the locale and the arguments before a subcommand runs."""

    def main(self, args: Any = None, *more: Any, **options: Any) -> Any:
        """Run the command. In an ASCII locale, first restart Python to turn on its UTF-8 mode."""
        if args is None and sys.getfilesystemencoding() == "ascii":
            os.execv(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]])
        if args is None:  # This process is ours, and not a caller's.
            gc.set_threshold(_OBJECTS_PER_COLLECTION)
            atexit.register(gc.freeze)
        return super().main(args, *more, **options)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Parse the arguments, but first refuse a URL with a secret, which errors would repeat."""
        for before, word in itertools.pairwise(["", *args]):
            if ":/" in word and before not in ("--set", "--where"):  # Those are checked later.
                from kmeans_dask.io.filesystems import refuse_secrets

                try:
                    refuse_secrets(word)
                except SettingError as error:
                    raise click.UsageError(str(error)) from None
        return super().parse_args(ctx, args)


_HELP_SETTINGS = {"help_option_names": ["-h", "--help"], "max_content_width": 100}


@click.group(cls=_MainGroup, context_settings=_HELP_SETTINGS)
@click.version_option(kmeans_dask.__version__, prog_name="kmeans-dask")
def main() -> None:
    """Exact, reproducible k-means for point sets larger than memory.

    \b
    Start with:
      kmeans-dask generate blobs blobs.zarr
      kmeans-dask init blobs.zarr > job.yaml
      kmeans-dask run job.yaml
    """


def _command(*parameters: Callable[..., Any]) -> Callable[[Callable[..., None]], click.Command]:
    """Return a decorator that makes a function a subcommand with these arguments and options."""

    def register(function: Callable[..., None]) -> click.Command:
        for decorate in reversed([*parameters, guarded]):
            function = decorate(function)
        return main.command()(function)

    return register


_JOB = (
    argument("files", metavar="JOB...", nargs=-1, required=True, type=click.Path(path_type=Path)),
    option(
        "--set", "settings", metavar="KEY=VALUE", multiple=True, help="Override one key of the job."
    ),
)
_RUN = argument("name", metavar="RUN")
_DATA = argument("data", metavar="DATA...", nargs=-1, required=True)
_OUT = argument("out", metavar="OUT.zarr")
_JSON = option("--json", "as_json", is_flag=True, help="Print the whole result as JSON.")
_SCHEDULER = option(
    "--scheduler", default="threads", help="Where to run: threads, local or a scheduler's address."
)
_DATE = option("--date", help="The value of $date in `where`.  [default: today]")
#: The flags that say how to read a table. Each sets the key of a job that has its name.
_TABLE_FLAGS = (
    option("--format", help=f"The input's format: {', '.join(get_args(defaults.FormatName))}."),
    option("--version", type=int, help="The Delta version or Iceberg snapshot id to read."),
    option("--where", help="A SQL condition that chooses the rows."),
    _DATE,
    option("--columns", help="The columns to use as features, separated by commas."),
    option("--id-column", help="The column of row ids, written beside exported labels."),
    option("--null-values", help="Texts that mark a missing value, separated by commas."),
    option("--separator", help="CSV: the character between cells, `tab` or `whitespace`."),
    option("--decimal", help="CSV: the decimal mark."),
    option("--thousands", help="CSV: the thousands separator."),
    option("--encoding", help=f"CSV: one of {', '.join(get_args(defaults.Encoding))}."),
    option("--skip-rows", type=int, help="CSV: how many lines to skip above the header."),
    option("--header/--no-header", default=None, help="CSV: whether it has a header line."),
    option("--units-rows", type=int, help="CSV: how many lines to skip below the header."),
)
#: The flags that say how to read any input: an array, a raster or a table.
_INPUT_FLAGS = (
    option("--array", help="The array to cluster, if the input holds several."),
    option("--feature-dim", help="The array dimension, or dimensions, of the features."),
    option("--select", help="Ranges of coordinates, such as '{x: [500, 900]}'."),
    option("--files-are", help="What several rasters are: tiles, bands or dates."),
    option("--nodata", type=float, help="A number that marks a missing value."),
    option("--missing", help="For a row with a missing value: error, or skip for label -1."),
    option("--absent-chunks", help="For a Zarr chunk that is not stored: error, or fill."),
    *_TABLE_FLAGS,
)


def _as_settings(flags: dict[str, Any]) -> dict[str, Any]:
    """Convert command-line flags to the values of job keys, and drop those that are None.

    A flag that holds a list, such as `columns`, is split at its commas.
    """
    settings = {name: value for name, value in flags.items() if value is not None}
    for key in {"columns", "carry", "feature_dim", "null_values"} & set(settings):
        settings[key] = [name.strip() for name in settings[key].split(",")]
    if "select" in settings:
        from kmeans_pipeline.config.loader import read_setting

        settings |= read_setting(f"select={settings['select']}").values
    if names := settings.get("feature_dim"):
        dims = [int(name) if name.removeprefix("-").isdecimal() else name for name in names]
        settings["feature_dim"] = dims if len(dims) > 1 else dims[0]
    return settings


@_command(
    *_JOB,
    _DATE,
    option("--dry-run", is_flag=True, help="Show the resolved job and the plan, and stop."),
    option("--force", is_flag=True, help="Run even if nothing has changed."),
    _JSON,
    option("--quiet", "-q", is_flag=True, help="Print nothing unless the run fails."),
)
def run(date: str | None, as_json: bool, quiet: bool, screen: Screen, **flags: Any) -> None:
    """Run a job. Later JOB files override earlier ones, and --set overrides them all."""
    from kmeans_pipeline.runner import run_job

    files, settings = flags.pop("files"), flags.pop("settings")
    overrides = [*settings, f"date={json.dumps(date)}"] if date else settings
    try:
        result = run_job(files, overrides, listener=screen, **flags)
    except BaseException as error:
        if as_json and (failed := getattr(error, "result", None)):
            terminal.print_json(failed.summary() | {"error": describe(error)[1]})
        raise
    if as_json:
        terminal.print_json(result.plan or result.summary())
    elif result.plan:
        from kmeans_pipeline.attempt import describe_plan

        echo(describe_plan(result.plan))
    elif not quiet:
        terminal.print_run(result.metrics, result.run_dir)


@_command(_DATA, *_INPUT_FLAGS)
def init(data: list[str], screen: Screen, **flags: Any) -> None:
    """Inspect DATA, and print a job file for it with comments."""
    from kmeans_pipeline.starter import starter_job

    echo(starter_job(data, _as_settings(flags), screen), nl=False)


@_command(
    *_JOB,
    option("--as", "kind", type=Choice(["cron", "systemd", "kubernetes"]), required=True),
    option("--image", help="Kubernetes: a container image that has kmeans-dask installed."),
    option("--claim", help="Kubernetes: the volume claim that holds the job's files."),
)
def schedule(**options: Any) -> None:
    """Print a file with which cron, systemd or Kubernetes runs a job on its schedule."""
    from kmeans_pipeline.schedule import schedule_text

    echo(schedule_text(**_as_settings(options)), nl=False)


@_command()
def schema() -> None:
    """Print the JSON Schema of a job file."""
    from kmeans_pipeline.config.schema import Job

    echo(json.dumps(Job.model_json_schema(), indent=2))


@_command(*_JOB, _JSON)
def runs(files: tuple[Path, ...], settings: tuple[str, ...], as_json: bool) -> None:
    """List a job's runs, oldest first."""
    from kmeans_pipeline.config.loader import load_job
    from kmeans_pipeline.runs.history import History

    show = terminal.print_json if as_json else terminal.print_runs
    show(History(load_job(files, settings)).listing())


@_command(*_JOB, _RUN)
def promote(files: tuple[Path, ...], settings: tuple[str, ...], name: str) -> None:
    """Publish a complete run: roll back to an earlier one, or accept one that failed a check."""
    from kmeans_pipeline import commands

    echo(commands.promote(files, settings, name))


@_command(*_JOB, _RUN)
def pin(files: tuple[Path, ...], settings: tuple[str, ...], name: str) -> None:
    """Protect a run from being removed by output.keep_last."""
    from kmeans_pipeline import commands

    echo(commands.pin(files, settings, name, is_pinned=True))


@_command(*_JOB, _RUN)
def unpin(files: tuple[Path, ...], settings: tuple[str, ...], name: str) -> None:
    """Let output.keep_last remove a pinned run again."""
    from kmeans_pipeline import commands

    echo(commands.pin(files, settings, name, is_pinned=False))


@_command(argument("first", metavar="RUN"), argument("second", metavar="RUN"), _JSON)
def compare(first: str, second: str, as_json: bool) -> None:
    """Show how two runs differ. Each RUN is a run's folder, or a job's for its published run."""
    from kmeans_pipeline import commands

    show = terminal.print_json if as_json else terminal.print_comparison
    show(commands.compare(first, second))


_COUNT = click.IntRange(min=1)


@_command(
    argument("kind", type=Choice(defaults.EXAMPLES)),
    _OUT,
    option("--rows", "-n", type=_COUNT, help="Number of synthetic rows.  [default: 100000]"),
    option("--features", type=_COUNT, help="Number of features (blobs) or bands (raster)."),
    option("--clusters", type=_COUNT, help="Number of blobs, or of a raster's land covers."),
    option("--noise", type=click.FloatRange(0, 1e30), help="The noise's standard deviation."),
    option("--seed", type=click.IntRange(min=0), default=defaults.SEED, show_default=True),
)
def generate(kind: str, out: str, **options: Any) -> None:
    """Write example data to a Zarr group: `points`, and the true `labels` if they are known."""
    shape = kmeans_dask.write_example(kind, out, **options)
    echo(f"Wrote {' × '.join(f'{side:,}' for side in shape)} values to {out}")


@_command(
    argument("model"),
    _DATA,
    _OUT,
    *_INPUT_FLAGS,
    option("--carry", help="Columns to copy into the output table, separated by commas."),
    option(
        "--partition-by-cluster", is_flag=True, default=None, help="Write one folder per cluster."
    ),
    option(
        "--escape-formulas/--no-escape-formulas",
        default=None,
        help="In CSV, put ' before text that a spreadsheet would run.  [default: escape]",
    ),
    _SCHEDULER,
)
def predict(model: str, data: list[str], out: str, screen: Screen, **flags: Any) -> None:
    """Label DATA with MODEL: a saved model, a run folder, or a job's folder for its latest run.

    If OUT ends in .csv or .parquet, it is a table of id, label and distance. If it ends in .tif or
    .nc, it is a GeoTIFF or a NetCDF file. Otherwise it is a Zarr group.
    """
    from kmeans_pipeline.commands import label_with

    rows = label_with(model, data, out, screen, **_as_settings(flags))
    echo(f"Wrote {rows:,} labels to {out}")


@_command(
    argument("model"),
    argument("out"),
    option("--table", help="SQL: the table or view whose rows the query labels."),
    option(
        "--dialect",
        type=Choice(get_args(defaults.SqlDialect)),
        help="SQL: the database that runs the query.  [default: duckdb]",
    ),
    option("--columns", help="SQL: the features' columns, or one column of vectors."),
)
def export(model: str, out: str, **flags: Any) -> None:
    """Write MODEL as OUT.sql or OUT.onnx, or its centres as OUT.csv, OUT.parquet or OUT.npy.

    MODEL is a saved model, a run folder, or a job's folder for its latest run.
    """
    from kmeans_pipeline.stages import fit, results

    estimator, options = fit.saved_clusterer(model), _as_settings(flags)
    if len(options.get("columns", ())) == 1 < estimator.n_features_in_:
        [options["columns"]] = options["columns"]
    results.export_model(estimator, out, **options)
    echo(f"Wrote {out}")


@_command(
    argument("tables", metavar="TABLE...", nargs=-1, required=True),
    _OUT,
    *_TABLE_FLAGS,
    option("--weights", help="The column that holds each row's weight."),
    option("--reference", help="The column that holds known labels."),
    _SCHEDULER,
)
def ingest(tables: tuple[str, ...], out: str, screen: Screen, **flags: Any) -> None:
    """Convert tables, such as CSV or Parquet files, to one Zarr store."""
    from kmeans_pipeline.compute import computing
    from kmeans_pipeline.config.loader import job_from
    from kmeans_pipeline.stages.load import conversion_of

    # The flags are validated as the keys of a job that reads a table. Its path is a placeholder.
    job = job_from({"path": "table.csv"} | _as_settings(flags))
    with computing(job.compute, screen):
        found = kmeans_dask.ingest(tables, out, listener=screen, **conversion_of(job))
    echo(f"Wrote {found.n_rows:,} rows of {len(found.columns):,} columns to {out}")


@_command()
def warm() -> None:
    """Compile all the vector code for this CPU now, as when building an image."""
    from kmeans_pipeline.warming import warm_cache

    echo(f"The compiled code is in {warm_cache()}")
