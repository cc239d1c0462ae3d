"""Commands about the runs that a job has made."""

from pathlib import Path

import click

from pipeline.cli.exits import guarded
from pipeline.cli.jobs import job_files, set_option

_run_name = click.argument("name", metavar="RUN")


@click.command()
@job_files
@set_option
@click.option("--json", "as_json", is_flag=True, help="Print a JSON list.")
@guarded
def runs(files: tuple[Path, ...], settings: tuple[str, ...], as_json: bool) -> None:
    """List a job's runs, oldest first."""
    from pipeline.cli.display import print_runs
    from pipeline.config.loader import load_job
    from pipeline.runs.files import to_json
    from pipeline.runs.history import History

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
    from pipeline import promotion
    from pipeline.config.loader import load_job

    click.echo(promotion.promote(load_job(files, settings), name))


@click.command()
@job_files
@_run_name
@set_option
@guarded
def pin(files: tuple[Path, ...], name: str, settings: tuple[str, ...]) -> None:
    """Keep a run from output.keep_last."""
    from pipeline import promotion
    from pipeline.config.loader import load_job

    click.echo(promotion.pin(load_job(files, settings), name, is_pinned=True))


@click.command()
@job_files
@_run_name
@set_option
@guarded
def unpin(files: tuple[Path, ...], name: str, settings: tuple[str, ...]) -> None:
    """Let output.keep_last remove a run again."""
    from pipeline import promotion
    from pipeline.config.loader import load_job

    click.echo(promotion.pin(load_job(files, settings), name, is_pinned=False))


@click.command()
@click.argument("first", metavar="RUN")
@click.argument("second", metavar="RUN")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object, with every cluster.")
@guarded
def compare(first: str, second: str, as_json: bool) -> None:
    """Say what differs between two runs' folders. A job's folder stands for its published run."""
    from pipeline import comparison
    from pipeline.cli.display import print_comparison
    from pipeline.runs.files import to_json

    found = comparison.compare(first, second)
    if as_json:
        click.echo(to_json(found))
    else:
        print_comparison(found)
