"""What the start of a table's file says: its columns, their types and their first cells."""

import difflib
import functools
from abc import ABC, abstractmethod
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from kmeans_dask.data.tables.cells import is_number, is_text, likely_values
from kmeans_dask.data.tables.dialects import clean
from kmeans_dask.errors import AbsentColumnError, DataError
from kmeans_dask.exact.arrays import ceil_div

#: Columns are judged from this many cells, within these bounds on rows: a fraction of a second.
_SAMPLE_CELLS, _FEWEST_ROWS, _MOST_ROWS = 2**19, 256, 4096
#: As Python strings these take about 60 MB, so a very wide table is judged from still fewer rows.
_MOST_CELLS = 2**20
#: Characters of a cell that show what kind it is.
_BEGINNING = 64


class Head(ABC):
    def __init__(self, path: str, names: list[str], types: list[Any]) -> None:
        self.path = path
        self.names = names
        self.types = types  #: Arrow's.
        #: By name, why a column is no feature, where the file says so.
        self.asides: dict[str, str] = {}
        self.null_values: tuple[str, ...] = ()
        self._cells: dict[int, list[str]] = {}

    @property
    def sample_rows(self) -> int:
        size = min(max(_SAMPLE_CELLS // len(self.names), _FEWEST_ROWS), _MOST_ROWS)
        return min(size, ceil_div(_MOST_CELLS, len(self.names)))

    @abstractmethod
    def sample(self, i: int) -> Any:
        """A column's first cells, in Arrow."""

    def cells(self, i: int) -> list[str]:
        """How those begin. Nested ones are left out, and so are those that seem to be missing."""
        kind = self.types[i]
        is_printable = is_text(kind) or is_number(kind) or pa.types.is_temporal(kind)
        if is_printable and i not in self._cells:
            sample = self.sample(i)
            sample = sample.cast(pa.float32()) if pa.types.is_float16(kind) else sample
            text = likely_values(sample, self.null_values)
            cells = pc.utf8_slice_codeunits(text, 0, _BEGINNING).to_pylist()
            # Whole numbers that are stored as floats are measurements, unless named as codes.
            self._cells[i] = [str(float(c)) for c in cells] if pa.types.is_floating(kind) else cells
        return self._cells.get(i, [])

    def check_features(self, features: list[int]) -> None:  # noqa: B027  Most have nothing to say.
        """Refuse numbers that would be read, and might be read wrongly."""

    @functools.cached_property
    def places(self) -> dict[str, list[int]]:
        """By name. A file may use one twice."""
        places: dict[str, list[int]] = {}
        for i, name in enumerate(self.names):
            places.setdefault(name, []).append(i)
        return places

    def place_of(self, name: str) -> int:
        places = self.places.get(clean(name), [])
        if len(places) > 1:
            raise DataError(f"{self.path} has {len(places)} columns named {name!r}. Rename one.")
        if not places:
            close = difflib.get_close_matches(name, self.names, 1)
            hint = f"Did you mean {close[0]!r}?" if close else f"It has {self.names[:50]}."
            remedy = "Correct the name or the file, or choose other `columns`."
            raise AbsentColumnError(f"{self.path} has no column {name!r}. {hint} {remedy}", name)
        return places[0]
