"""A first job for some data, as `init` prints it."""

from typing import Any

import numpy as np

from kmeans_dask import defaults
from kmeans_dask.locations import absolute
from pipeline.config.documents import to_text
from pipeline.config.loader import job_from
from pipeline.steps.load import open_input

#: Above this ratio of standard deviations, the wide columns decide nearly alone.
_UNEVEN = 10


def starter_job(data: str, array: str | None) -> str:
    settings: dict[str, Any] = {"path": absolute(data)} | ({"array": array} if array else {})
    points = open_input(job_from({"input": settings}))
    rows = points.preview()
    complete = rows[np.isfinite(rows).all(axis=1)]
    ratio = _spread_ratio(complete)
    scale = "standard" if ratio > _UNEVEN else "none"
    missing = "skip" if np.isnan(rows).any() else "error"
    return f"""\
# {points.n_rows:,} rows of {points.n_features:,} features ({points.source.dtype}).
# Run it with `kmeans-dask run FILE`. `kmeans-dask schema` lists every key.
version: 1
seed: {defaults.SEED}
{to_text({"input": settings})}\
  {f"missing: {missing}":22}# error, or skip to give rows with NaN the label -1
features:
  {f"scale: {scale}":22}# none or standard; the columns' spreads differ {ratio:,.1f}-fold
model:
  {f"n_clusters: {min(8, max(1, len(complete) // 2))}":22}# change this first
output:
  path: runs            # beside this file
compute:
  scheduler: threads    # or local, or an address such as tcp://host:8786
"""


def _spread_ratio(rows: Any) -> float:
    """The widest column over a typical narrow one, so that a few flat ones do not count."""
    spreads = rows.std(axis=0) if len(rows) else np.zeros(1)
    spreads = np.sort(spreads[spreads > 0])
    return float(spreads[-1] / spreads[len(spreads) // 4]) if len(spreads) else 1.0
