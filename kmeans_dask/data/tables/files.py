"""One table file as a query. Its columns are c0, c1 and so on, whatever their names are."""

import functools
import json
import re
import unicodedata
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import get_args

from kmeans_dask import defaults
from kmeans_dask.data.tables.database import Database, literal, one_file
from kmeans_dask.errors import SettingError

MISSING = ("", "NA", "N/A", "n/a", "na", "#N/A", "NULL", "null", "None", "NaN", "nan", "-", r"\N")
MISSING_SQL = f"[{', '.join(map(literal, MISSING))}]"
#: Types, as DuckDB writes them.
NUMERIC = re.compile(r"(U?(TINY|SMALL|BIG|HUGE)INT|U?INTEGER|FLOAT|DOUBLE|DECIMAL\(.*\))")
NESTED = re.compile(r"(STRUCT|MAP)\(.*|.*\]")
TEXT = ("", "VARCHAR")


@dataclass(frozen=True)
class Dialect:
    """How a CSV file is written. None means: tell from the file."""

    separator: str | None = None
    decimal: str | None = None
    thousands: str | None = None
    encoding: str = "utf-8"
    skip_rows: int | None = None
    header: bool | None = None
    units_rows: int = 0

    def __post_init__(self) -> None:
        if self.encoding.lower() not in (choices := get_args(defaults.Encoding)):
            raise SettingError(f"encoding must be one of {choices}, not {self.encoding!r}.")
        if self.thousands == (self.decimal or "."):
            raise SettingError(f"thousands and decimal are both {self.thousands!r}. Change one.")


def clean(name: str) -> str:
    return unicodedata.normalize("NFC", name.strip())


class Table(ABC):
    path: str
    names: list[str]
    types: list[str]  #: DuckDB's, or "" where the file does not say.

    dialect = Dialect()

    @functools.cached_property
    def places(self) -> dict[str, list[int]]:
        """By name. A file may use one twice."""
        places: dict[str, list[int]] = {}
        for i, name in enumerate(self.names):
            places.setdefault(name, []).append(i)
        return places

    @abstractmethod
    def source(self) -> str:
        """A FROM clause. A column without a type is text."""

    def number(self, i: int) -> str:
        """A column as DOUBLE, with NaN for a missing value and an error for any other text."""
        if self.types[i] not in TEXT:
            return f"coalesce(c{i}::DOUBLE, 'NaN')"
        text, mark = f"c{i}", self.dialect.thousands
        if mark:
            groups = literal(rf"(\d)\Q{mark}\E(\d\d\d)\b")
            for _ in range(2):  # Matches cannot overlap, so a round takes every other mark.
                text = rf"regexp_replace({text}, {groups}, '\1\2', 'g')"
        if self.dialect.decimal == ",":
            text = f"translate({text}, ',.', '.?')"
        # Worded as DuckDB's reader words it, so that one explanation serves.
        complaint = f"""error('column "c{i}". Could not convert string "' || c{i} || '" to')"""
        return f"coalesce(try_cast({text} AS DOUBLE), {unless_missing(i, complaint)})"

    def has_rows(self, database: Database) -> bool:
        return bool(database.execute(f"SELECT 1 FROM {self.source()} LIMIT 1").fetchall())

    def index_columns(self, database: Database) -> list[str]:
        """Those that were a data frame's index, if the file says so."""
        return []

    def place(self, database: Database, row: int) -> str:
        """A row of this file, in the words of a message."""
        return f"{self.path}, row {row} (counting from 0)"

    def located(self, database: Database, error: Exception) -> Exception:
        """The same error with its line, if the file has lines."""
        return error


def unless_missing(i: int, value: str) -> str:
    gap = f"c{i} IS NULL OR list_contains({MISSING_SQL}, trim(c{i}::VARCHAR))"
    return f"CASE WHEN {gap} THEN 'NaN'::DOUBLE ELSE {value} END"


class ParquetTable(Table):
    def __init__(self, database: Database, path: str) -> None:
        self.path, self._file = path, f"read_parquet({one_file(path)}, hive_partitioning = false)"
        described = database.execute(f"DESCRIBE FROM {self._file}").fetchall()
        self.names, self.types = [clean(c[0]) for c in described], [c[1] for c in described]

    def source(self) -> str:
        return f"{self._file} AS t({', '.join(f'c{i}' for i in range(len(self.names)))})"

    def index_columns(self, database: Database) -> list[str]:
        notes = f"parquet_kv_metadata({one_file(self.path)})"
        found = database.execute(f"SELECT value FROM {notes} WHERE key = 'pandas'").fetchone()
        levels = json.loads(found[0]).get("index_columns", []) if found else []
        # An index that only counts is described there, and has no column.
        return [clean(level) for level in levels if isinstance(level, str)]
