"""Commands about jobs."""

import json
from pathlib import Path

import click

from pipeline.cli.exits import describe, guarded
from pipeline.cli.logs import end_progress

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
@click.option("--json", "as_json", is_flag=True, help="Print the result as one JSON object.")
@click.option("--quiet", "-q", is_flag=True, help="Print nothing unless the run fails.")
@guarded
def run(
    files: tuple[Path, ...], settings: tuple[str, ...], dry_run: bool, as_json: bool, quiet: bool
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

            facts = plan(job)
            text = f"{job_text(job)}\n{describe_plan(facts)}"
            click.echo(to_json(facts | {"job": job.model_dump()}) if as_json else text)
            return
        from pipeline.runner import run_job

        run_job(job, result)
    except BaseException as error:
        if as_json:
            click.echo(
                to_json(result.summary() | {"status": "failed", "error": describe(error)[1]})
            )
        raise
    end_progress()
    if as_json:
        click.echo(to_json(result.summary()))
    elif not quiet:
        print_run(result.metrics, result.run_dir)


@click.command()
@click.argument("data")
@click.option("--array", help="The array to use, in a group that holds several.")
@guarded
def init(data: str, array: str | None) -> None:
    """Print a commented job for DATA."""
    from pipeline.starter import starter_job

    click.echo(starter_job(data, array), nl=False)


@click.command()
@guarded
def schema() -> None:
    """Print the JSON Schema of a job file."""
    from pipeline.config.schema import Job

    click.echo(json.dumps(Job.model_json_schema(), indent=2))
