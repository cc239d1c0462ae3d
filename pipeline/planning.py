"""What `--dry-run` reports."""

import math
from typing import Any

from dask.system import CPU_COUNT
from dask.utils import format_bytes, parse_bytes

from pipeline.config.schema import Job
from pipeline.steps.fit import estimator_for
from pipeline.steps.load import open_input


def plan(job: Job) -> dict[str, Any]:
    points, compute = open_input(job), job.compute
    threads = (compute.workers or CPU_COUNT) if compute.scheduler == "threads" else 1
    memory = points.memory(threads, parse_bytes(compute.memory_limit or 0))
    memory.require(0, "Reading this input", "store it in smaller chunks")
    estimator_for(job).check(points)
    return {
        "status": "planned",
        "n_rows": points.n_rows,
        "n_features": points.n_features,
        "shape": points.shape,
        "dtype": str(points.source.dtype),
        "blocks": math.prod(map(len, points.block_sizes)),
        "chunk_rows": points.chunk_rows,
        "data_bytes": points.nbytes,
        "least_memory": memory.least,
        # Scaled rows are float64, and bounds rarely outweigh those.
        "most_memory": memory.least
        + min(memory.cache, points.n_rows * (16 * points.n_features + 16)),
    }


def describe_plan(facts: dict[str, Any]) -> str:
    """As YAML comments, so that the whole output is still a job."""
    grid = f" on a grid of shape {facts['shape']}" if len(facts["shape"]) > 1 else ""
    least, most = format_bytes(facts["least_memory"]), format_bytes(facts["most_memory"])
    return (
        f"# Data: {facts['n_rows']:,} rows{grid} × {facts['n_features']:,} features of "
        f"{facts['dtype']}, {format_bytes(facts['data_bytes'])} decoded.\n"
        f"# Chunks: up to {facts['chunk_rows']:,} rows each, read in {facts['blocks']:,} blocks.\n"
        f"# Projected memory per process: {least}, and up to {most} with caches."
    )
