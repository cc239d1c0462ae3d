"""Converting text tables on the workers, into a folder of pieces that is read in their place."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from kmeans_dask.data.copies import Copy
from kmeans_dask.data.grids import GridSource
from kmeans_dask.data.members import Column, Members
from kmeans_dask.data.npy_files import npy_layer
from kmeans_dask.data.request import Request
from kmeans_dask.data.source import Source
from kmeans_dask.data.spreading import attempts
from kmeans_dask.data.stored_files import StoredFile
from kmeans_dask.data.tables.columns import Layout, layout_of, likely_id
from kmeans_dask.data.tables.dialects import ENCODING_REMEDY, Dialect, clean
from kmeans_dask.data.tables.parquet_files import ParquetFiles
from kmeans_dask.data.tables.pieces import Converted, PieceTask, Wanted
from kmeans_dask.data.tables.stray_rows import StrayRows
from kmeans_dask.data.tables.text_files import Held, TextFile
from kmeans_dask.errors import EmptyInputError


class Conversion(NamedTuple):
    layout: Layout
    likely_id: str | None
    pieces: list[str]  #: Their files' names, without the endings.


def kept_columns(request: Request) -> list[str]:
    names = (request.id_column, *request.named.values(), *request.carry, *request.categories)
    return list(dict.fromkeys(clean(name) for name in names if name is not None))


def text_files(paths: list[str], request: Request) -> Iterator[TextFile]:
    opened = (StoredFile(path, "a text table", request.trusts_marks) for path in paths)
    return (TextFile(file, Dialect(**request.dialect), request.listener) for file in opened)


def convert(paths: list[str], folder: str, request: Request, limit: float = math.inf) -> Conversion:
    """It stops after the piece that brings the rows to `limit`."""
    dialect, files = Dialect(**request.dialect), text_files(paths, request)
    first = next((file for file in files if file.first_rows), None)
    if first is None:
        # In the wrong encoding, a whole file can read as one line.
        doubt = "" if dialect.encoding == Dialect().encoding else f" {ENCODING_REMEDY}"
        raise EmptyInputError(f"{paths[0]} has no rows.{doubt}")
    layout, n_rows, pieces = layout_of([first], request), 0, []

    def tasks() -> Iterator[PieceTask]:
        yield from _tasks_of(first, layout, f"{folder}/0", request)
        for number, file in enumerate(files, 1):
            if file.first_rows:
                yield from _tasks_of(file, layout, f"{folder}/{number}", request)

    for task, converted in _in_order(tasks(), request):
        pieces += [task.target.rpartition("/")[2]] * bool(converted.n_rows)
        if (n_rows := n_rows + converted.n_rows) >= limit:
            break
    return Conversion(layout, likely_id(first, layout), pieces)


def _tasks_of(file: TextFile, layout: Layout, stem: str, request: Request) -> Iterator[PieceTask]:
    """The last has no text of its own. It ends the file, and any row that is still open."""
    others = {name: file.place_of(name) for name in kept_columns(request)}
    weights = clean(request.named["weights"]) if "weights" in request.named else None
    features = list(map(file.place_of, layout.names))
    categories = set(map(clean, request.categories))
    wanted = Wanted(file.syntax, layout, features, others, weights, categories)
    first_line = file.lines_above + 1
    for number, piece in enumerate(file.pieces()):
        yield PieceTask(wanted, piece, f"{stem}-{number}", first_line=first_line)
    yield PieceTask(wanted, Held(b""), f"{stem}-end", first_line=first_line, is_last=True)


def _in_order(
    tasks: Iterator[PieceTask], request: Request
) -> Iterator[tuple[PieceTask, Converted]]:
    """Workers take each piece to begin with a row. Where it does not, or they fail, it is redone.

    Only here is its first line known, which a message needs.
    """
    tail, lines_before, strays = b"", 0, StrayRows()
    for task, found in attempts(request.spread, PieceTask.run, tasks):
        task = replace(task, first_line=task.first_line + lines_before)
        if tail or not found:
            task = replace(task, head=tail, target=f"{task.target}-again")
            found = (task.run(),)
        [converted] = found
        tail, lines_before = converted.tail, lines_before + converted.n_lines
        if converted.sighting:
            strays.see(converted.sighting, converted.n_rows, task.place)
        if task.is_last:
            strays.report(task.wanted.syntax.dialect.units_rows, request.listener)
            lines_before, strays = 0, StrayRows()
        yield task, converted


class _KeptColumns(ParquetFiles):
    copy: Copy  #: Held for as long as a column is.

    def column(self, name: str) -> Column:
        column = super().column(name)
        column.former_type = ""
        return column


def open_pieces(
    name: str, copy: Copy, conversion: Conversion, request: Request
) -> tuple[Source, Members | None]:
    stems = [f"{copy.location}/{piece}" for piece in conversion.pieces]
    layer = npy_layer(name, [f"{stem}.npy" for stem in stems], request)
    title = f"{name} (counting its rows from 0)"
    rows = GridSource(title, [layer], 1, conversion.layout.feature_names)
    rows.copy = copy
    if not kept_columns(request):
        return rows, None
    members = _KeptColumns(name, [f"{stem}.parquet" for stem in stems], request.trusts_marks)
    members.copy = copy
    return rows, members
