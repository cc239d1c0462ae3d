"""Flags that say how to read data. Each stands for the key of `input` with its name.

Commands about jobs.

Commands about the runs that a job has made.

Commands that read or write data without a job.

The `kmeans-dask` command.
"""

import itertools
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, get_args

import click

import kmeans_dask
from kmeans_dask import __version__, defaults
from kmeans_dask.errors import SettingError
from kmeans_pipeline.cli.terminal import Screen, guarded
from kmeans_pipeline.errors import describe

_TABLE = [
    click.option("--format", help=f"If no ending says: {', '.join(get_args(defaults.Format))}."),
    click.option("--version", type=int, help="Delta's version or Iceberg's snapshot id."),
    click.option("--columns", help="The features, with commas between them."),
    click.option("--id-column", help="The column to carry through to exported labels."),
    click.option("--null-values", help="Text that means missing, with commas between values."),
    click.option("--separator", help="CSV: the character between cells, `tab` or `whitespace`."),
    click.option("--decimal", help="CSV: the decimal mark."),
    click.option("--thousands", help="CSV: the mark between thousands."),
    click.option("--encoding", help=f"CSV: {', '.join(get_args(defaults.Encoding))}."),
    click.option("--skip-rows", type=int, help="CSV: lines above the header."),
    click.option("--header/--no-header", default=None, help="CSV: whether columns are named."),
    click.option("--units-rows", type=int, help="CSV: lines to pass over under the header."),
]
_STORE = [
    click.option("--array", help="The array to use, in a group that holds several."),
    click.option("--feature-dim", help="The dimension that holds the features, or several."),
    click.option("--nodata", type=float, help="A value that means missing."),
    click.option("--missing", help="error, or skip to give rows with NaN the label -1."),
    click.option("--absent-chunks", help="error, or fill to read them as the fill value."),
]


def table_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(_TABLE):
        command = option(command)
    return command


def input_options(command: Callable[..., None]) -> Callable[..., None]:
    command = table_options(command)
    for option in reversed(_STORE):
        command = option(command)
    return command


def as_settings(flags: dict[str, Any]) -> dict[str, Any]:
    settings = {name: value for name, value in flags.items() if value is not None}
    for key in {"columns", "carry", "feature_dim", "null_values"} & set(settings):
        settings[key] = [name.strip() for name in settings[key].split(",")]
    if names := settings.get("feature_dim"):
        dims = [int(name) if name.removeprefix("-").isdecimal() else name for name in names]
        settings["feature_dim"] = dims if dims[1:] else dims[0]
    return settings


job_files = click.argument(
    "files", metavar="JOB...", nargs=-1, required=True, type=click.Path(path_type=Path)
)
set_option = click.option(
    "--set", "settings", metavar="KEY=VALUE", multiple=True, help="Override one key of the job."
)


@click.command()
@job_files
@set_option
@click.option("--dry-run", is_flag=True, help="Show the resolved job and the plan, and stop.")
@click.option("--force", is_flag=True, help="Run even if nothing has changed.")
@click.option("--json", "as_json", is_flag=True, help="Print the result as one JSON object.")
@click.option("--quiet", "-q", is_flag=True, help="Print nothing unless the run fails.")
@guarded
def run(
    files: tuple[Path, ...],
    settings: tuple[str, ...],
    dry_run: bool,
    force: bool,
    as_json: bool,
    quiet: bool,
    screen: Screen,
) -> None:
    """Run a job. Later files override earlier ones, and --set overrides all."""
    from kmeans_pipeline.cli.terminal import print_run
    from kmeans_pipeline.config.loader import job_text, load_job
    from kmeans_pipeline.runs.files import to_json
    from kmeans_pipeline.runs.journal import Result

    result = Result()
    try:
        job = load_job(files, settings)
        if dry_run:
            from kmeans_pipeline.planning import describe_plan, plan

            facts = plan(job, force, screen)
            text = f"{job_text(job)}\n{describe_plan(facts)}"
            click.echo(to_json(facts | {"job": job.model_dump()}) if as_json else text)
            return
        from kmeans_pipeline.runner import run_job

        run_job(job, result, screen, force)
    except BaseException as error:
        if as_json:
            click.echo(
                to_json(result.summary() | {"status": "failed", "error": describe(error)[1]})
            )
        raise
    screen.end_progress()
    if as_json:
        click.echo(to_json(result.summary()))
    elif not quiet:
        print_run(result.metrics, result.run_dir)


