"""A run's results for each row: its labels and curation, their exports, and example rows."""

from dataclasses import replace
from typing import Any

import numpy as np

import kmeans_dask
from kmeans_dask import Points
from kmeans_dask.analysis.duplicates import ColumnPriority
from kmeans_dask.engine.points import on_workers
from kmeans_dask.io.columns import Column, cells_at
from kmeans_dask.io.exports import Export
from kmeans_dask.io.manifest import Manifest
from kmeans_pipeline.config.schema import Job
from kmeans_pipeline.stages.load import table_columns

#: The most characters of an example's cell: a long title, or the start of a document.
_MOST_CHARACTERS = 200


def priority_of(job: Job, points: Points) -> ColumnPriority | None:
    """Return the priorities of `curate.duplicates.keep`. Raise if their first cell is unusable."""
    if not (keep := job.curate.duplicates and job.curate.duplicates.keep):
        return None
    priority = ColumnPriority(
        points.dataset.column(keep.max or keep.min or ""), 1 if keep.max else -1
    )
    priority.numbers(cells_at(priority.column, np.zeros(1, int)))
    return priority


def label(job: Job, model: Any, points: Points, excluded: Any, labels: str) -> dict[str, Any]:
    """Write the labels to the path `labels`, and return the metrics from the same scan.

    `excluded` holds the open rows of `curate.exclude`, if any.
    """
    duplicates, sample, exclude = job.curate.duplicates, job.curate.sample, job.curate.exclude
    metrics = kmeans_dask.assess(
        model,
        points,
        labels,
        distances=bool(job.output.exported_name) or job.exports_sample,
        n_nearest=job.output.n_nearest,
        duplicates_within=duplicates.threshold if duplicates else None,
        priority=priority_of(job, points),
        n_probe=duplicates.n_probe if duplicates else 1,
        exclude=excluded,
        exclude_within=exclude.threshold if exclude else None,
        n_sampled=sample.n_rows if sample else None,
        random_state=job.seed,
    ).metrics
    _add_examples(job, points, metrics)
    return metrics


def _add_examples(job: Job, points: Points, metrics: dict[str, Any]) -> None:
    """Give the rows that `metrics` names their ids and their cells of `output.examples`."""
    steps = metrics.get("duplicate_thresholds", {}).get("steps", [])
    owners = [(cluster, "nearest_") for cluster in metrics["clusters"]]
    owners += [(pair, "") for step in steps for pair in step["pairs"]]
    rows = np.array([row for owner, prefix in owners for row in owner[f"{prefix}rows"]], int)

    def texts(column: Column, most: int | None = None) -> dict[int, str]:
        cells = cells_at(column, rows).to_pylist()
        cells = (f"{c:.6g}" if most and isinstance(c, float) else c for c in cells)
        found = ("" if cell is None else str(cell) for cell in cells)
        short = (f"{text[: most - 1]}…" if most and len(text) > most else text for text in found)
        return dict(zip(rows.tolist(), short, strict=True))

    dataset = points.dataset
    ids = texts(dataset.ids) if dataset.ids and dataset.ids.shape == points.shape else None
    shown = {name: texts(dataset.column(name), _MOST_CHARACTERS) for name in job.output.examples}
    for owner, prefix in owners:
        own = owner[f"{prefix}rows"]
        owner |= {f"{prefix}ids": [ids[row] for row in own]} if ids else {}
        owner |= {"examples": [{n: shown[n][row] for n in shown} for row in own]} if shown else {}


def for_export(job: Job, points: Points) -> Points:
    """Return the points with only the columns of `output.carry`, and not those for other uses."""
    dataset = points.dataset
    carried = (
        c for c in dict.fromkeys(map(dataset.column, job.output.carry)) if c is not dataset.ids
    )
    return Points(replace(dataset, carried=tuple(carried)), points.listener)


def export_kept(job: Job, manifest: Manifest, points: Points, labels: str, path: str) -> None:
    """Write kept.parquet to `path`: a table with all its columns, or else ids, `carry` and rows."""
    from kmeans_dask.io.exports.kept import write_kept

    dataset, names = points.dataset, table_columns(job, manifest)
    columns = [*map(dataset.column, names)] or for_export(job, points).dataset.exported_columns
    export = Export(path, on_workers, points.listener, carried=tuple(columns))
    write_kept(labels, export, dataset, is_table=bool(names))
