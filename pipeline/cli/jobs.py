"""Commands about jobs."""

import json
from pathlib import Path
from typing import Any

import click

from pipeline.cli.exits import guarded
from pipeline.cli.inputs import as_settings, input_options
from pipeline.cli.logs import Screen
from pipeline.errors import describe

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
    from pipeline.cli.display import print_run
    from pipeline.config.loader import job_text, load_job
    from pipeline.runs.files import to_json
    from pipeline.runs.result import Result

    result = Result()
    try:
        job = load_job(files, settings)
        if dry_run:
            from pipeline.planning import describe_plan, plan

            facts = plan(job, force, screen)
            text = f"{job_text(job)}\n{describe_plan(facts)}"
            click.echo(to_json(facts | {"job": job.model_dump()}) if as_json else text)
            return
        from pipeline.runner import run_job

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
    from pipeline.starter import starter_job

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
    from pipeline.schedule.writers import schedule_text

    click.echo(schedule_text(files, settings, kind, **options), nl=False)


@click.command()
@guarded
def schema() -> None:
    """Print the JSON Schema of a job file."""
    from pipeline.config.schema import Job

    click.echo(json.dumps(Job.model_json_schema(), indent=2))