@click.command()
@click.argument("data")
@input_options
@guarded
def init(data: str, screen: Screen, **options: Any) -> None:
    """Print a commented job for DATA."""
    from kmeans_pipeline.starter import starter_job

    click.echo(starter_job(data, as_settings(options), screen), nl=False)


@click.command()
@job_files
@set_option
@click.option("--as", "kind", type=click.Choice(["cron", "systemd", "kubernetes"]), required=True)
@click.option("--image", help="Kubernetes: an image with kmeans-dask in it.")
@click.option("--claim", help="Kubernetes: a volume claim that holds the job's paths.")
@guarded
def schedule(files: tuple[Path, ...], settings: tuple[str, ...], kind: str, **options: Any) -> None:
    """Print the file with which a scheduler runs the job."""
    from kmeans_pipeline.schedule import schedule_text

    click.echo(schedule_text(files, settings, kind, **options), nl=False)


@click.command()
@guarded
def schema() -> None:
    """Print the JSON Schema of a job file."""
    from kmeans_pipeline.config.schema import Job

    click.echo(json.dumps(Job.model_json_schema(), indent=2))


_run_name = click.argument("name", metavar="RUN")


@click.command()
@job_files
@set_option
@click.option("--json", "as_json", is_flag=True, help="Print a JSON list.")
@guarded
def runs(files: tuple[Path, ...], settings: tuple[str, ...], as_json: bool) -> None:
    """List a job's runs, oldest first."""
    from kmeans_pipeline.cli.terminal import print_runs
    from kmeans_pipeline.config.loader import load_job
    from kmeans_pipeline.runs.files import to_json
    from kmeans_pipeline.runs.history import History

    listing = History.of(load_job(files, settings)).listing()
    if as_json:
        click.echo(to_json(listing))
    else:
        print_runs(listing)


@click.command()
@job_files
@_run_name
@set_option
@guarded
def promote(files: tuple[Path, ...], name: str, settings: tuple[str, ...]) -> None:
    """Publish a complete run: roll back, or accept one that failed a check."""
    from kmeans_pipeline import management
    from kmeans_pipeline.config.loader import load_job

    click.echo(management.promote(load_job(files, settings), name))


@click.command()
@job_files
@_run_name
@set_option
@guarded
def pin(files: tuple[Path, ...], name: str, settings: tuple[str, ...]) -> None:
    """Keep a run from output.keep_last."""
    from kmeans_pipeline import management
    from kmeans_pipeline.config.loader import load_job

    click.echo(management.pin(load_job(files, settings), name, is_pinned=True))


@click.command()
@job_files
@_run_name
@set_option
@guarded
def unpin(files: tuple[Path, ...], name: str, settings: tuple[str, ...]) -> None:
    """Let output.keep_last remove a run again."""
    from kmeans_pipeline import management
    from kmeans_pipeline.config.loader import load_job

    click.echo(management.pin(load_job(files, settings), name, is_pinned=False))


@click.command()
@click.argument("first", metavar="RUN")
@click.argument("second", metavar="RUN")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object, with every cluster.")
@guarded
def compare(first: str, second: str, as_json: bool) -> None:
    """Say what differs between two runs' folders. A job's folder stands for its published run."""
    from kmeans_pipeline import management
    from kmeans_pipeline.cli.terminal import print_comparison
    from kmeans_pipeline.runs.files import to_json

    found = management.compare(first, second)
    if as_json:
        click.echo(to_json(found))
    else:
        print_comparison(found)


_COUNT = click.IntRange(min=1)
_SCHEDULER = click.option(
    "--scheduler", default="threads", help="threads, local or a scheduler's address."
)


