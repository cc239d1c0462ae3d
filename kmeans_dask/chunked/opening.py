"""The ways to make `Points`."""

from collections.abc import Sequence
from typing import Any, get_args

from kmeans_dask import defaults
from kmeans_dask.chunked.backend import Backend, Inline
from kmeans_dask.chunked.chunks import Reader
from kmeans_dask.chunked.points import Points
from kmeans_dask.errors import SettingError
from kmeans_dask.numerics.arrays import Array
from kmeans_dask.storage.inputs import open_companion, open_source
from kmeans_dask.storage.source import Source
from kmeans_dask.storage.supplied import MemorySource

#: Multiply-adds in a pass, below which a second thread costs more than it gives.
_INLINE_WORK = 2**25


def open_points(
    X: Any,
    *,
    weights: Any = None,
    reference: Any = None,
    array: str | None = None,
    feature_dim: str | int | None = None,
    columns: Sequence[str] | None = None,
    missing: defaults.Missing = defaults.MISSING,
    absent_chunks: defaults.AbsentChunks = "warn",
    chunk_rows: int | None = None,
    positional: bool = False,
) -> Points:
    """Describe an input, without reading its rows. Every estimator takes the result as `X`.

    The arguments are those of a job's `input` section. `weights` and `reference` (known labels,
    for scores) are arrays, paths, or names of arrays beside the points. With `positional`, features
    that have no names are taken to be `columns`, in order.
    """
    if missing not in get_args(defaults.Missing):
        raise SettingError(f"missing must be 'error' or 'skip', not {missing!r}.")
    if absent_chunks not in get_args(defaults.AbsentChunks):
        raise SettingError(f"absent_chunks must be error, warn or fill, not {absent_chunks!r}.")
    if chunk_rows is not None and chunk_rows < 1:
        raise SettingError(f"chunk_rows must be at least 1, not {chunk_rows}.")
    chosen = tuple(columns) if columns is not None else None
    rows = open_source(
        X, array=array, feature_dim=feature_dim, columns=chosen, positional=positional
    )
    sources = {"rows": rows}
    for role, value in (("weights", weights), ("reference", reference)):
        if value is not None:
            sources[role] = open_companion(value, role, X, rows)
    for source in sources.values():
        for layer in getattr(source, "layers", ()):
            from kmeans_dask.storage.absence import check_chunks

            check_chunks(layer, absent_chunks)
    return Points(Reader(sources, missing == "skip"), chunk_rows)


def sample_points(rows: Array, weights: Array | None, n_clusters: int) -> Points:
    """A sample that is in this process, and is worked on here even if a cluster is open."""
    sources: dict[str, Source] = {"rows": MemorySource(rows, "the sample")}
    if weights is not None and (weights != weights[0]).any():
        sources["weights"] = MemorySource(weights[:, None], "the sample's weights")
    if len(rows) * (rows.shape[1] + 8) * (n_clusters + 32) < _INLINE_WORK:
        return Points(Reader(sources, False), len(rows), Inline())
    return Points(Reader(sources, False), max(256, -(-len(rows) // 8)), Backend())
