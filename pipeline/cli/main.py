"""The `kmeans-dask` command."""

import itertools
import os
import sys
from typing import Any

import click

from kmeans_dask import __version__
from kmeans_dask.errors import SettingError
from pipeline.cli import data, history, jobs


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
                from kmeans_dask.locations import refuse_secrets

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


for command in (jobs.run, jobs.init, jobs.schedule, jobs.schema):
    main.add_command(command)
for command in (history.runs, history.promote, history.pin, history.unpin, history.compare):
    main.add_command(command)
for command in (data.generate, data.predict, data.ingest):
    main.add_command(command)
