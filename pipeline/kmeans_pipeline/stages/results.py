"""A run's results: its labels, curation and example rows, their exports, and that of a model."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet
from dask.utils import format_bytes

from kmeans_dask import Points, assess, export_labels, export_sample
from kmeans_dask.analysis.curation import ColumnPriority
from kmeans_dask.backends.reference.arrays import Array
from kmeans_dask.engine.points import on_workers
from kmeans_dask.estimators.base import model_of
from kmeans_dask.io import atomic, filesystems
from kmeans_dask.io.columns import Column, cells_at
from kmeans_dask.io.exports import Export, check_is_free
from kmeans_dask.io.manifest import Manifest
from kmeans_pipeline.config.schema import LAYOUT_KEYS, Job
from kmeans_pipeline.errors import JobError
from kmeans_pipeline.runs.files import Folder, Journal
from kmeans_pipeline.stages.load import reference_column, table_columns

#: `ingest` stores known labels as hashes of 52 bits, nearly all of which are above this.
_LEAST_HASH = 2**36
#: The most characters of an example's cell: a long title, or the start of a document.
_MOST_CHARACTERS = 200


def priority_of(job: Job, points: Points) -> ColumnPriority | None:
    """Return the priorities of `curate.duplicates.keep`. Raise if their first cell is unusable."""
    if not (keep := job.curate.duplicates and job.curate.duplicates.keep):
        return None
    column = points.dataset.column(keep.max or keep.min or "")
    priority = ColumnPriority(column, 1 if keep.max else -1)
    priority.numbers(cells_at(column, np.zeros(1, int)))
    return priority


def label(job: Job, model: Any, points: Points, excluded: Any, labels: str) -> dict[str, Any]:
    """Write the labels to the path `labels`, and return the metrics from the same scan.

    `excluded` holds the open rows of `curate.exclude`, if any.
    """
    duplicates, sample, exclude = job.curate.duplicates, job.curate.sample, job.curate.exclude
    metrics = assess(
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
    _name_known_labels(job, points, metrics["clusters"])
    return metrics


def _float_text(value: float) -> str:
    """Return a whole number in full, because it may be an id or a date, and others briefly."""
    return f"{value:.16g}" if value.is_integer() else f"{value:.6g}"


def _texts(column: Column, rows: Array, most: int | None = None) -> dict[int, str]:
    """Return the cells of some rows as text, by row. With `most`, long cells are shortened."""
    cells = cells_at(column, rows).to_pylist()
    cells = (_float_text(c) if most and isinstance(c, float) else c for c in cells)
    found = ("" if cell is None else str(cell) for cell in cells)
    short = (f"{text[: most - 1]}…" if most and len(text) > most else text for text in found)
    return dict(zip(rows.tolist(), short, strict=True))


def _name_known_labels(job: Job, points: Points, clusters: list[dict[str, Any]]) -> None:
    """Give each cluster its `commonest_label` as text. A file of labels holds only numbers."""
    clusters = [cluster for cluster in clusters if "commonest_label_row" in cluster]
    rows, texts = np.array([cluster["commonest_label_row"] for cluster in clusters], int), {}
    for name in reference_column(job):
        texts = _texts(points.dataset.column(name), rows, _MOST_CHARACTERS)
    for cluster, row in zip(clusters, rows, strict=True):
        text = texts.get(row, _float_text(code := cluster.pop("commonest_label_code")))
        is_hash = code > _LEAST_HASH and text == _float_text(code)
        cluster["commonest_label"] = f"as in row {row}" if is_hash else text


def _add_examples(job: Job, points: Points, metrics: dict[str, Any]) -> None:
    """Give the rows that `metrics` names their ids or places, and their `output.examples`."""
    steps = metrics.get("duplicate_thresholds", {}).get("steps", [])
    owners = [(cluster, "nearest_") for cluster in metrics["clusters"]]
    owners += [(pair, "") for step in steps for pair in step["pairs"]]
    rows = np.array([row for owner, prefix in owners for row in owner[f"{prefix}rows"]], int)

    dataset = points.dataset
    ids = _texts(dataset.ids, rows) if dataset.ids and dataset.ids.shape == points.shape else None
    if not ids and points.source.is_raster:  # A tile's path starts at the input's first wildcard.
        folder = re.split(r"/[^/]*[*?[]", points.source.name)[0] + "/"
        ids = {row: points.source.locate(row).removeprefix(folder) for row in rows.tolist()}
    shown = {n: _texts(dataset.column(n), rows, _MOST_CHARACTERS) for n in job.output.examples}
    for owner, prefix in owners:
        own = owner[f"{prefix}rows"]
        owner |= {f"{prefix}ids": [ids[row] for row in own]} if ids else {}
        owner |= {"examples": [{n: shown[n][row] for n in shown} for row in own]} if shown else {}


def for_export(job: Job, points: Points) -> Points:
    """Return the points with only the columns of `output.carry`, and not those for other uses."""
    dataset = points.dataset
    columns = dict.fromkeys(map(dataset.column, job.output.carry))
    carried = tuple(column for column in columns if column is not dataset.ids)
    return Points(replace(dataset, carried=carried), points.listener)


def export(job: Job, manifest: Manifest, points: Points, folder: Folder, journal: Journal) -> None:
    """Write the job's exports of the labels, of the sample and of the kept rows in `folder`."""
    labels, exportable = folder.of("labels.zarr"), for_export(job, points)
    if name := job.output.exported_name:
        layout = job.output.model_dump(include=LAYOUT_KEYS)
        with journal.stage("export"):
            export_labels(labels, folder.of(name), data=exportable, **layout)
    if job.exports_sample:
        with journal.stage("sample"):
            export_sample(labels, folder.of("sample.parquet"), exportable)
    if job.curate.export:
        from kmeans_dask.io.exports.kept import write_kept

        with journal.stage("kept"):  # A table keeps all its columns. Others get ids and `carry`.
            names = table_columns(job, manifest)
            columns = [*map(points.dataset.column, names)] or exportable.dataset.exported_columns
            kept = Export(folder.of("kept.parquet"), on_workers, journal, carried=tuple(columns))
            write_kept(labels, kept, points.dataset, is_table=bool(names))


