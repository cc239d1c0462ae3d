"""The `kmeans-dask` command."""

import click

from kmeans_dask import __version__
from pipeline.cli import data, history, jobs


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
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
