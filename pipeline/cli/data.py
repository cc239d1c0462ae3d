"""Commands that read or write data without a job."""

from typing import Any

import click

import kmeans_dask
from kmeans_dask import defaults
from pipeline.cli.exits import guarded

_COUNT = click.IntRange(min=1)


@click.command()
@click.argument("kind", type=click.Choice(defaults.EXAMPLES))
@click.argument("out", metavar="OUT.zarr")
@click.option("--rows", "-n", type=_COUNT, help="Rows of a synthetic kind.  [default: 100000]")
@click.option("--features", type=_COUNT, help="Features of blobs.  [default: 2]")
@click.option("--clusters", type=_COUNT, help="Number of blobs.  [default: 8]")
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
@click.option("--array", help="The array to use, in a group that holds several.")
@click.option("--missing", type=click.Choice(["error", "skip"]), help="[default: as in the fit]")
@click.option("--scheduler", default="threads", help="threads, local or a scheduler's address.")
@guarded
def predict(model: str, data: str, out: str, scheduler: str, **options: Any) -> None:
    """Label DATA with MODEL: a saved model, a run folder, or a job's folder for its latest run."""
    from pipeline.prediction import label_with

    rows = label_with(model, data, out, scheduler, options)
    click.echo(f"Wrote {rows:,} labels to {out}")