@click.command()
@click.argument("kind", type=click.Choice(defaults.EXAMPLES))
@click.argument("out", metavar="OUT.zarr")
@click.option("--rows", "-n", type=_COUNT, help="Rows of a synthetic kind.  [default: 100000]")
@click.option("--features", type=_COUNT, help="Features of blobs, or bands of a raster.")
@click.option("--clusters", type=_COUNT, help="Number of blobs, or of land covers.")
@click.option("--noise", type=click.FloatRange(0, 1e30), help="Standard deviation of the noise.")
@click.option("--seed", type=click.IntRange(min=0), default=defaults.SEED, show_default=True)
@guarded
def generate(kind: str, out: str, **options: Any) -> None:
    """Write example data: `points`, and the true `labels` where they are known."""
    shape = kmeans_dask.write_example(kind, out, **options)
    click.echo(f"Wrote {' × '.join(f'{side:,}' for side in shape)} values to {out}")


@click.command()
@click.argument("model")
@click.argument("data")
@click.argument("out", metavar="OUT.zarr")
@input_options
@click.option("--carry", help="Columns to copy into a table, with commas between them.")
@click.option("--partition-by-cluster", is_flag=True, default=None, help="A folder per cluster.")
@click.option(
    "--escape-formulas/--no-escape-formulas",
    default=None,
    help="In CSV, put ' before text that a spreadsheet would run.  [default: escape]",
)
@_SCHEDULER
@guarded
def predict(
    model: str, data: str, out: str, scheduler: str, screen: Screen, **options: Any
) -> None:
    """Label DATA with MODEL: a saved model, a run folder, or a job's folder for its latest run.

    An OUT that ends in .csv or .parquet gets a table of id, label and distance. One that ends
    in .tif or .nc gets a GeoTIFF or a NetCDF file.
    """
    from kmeans_pipeline.prediction import label_with

    rows = label_with(model, data, out, scheduler, as_settings(options), screen)
    click.echo(f"Wrote {rows:,} labels to {out}")


@click.command()
@click.argument("tables", metavar="TABLE...", nargs=-1, required=True)
@click.argument("out", metavar="OUT.zarr")
@table_options
@click.option("--weights", help="The column with each row's weight.")
@click.option("--reference", help="The column with known labels.")
@_SCHEDULER
@guarded
def ingest(
    tables: tuple[str, ...],
    out: str,
    reference: str | None,
    scheduler: str,
    screen: Screen,
    **options: Any,
) -> None:
    """Convert CSV or Parquet files to one Zarr store."""
    from kmeans_pipeline.compute import computing
    from kmeans_pipeline.config.loader import job_from
    from kmeans_pipeline.stages.load import conversion_of

    settings = {"path": "table.csv"} | as_settings(options)
    job = job_from(
        {
            "input": settings,
            "evaluate": {"reference": reference},
            "compute": {"scheduler": scheduler},
        }
    )
    with computing(job.compute, screen):
        found = kmeans_dask.ingest(tables, out, listener=screen, **conversion_of(job))
    click.echo(f"Wrote {found.n_rows:,} rows of {len(found.columns):,} columns to {out}")


class _Commands(click.Group):
    def main(self, args: Any = None, *more: Any, **options: Any) -> Any:
        """Under an ASCII locale, start again in Python's UTF-8 mode, which is set only at start."""
        if args is None and sys.getfilesystemencoding() == "ascii":
            os.execv(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]])
        return super().main(args, *more, **options)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Refuse a secret before any message can repeat it. A job checks its own `--set` values."""
        for before, word in itertools.pairwise(["", *args]):
            if ":/" in word and before != "--set":
                from kmeans_dask.io.filesystems import refuse_secrets

                try:
                    refuse_secrets(word)
                except SettingError as error:
                    raise click.UsageError(str(error)) from None
        return super().parse_args(ctx, args)


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__, prog_name="kmeans-dask")
def main() -> None:
    """Exact, reproducible k-means for point sets larger than memory.

    \b
    Start with:
      kmeans-dask generate blobs blobs.zarr
      kmeans-dask init blobs.zarr > job.yaml
      kmeans-dask run job.yaml
    """


for command in (run, init, schedule, schema):
    main.add_command(command)
for command in (runs, promote, pin, unpin, compare):
    main.add_command(command)
for command in (generate, predict, ingest):
    main.add_command(command)