def count_reads(points: Points) -> dict[str, Any]:
    """Log and return the manifest's `reads`: the input's scans, and the bytes cached and spilled.

    Call it inside the `with` block of `points`, while the caches still exist.
    """
    traffic = points.traffic()._asdict()
    n_reads = round(traffic.pop("rows_read") / points.n_rows, 2)
    size = {name: format_bytes(value) for name, value in traffic.items() if "bytes" in name}
    points.listener.notice(
        f"The input was read {'once' if n_reads == 1 else f'{n_reads:g} times'}. Cached in memory: "
        f"{size['cached_bytes']} of chunks, and {size['state_bytes']} of solver state. Spilled to "
        f"disk: {size['spilled_bytes']}, with {size['bytes_read_from_spill']} read back."
    )
    return {"input_reads": n_reads, **traffic}


_ENDINGS = (".sql", ".onnx", ".csv", ".parquet", ".npy")
#: Parquet keeps statistics for each column, so wider centres are stored as one column of lists.
_MOST_COLUMNS = 4096


def export_model(estimator: Any, out: str, **sql_options: Any) -> None:
    """Write the model to the new file `out`, in the format that its ending names.

    `sql_options` are the arguments of `to_sql`.
    """
    model, ending = model_of(estimator), Path(out).suffix.lower()
    if ending not in _ENDINGS:
        raise JobError(f"{out} should end in one of {', '.join(_ENDINGS)}.")
    if ending != ".sql" and sql_options:
        raise JobError(f"--{min(sql_options)} is for a .sql file. Leave it out.")
    if ending == ".sql" and "table" not in sql_options:
        raise JobError("A .sql file needs --table, the name of the table whose rows it labels.")
    check_is_free(out := filesystems.absolute(out))
    atomic.make_folder(out.rpartition("/")[0], parents=True)
    with atomic.new_file(out) as path, Path(path).open("wb") as file:
        if ending == ".sql":
            file.write(f"{estimator.to_sql(**sql_options)}\n".encode())
        elif ending == ".onnx":
            file.write(estimator.to_onnx().SerializeToString())
        elif ending == ".npy":
            np.save(file, model.prototypes)
        elif ending == ".parquet":
            pyarrow.parquet.write_table(_centre_table(model, _MOST_COLUMNS), file)
        else:
            from kmeans_dask.io.exports.tables import write_csv

            write_csv([_centre_table(model, np.inf)], path, escape=True)


def _centre_table(model: Any, most_columns: float) -> pyarrow.Table:
    """Return an Arrow table with each cluster's label, and its centre in the input's units."""
    centres, names = model.prototypes, model.column_names
    labels, label_name = np.arange(len(centres), dtype=np.int32), model.result_name("label")
    if len(names) <= most_columns:
        return pyarrow.table([labels, *centres.T], [label_name, *names])
    vectors = pyarrow.FixedSizeListArray.from_arrays(centres.ravel(), len(names))
    return pyarrow.table([labels, vectors], [label_name, "center"])
