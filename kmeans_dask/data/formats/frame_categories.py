"""The columns of categories in a frame of pandas, Polars, Arrow or Dask."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from kmeans_dask.data.categories import as_codes
from kmeans_dask.data.formats.base import is_instance
from kmeans_dask.data.formats.frames import places_among
from kmeans_dask.data.members import Column
from kmeans_dask.errors import DataError
from kmeans_dask.exact.arrays import Array


class _FrameColumn(Column):
    origin = "X"

    def __init__(self, name: str, cells: Any) -> None:
        self.name = name
        self._cells = cells

    def __getstate__(self) -> dict[str, Any]:
        """Only the caller's process reads it."""
        return {"name": self.name}

    def reader(self) -> Callable[[slice], Any]:
        return lambda rows: in_arrow(getattr(self._cells, "iloc", self._cells)[rows])


class _DaskColumn(_FrameColumn):
    def reader(self) -> Callable[[slice], Any]:
        """For rows of one partition."""
        import dask

        # Each query of a frame may be partitioned in its own way, so both come from one graph.
        partitions = self._cells.to_delayed()
        starts = np.cumsum([0, *dask.compute(*map(dask.delayed(len), partitions))])
        partition = functools.lru_cache(1)(lambda i: partitions[i].compute())

        def read(rows: slice) -> Any:
            i = int(np.searchsorted(starts, rows.start, "right")) - 1
            return in_arrow(partition(i).iloc[rows.start - starts[i] : rows.stop - starts[i]])

        return read


def coded_frame(data: Any, names: tuple[str, ...]) -> tuple[Any, dict[str, Column]]:
    """The frame with codes in those columns, and the columns as they were. Arrays stay as is."""
    if is_instance(data, "polars", "DataFrame"):
        data = data.to_arrow()
    is_arrow = is_instance(data, "pyarrow", "Table", "RecordBatch")
    labels = tuple(data.column_names if is_arrow else getattr(data, "columns", ()))
    if not any(isinstance(label, str) for label in labels):
        return data, {}
    places = places_among(labels, names)
    if hasattr(data, "map_partitions"):
        coded = data.map_partitions(_coded_pandas, names, meta=_coded_pandas(data._meta, names))
        return coded, {name: _DaskColumn(name, data[name]) for name in names}
    columns: dict[str, Column] = {name: _FrameColumn(name, data[name]) for name in names}
    if not is_arrow:
        return _coded_pandas(data, names), columns
    import pyarrow as pa

    for place, name in zip(places, names, strict=True):
        data = data.set_column(place, name, pa.array(_codes(data[name], name)))
    return data, columns


def _coded_pandas(frame: Any, names: tuple[str, ...]) -> Any:
    frame = frame.copy(deep=False)
    for name in names:
        frame[name] = _codes(frame[name], name)
    return frame


def _codes(cells: Any, name: str) -> Array:
    from kmeans_dask.data.tables.cells import BadCellError

    try:
        return as_codes(in_arrow(cells))
    except BadCellError as error:
        raise DataError(f"X, column {name!r}: {error}. Leave it out of `one_hot`.") from error


def in_arrow(cells: Any) -> Any:
    """A pandas series as an Arrow array. Arrow's own arrays stay as they are."""
    import pyarrow as pa

    if not hasattr(cells, "iloc"):
        return cells
    with contextlib.suppress(pa.ArrowException):  # Objects of several kinds.
        found = pa.array(cells, from_pandas=True)
        kind = getattr(found.type, "value_type", found.type)
        if not (isinstance(kind, pa.BaseExtensionType) or pa.types.is_duration(kind)):
            return found
    # Periods, intervals and durations go by the text that `to_csv` gives them.
    return pa.array(cells.astype(str).where(cells.notna()), from_pandas=True)
