"""Listing, fingerprinting and opening a job's input."""

import copy
from typing import Any

import kmeans_dask
from kmeans_dask import Listener, fingerprint_files, format_of
from kmeans_dask.defaults import DIALECT
from kmeans_dask.errors import AbsentColumnError, DataError
from kmeans_dask.io import filesystems, formats, runs
from kmeans_dask.io.manifest import Manifest
from kmeans_dask.io.options import ReadOptions
from kmeans_pipeline.config.schema import Job
from kmeans_pipeline.errors import JobError


class SilentListener(Listener):
    """A listener that drops all messages."""

    def notice(self, message: str) -> None:
        """Drop the message."""

    warning = notice


def list_input(job: Job) -> Manifest:
    """Return the manifest of the job's input files, with the rows that `where` chooses in them."""
    given = job.input
    condition = formats.condition_of(given.where, job.date)
    manifest = formats.manifest_of(given.path, given.format, given.version, condition)
    # An incremental run reads nothing of its known files, unless their chosen rows move with time.
    if job.output.incremental and not (manifest.condition and manifest.condition.uses_date):
        return manifest
    return format_of(manifest).count_chosen(manifest, given.fingerprint == "files")


def input_digest(job: Job, manifest: Manifest, listener: Listener) -> str:
    """Return a digest of all the files that the job reads, saved models included.

    No rows are read, unless the job sets `input.fingerprint: content`.
    """
    models = [m for m in (job.model.path, job.model.previous) if m and m not in ("latest", "none")]
    # Listed files count whole. So a skip need not load a model to learn which columns it reads.
    companions = {"weights": job.input.weights, "reference": job.evaluate.reference}
    content = job.input.fingerprint == "content"
    digest = kmeans_dask.fingerprint_input(
        manifest,
        content=content,
        others=[runs.find_model(model) for model in models],
        listener=listener,
        **(companions if manifest.files else _settings(job, manifest)),
    )
    if not job.curate.exclude:
        return digest
    theirs = formats.manifest_of(job.curate.exclude.near)
    own = theirs.digest(content) if theirs.files else fingerprint_files([theirs], content)
    return fingerprint_files([], content, [digest, own])


def open_input(
    job: Job, listener: Listener, manifest: Manifest | None = None, **options: Any
) -> "kmeans_dask.Points":
    """Open the job's input. Its files are listed first, unless `manifest` is given.

    `options` are passed to `open_points`. For example, `convert_in` is the folder for the converted
    copy of a text table.
    """
    manifest = manifest or list_input(job)
    settings = _settings(job, manifest)
    settings["carry"] = [*table_columns(job, manifest), *settings["carry"]]
    points = kmeans_dask.open_points(manifest, listener=listener, **settings, **options)
    exports = {"curate.sample.export": job.exports_sample, "curate.export": job.curate.export}
    for key in [*job.curate.searches, *filter(exports.get, exports)]:
        points.source.require_dense(key)
        if key in exports and len(points.shape) > 1:
            raise JobError(f"{key} needs dense rows, and no raster. Leave it out.")
    return points


def table_columns(job: Job, manifest: Manifest) -> list[str]:
    """Return the names of all of a table's columns, if the job's kept.parquet needs them."""
    if not job.curate.export:
        return []
    given = job.input.model_dump(include={*DIALECT, "null_values"}, exclude_none=True)
    names = format_of(manifest).column_names(manifest, ReadOptions.of(**given))
    return [*dict.fromkeys(filter(None, names))]


