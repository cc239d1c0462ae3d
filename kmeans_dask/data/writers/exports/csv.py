"""Labels as CSV, in which by default no text is a formula."""

import functools
import re
import shutil
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pyarrow.compute as pc

from kmeans_dask.data.stored_files import StoredFile
from kmeans_dask.data.tables.cells import is_text, plain
from kmeans_dask.data.tables.database import connect, for_duckdb
from kmeans_dask.data.writers.exports.base import Export
from kmeans_dask.data.writers.exports.tables import Rows, TableExporter, memory_for_a_task
from kmeans_dask.defaults import FORMULA
from kmeans_dask.locations.writing import new_file

#: A plain signed number is no formula.
_NUMBER = r"^[-+]?\d+(\.\d+)?$"
#: At once, so that a remote part takes few requests.
_COPIED_BYTES = 2**24


class _Csv(TableExporter):
    ending = "csv"

    def write_blocks(
        self, blocks: Iterable[Any], path: str, escape: bool, header: bool = True
    ) -> Counter[str]:
        """DuckDB writes every type, and quotes only what needs it."""
        piece, escaped = Path(f"{path}.block"), Counter[str]()
        with connect() as database, Path(path).open("wb") as file:
            for number, block in enumerate(map(for_duckdb, blocks)):
                rows = database.from_arrow(_without_formulas(block, escaped) if escape else block)
                rows.write_csv(str(piece), header=header and number == 0)
                with piece.open("rb") as source:
                    shutil.copyfileobj(source, file)
                piece.unlink()
        return escaped

    def write_one_file(self, rows: Rows, export: Export, target: str, scratch: str) -> Counter[str]:
        write = functools.partial(self._write_part, rows, scratch)
        parts, counts = zip(*export.run(write, rows.tasks()), strict=True)
        export.run(functools.partial(_join, parts), [target])
        return sum(counts, Counter[str]())

    def _write_part(self, rows: Rows, scratch: str, own: slice) -> tuple[str, Counter[str]]:
        with memory_for_a_task(), new_file(part := f"{scratch}/{own.start}.part") as path:
            blocks = rows.blocks(own)
            return part, self.write_blocks(blocks, path, rows.escape_formulas, own.start == 0)


def _join(parts: Iterable[str], target: str) -> None:
    with new_file(target) as path, Path(path).open("wb") as file:
        for part in parts:
            with StoredFile(part, "a part of an export").open() as source:
                shutil.copyfileobj(source, file, _COPIED_BYTES)


def _without_formulas(block: Any, escaped: Counter[str]) -> Any:
    """Put ' before each formula, and add the number of such cells to `escaped`."""
    for place, name in enumerate(block.column_names):
        if is_text((text := plain(block[place])).type):
            runs = pc.and_not(*(pc.match_substring_regex(text, p) for p in (FORMULA, _NUMBER)))
            if count := runs.true_count:
                escaped[name] += count
                text = pc.if_else(runs, pc.utf8_replace_slice(text, 0, 0, "'"), text)
                block = block.set_column(place, name, text)
    names = [f"'{name}" if re.search(FORMULA, name) else name for name in block.column_names]
    return block.rename_columns(names)


EXPORTER = _Csv()
