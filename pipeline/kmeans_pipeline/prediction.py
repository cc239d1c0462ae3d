"""The `predict` command: labelling new data with a saved model."""

import contextlib
import itertools
import shlex
from typing import Any

import kmeans_dask
from kmeans_dask import Listener, Points, defaults
from kmeans_dask.errors import AbsentColumnError, DataError, EmptyInputError
from kmeans_dask.io.atomic import remove_folder, scratch_name
from kmeans_dask.io.filesystems import absolute
from kmeans_pipeline.compute import computing, limited
from kmeans_pipeline.config.loader import job_from
from kmeans_pipeline.config.schema import ComputeSection, Job
from kmeans_pipeline.errors import JobError
from kmeans_pipeline.runs.files import Folder
from kmeans_pipeline.runs.history import find_run
from kmeans_pipeline.stages.checks import warn_of_drift
from kmeans_pipeline.stages.fit import saved_clusterer
from kmeans_pipeline.stages.load import is_table, open_input

#: The command's flags that set keys of a job's `output` section.
_EXPORT_FLAGS = ("partition_by_cluster", "escape_formulas")


def label_with(
    model_path: str,
    data: list[str],
    out: str,
    scheduler: str,
    flags: dict[str, Any],
    listener: Listener,
) -> int:
    """Label `data` with a saved model, write the labels to `out`, and return the row count.

    The extension of `out` chooses the format. `scheduler` is a value of `compute.scheduler`.
    `flags` holds the command's other flags, as keys of a job's `input` and `output`.
    """
    with limited(ComputeSection()):  # The command has no flags for limits.
        try:
            return _label(model_path, data, out, scheduler, flags, listener)
        except DataError as error:
            if not (hint := _dialect_of_the_run(model_path, flags)):
                raise
            raise DataError(f"{error} The run read its own table with {hint}") from error


def _dialect_of_the_run(model_path: str, flags: dict[str, Any]) -> str:
    """Return, as command-line flags, the CSV settings of the run that made the model.

    Settings that are already in `flags` are left out, so the text may be empty. It is only a hint
    for an error message: applying the settings could misread a number such as 1.500 in another
    file.
    """
    run = find_run(model_path)
    dialect = run.manifest.get("dialect", {}) if run else {}
    options = {key: value for key, value in dialect.items() if key not in flags}
    words = ([f"--{key.replace('_', '-')}", str(value)] for key, value in options.items())
    return shlex.join(itertools.chain(*words))


def _label(
    model_path: str,
    data: list[str],
    out: str,
    scheduler: str,
    flags: dict[str, Any],
    listener: Listener,
) -> int:
    model_path, out = absolute(model_path), absolute(out)
    model = saved_clusterer(model_path)
    settings = {"path": [*map(absolute, data)], "missing": model.missing} | flags
    output: dict[str, Any]
    output = {key: settings.pop(key) for key in ("carry", *_EXPORT_FLAGS) if key in flags}
    output["export"] = defaults.export_for(out) or "none"
    date = settings.pop("date", None)
    sections = {"date": date, "input": settings, "model": {"path": model_path}, "output": output}
    job = job_from(sections | {"compute": {"scheduler": scheduler}})
    model.set_params(missing=job.input.missing)
    for source in (*job.input.paths, model_path):
        if f"{out}/".startswith(f"{source}/"):
            raise JobError(f"Writing {out} would change {source}. Write the labels elsewhere.")
    # Scratch files go beside the output, where the workers can reach them.
    scratch = Folder(out.rpartition("/")[0]) / scratch_name()
    try:
        with computing(job.compute, listener):
            if job.output.export == "none":
                points = open_input(job, listener, convert_in=scratch.location)
                _write_labels(model, points, out, distances=False)
            else:
                points, labels = _open_with_ids(job, scratch, listener), scratch.of("labels.zarr")
                kmeans_dask.check_export(points, out)
                _write_labels(model, points, labels, distances=True)
                layout = job.output.model_dump(include=set(_EXPORT_FLAGS))
                kmeans_dask.export_labels(labels, out, data=points, **layout)
    finally:
        remove_folder(scratch.location)
    return points.n_rows


def _write_labels(model: Any, points: Points, path: str, distances: bool) -> None:
    """Write the labels, and warn if the rows differ from those of the fit. It takes one scan."""
    with points:
        kmeans_dask.write_labels(model, points, path, distances=distances)
        with contextlib.suppress(EmptyInputError):  # Every row has the label -1.
            drift = kmeans_dask.measure_input_drift(model, points)
            warn_of_drift(drift, points.n_rows, points.listener)


def _open_with_ids(job: Job, scratch: Folder, listener: Listener) -> Points:
    """Open the input, and choose the column of row ids for the exported labels.

    If the job names none, use the id column of the run that made the model, provided that the table
    has it. A text table is converted in the folder `scratch`.
    """
    run = find_run(str(job.model.path))
    name = run and run.manifest.get("id_column")
    if name and is_table(job) and not job.input.id_column:
        settings = job.input.model_copy(update={"id_column": name})
        try:
            with_ids = job.model_copy(update={"input": settings})
            return open_input(with_ids, listener, convert_in=scratch.location)
        except AbsentColumnError as error:
            if error.name != name:
                raise
    if not job.input.id_column and job.output.export in ("csv", "parquet"):
        listener.notice("Unless the data carries ids, they count rows from 0. See --id-column.")
    return open_input(job, listener, convert_in=scratch.location)
