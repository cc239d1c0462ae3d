"""Commands that read or write data without a job."""

from typing import Any

import click

import kmeans_dask
from kmeans_dask import defaults
from pipeline.cli.exits import guarded
from pipeline.cli.inputs import as_settings, input_options, table_options
from pipeline.cli.logs import Screen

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
    from pipeline.prediction import label_with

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
    from pipeline.compute import computing
    from pipeline.config.loader import job_from
    from pipeline.steps.load import conversion_of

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