def open_excluded(job: Job, input_format: str, points: "kmeans_dask.Points", **options: Any) -> Any:
    """Open the rows of `curate.exclude` with the features of the job's `points`, or return None.

    A file of the input's format is read with the input's settings. `options` go to `open_points`.
    """
    if not job.curate.exclude:
        return None
    near, dataset = job.curate.exclude.near, points.dataset
    options |= {"missing": job.input.missing, "keep_gaps": dataset.keep_gaps}
    options |= {"categories": [*dataset.categories], "nodata": dataset.markers.nodata}
    options |= {"listener": points.listener, "positional": True}
    if (format_ := format_of(near)).name == input_format:
        from kmeans_dask.io.zarr.groups import open_node

        is_one_array = format_.name == "zarr" and hasattr(open_node(near), "shape")
        keys = {"feature_dim", "absent_chunks", *DIALECT, *["array"] * (not is_one_array)}
        options |= job.input.model_dump(include=keys, exclude_none=True)
    if format_.is_table:
        options["null_values"] = dataset.markers.null_values
    columns = points.feature_names or (job.input.columns if format_.is_table else None)
    try:
        theirs = kmeans_dask.open_points(near, columns=columns, **options)
    except AbsentColumnError:
        if points.feature_names:
            raise
        theirs = kmeans_dask.open_points(near, **options)  # Its vectors have another name.
    if theirs.n_features != points.n_features:
        problem = f"{near} has {theirs.n_features} features, but the input has {points.n_features}"
        raise DataError(f"curate.exclude.near: {problem}. Give rows with the input's features.")
    return theirs


def open_new_files(job: Job, manifest: Manifest, model: Any, home: str, listener: Listener) -> Any:
    """Open the input of a job with `output.incremental`, and label its new or changed files.

    Each file's results are kept between runs in `labelled`, inside the job's folder `home`. The
    returned points cover all the files, and not only the new ones.
    """
    points = kmeans_dask.open_incrementally(
        copy.copy(model).set_params(missing=job.input.missing),
        manifest,
        f"{home}/labelled",
        distances=bool(job.output.exported_name),
        n_nearest=job.output.n_nearest,
        random_state=job.seed,
        listener=listener,
        **_settings(job, manifest),
    )
    n_read, n_files = points.n_files_read, points.n_files
    listener.notice(f"Read {n_read:,} of {n_files:,} files. The rest are known.")
    return points


def is_table(job: Job) -> bool:
    return format_of(job.input.path, job.input.format).is_table


def conversion_of(job: Job) -> dict[str, Any]:
    """Return the arguments with which `ingest` converts the job's table."""
    keys = {*DIALECT, "id_column", "columns", "weights", "format", "null_values", "version"}
    settings = job.input.model_dump(include={*keys, "where"}, exclude_none=True)
    return settings | {"reference": job.evaluate.reference, "date": job.date}


def _settings(job: Job, manifest: Manifest) -> dict[str, Any]:
    """Return the arguments with which `open_points` opens the job's input."""
    given, keep = job.input, job.curate.duplicates and job.curate.duplicates.keep
    priority = [keep.max or keep.min] if keep else []
    settings, prepare = given.model_dump(exclude={"path", "where"}), preparation_of(job)
    if job.model.path:  # The saved model supplies what the job leaves open.
        from kmeans_dask.estimators.base import model_of

        model = kmeans_dask.load_model(job.model.path)
        prepare, (nodata, null_values) = model.prepare, model_of(model).markers
        settings["columns"] = given.columns or list(getattr(model, "feature_names_in_", ())) or None
        settings["nodata"] = nodata if given.nodata is None else given.nodata
        if format_of(manifest).is_table and given.null_values is None:
            settings["null_values"] = null_values
    return settings | {
        "categories": categories_of(prepare),
        "keep_gaps": bool(prepare and prepare.impute != "none"),
        "positional": not given.columns,
        "chunk_rows": None if given.chunk_rows == "auto" else given.chunk_rows,
        "reference": job.evaluate.reference,
        "carry": [*job.output.carry, *job.output.examples, *priority, *reference_column(job)],
    }


def reference_column(job: Job) -> list[str]:
    """Return the input's column of known labels, unless there is none or they are in a file."""
    return [name] if (name := job.evaluate.reference) and not filesystems.is_path(name) else []


def preparation_of(job: Job) -> Any:
    """Return the job's `features` section as the estimator's `prepare` argument."""
    given = job.features.model_dump(exclude={"scale", "nystroem"}, exclude_defaults=True)
    return kmeans_dask.Prepare(**given) if given else None


def categories_of(prepare: Any) -> list[str]:
    """Return the names of the columns that `prepare` one-hot encodes."""
    return [key for key in prepare.one_hot if isinstance(key, str)] if prepare else []
