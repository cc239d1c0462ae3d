"""Keys of a job that cannot have an effect beside its other keys. The estimators name their own."""

from collections.abc import Iterator

from kmeans_dask import defaults
from kmeans_dask.data.manifest import Manifest
from pipeline.config.schema import Job


def idle_keys(job: Job, manifest: Manifest) -> Iterator[str]:
    """A warning for each. A key at its default is not one, since a resolved job lists them all."""
    model, given = job.model, job.input
    if model.algorithm != "minibatch" and model.batch_size != defaults.BATCH_SIZE:
        yield "model.batch_size has no effect without algorithm: minibatch. Leave it out."
    if model.init == "previous" and model.previous == "none":
        yield "model.init: previous has no effect with previous: none, so the start is `auto`."
    has_no_chunks = manifest.format != "zarr"
    may_name_a_store = given.weights or job.evaluate.reference
    if given.absent_chunks == "fill" and has_no_chunks and not may_name_a_store:
        yield "input.absent_chunks has no effect on an input that is not Zarr. Leave it out."
    if job.compute.spill == "none" and job.compute.spill_limit:
        yield "compute.spill_limit has no effect with spill: none. Leave it out."
