"""Labels as CSV, in which no text is a formula."""

import functools
import re
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from kmeans_dask.data.stored_files import StoredFile
from kmeans_dask.data.tables.cells import is_text, plain
from kmeans_dask.data.tables.database import connect, for_duckdb
from kmeans_dask.data.writers.exports.base import Export
from kmeans_dask.data.writers.exports.tables import Rows, TableExporter
from kmeans_dask.defaults import FORMULA
from kmeans_dask.locations.writing import new_file

#: A plain signed number is no formula.
_NUMBER = r"^[-+]?\d+(\.\d+)?$"
#: At once, so that a remote part takes few requests.
_COPIED_BYTES = 2**24


class _Csv(TableExporter):
    ending = "csv"

    def write_blocks(self, blocks: Iterable[Any], path: str, header: bool = True) -> None:
        """DuckDB writes every type, and quotes only what needs it."""
        piece = Path(f"{path}.block")
        with connect() as database, Path(path).open("wb") as file:
            for number, block in enumerate(blocks):
                rows = database.from_arrow(_as_text_only(for_duckdb(block)))
                rows.write_csv(str(piece), header=header and number == 0)
                file.write(piece.read_bytes())
                piece.unlink()

    def write_one_file(self, rows: Rows, export: Export, target: str, scratch: str) -> None:
        parts = export.run(functools.partial(self._write_part, rows, scratch), rows.tasks())
        export.run(functools.partial(_join, parts), [target])

    def _write_part(self, rows: Rows, scratch: str, own: slice) -> str:
        with new_file(part := f"{scratch}/{own.start}.csv") as path:
            self.write_blocks(rows.blocks(own), path, header=own.start == 0)
        return part


def _join(parts: list[str], target: str) -> None:
    with new_file(target) as path, Path(path).open("wb") as file:
        for part in parts:
            with StoredFile(part, "a part of an export").open() as source:
                shutil.copyfileobj(source, file, _COPIED_BYTES)


def _as_text_only(block: Any) -> Any:
    names = [f"'{name}" if re.search(FORMULA, name) else name for name in block.column_names]
    return pa.table(list(map(_guarded, block.columns)), names)


def _guarded(cells: Any) -> Any:
    if not is_text((text := plain(cells)).type):
        return cells
    runs = pc.and_not(*(pc.match_substring_regex(text, kind) for kind in (FORMULA, _NUMBER)))
    return pc.if_else(runs, pc.utf8_replace_slice(text, 0, 0, "'"), text)


EXPORTER = _Csv()
