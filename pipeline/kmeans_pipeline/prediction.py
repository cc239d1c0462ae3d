"""The `predict` command: labelling new data with a saved model."""

import contextlib
import shlex
from collections.abc import Iterator
from typing import Any

import kmeans_dask
from kmeans_dask import Listener, Points, defaults
from kmeans_dask.errors import AbsentColumnError, DataError, EmptyInputError
from kmeans_dask.io.atomic import remove_folder, scratch_name
from kmeans_dask.io.filesystems import absolute
from kmeans_pipeline.compute import computing
from kmeans_pipeline.config.loader import job_from
from kmeans_pipeline.config.schema import LAYOUT_KEYS, ComputeSection, Job
from kmeans_pipeline.errors import JobError
from kmeans_pipeline.runs.history import find_run
from kmeans_pipeline.stages import checks, fit, load


def label_with(saved: str, data: list[str], out: str, listener: Listener, **flags: Any) -> int:
    """Label `data` with the model at `saved`, write the labels to `out`, and return the row count.

    The extension of `out` chooses the format. `flags` are the command's, as keys of a job.
    """
    # The command has no flags for limits.
    with ComputeSection().limited(), _hinting_at_dialect(saved, flags):
        saved, out = absolute(saved), absolute(out)
        model, export = fit.saved_clusterer(saved), defaults.export_for(out) or "none"
        implied = {"path": [*map(absolute, data)], "missing": model.missing, "export": export}
        job = job_from(implied | flags, model={"path": saved})
        model.set_params(missing=job.input.missing)
        for source in (*job.input.paths, saved):
            if f"{out}/".startswith(f"{source}/"):
                raise JobError(f"Writing {out} would change {source}. Write the labels elsewhere.")
        # Scratch files go beside the output, where the workers can reach them.
        scratch = f"{out.rpartition('/')[0]}/{scratch_name()}"
        try:
            with computing(job.compute, listener):
                return _label(job, model, out, scratch, listener)
        finally:
            remove_folder(scratch)


@contextlib.contextmanager
def _hinting_at_dialect(saved: str, flags: dict[str, Any]) -> Iterator[None]:
    """Add to a DataError the CSV settings of the run that made the model, unless `flags` has them.

    They are only a hint: applying them could misread a number such as 1.500 in another file.
    """
    try:
        yield
    except DataError as error:
        dialect = run.manifest.get("dialect", {}) if (run := find_run(saved)) else {}
        keys = [key for key in dialect if key not in flags]
        if not keys:
            raise
        hint = " ".join(f"--{k.replace('_', '-')} {shlex.quote(str(dialect[k]))}" for k in keys)
        raise DataError(f"{error} The run read its own table with {hint}") from error


def _label(job: Job, model: Any, out: str, scratch: str, listener: Listener) -> int:
    """Write the labels, and warn if the rows differ from those of the fit. It takes one scan."""
    if exports := job.output.export != "none":
        points, labels = _open_with_ids(job, scratch, listener), f"{scratch}/labels.zarr"
        kmeans_dask.check_export(points, out)
    else:
        points, labels = load.open_input(job, listener, convert_in=scratch), out
    with points:
        kmeans_dask.write_labels(model, points, labels, distances=exports)
        with contextlib.suppress(EmptyInputError):  # Every row has the label -1.
            checks.warn_of_drift(kmeans_dask.measure_input_drift(model, points), model, points)
    if exports:
        layout = job.output.model_dump(include=LAYOUT_KEYS)
        kmeans_dask.export_labels(labels, out, data=points, **layout)
    return points.n_rows


def _open_with_ids(job: Job, scratch: str, listener: Listener) -> Points:
    """Open the input, and choose the column of row ids for the exported labels.

    If the job names none, use the id column of the run that made the model, provided that the table
    has it. A text table is converted in the folder `scratch`.
    """
    run = find_run(str(job.model.path))
    name = run and run.manifest.get("id_column")
    if name and load.is_table(job) and not job.input.id_column:
        try:
            with_ids = job.with_keys("input", id_column=name)
            return load.open_input(with_ids, listener, convert_in=scratch)
        except AbsentColumnError as error:
            if error.name != name:
                raise
    if not job.input.id_column and job.output.export in ("csv", "parquet"):
        listener.notice("Unless the data carries ids, they count rows from 0. See --id-column.")
    return load.open_input(job, listener, convert_in=scratch)
