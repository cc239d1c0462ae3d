"""Converting text tables on the workers, into a folder of pieces that is read in their place."""

import contextlib
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from kmeans_dask.data.copies import Copy
from kmeans_dask.data.grids import GridSource
from kmeans_dask.data.manifest import Manifest
from kmeans_dask.data.members import Column, Members
from kmeans_dask.data.npy_files import npy_layer
from kmeans_dask.data.request import Request
from kmeans_dask.data.source import Source
from kmeans_dask.data.spreading import attempts
from kmeans_dask.data.tables.columns import (
    ENOUGH_CELLS,
    Layout,
    check_further_columns,
    layout_of,
    likely_id,
    scarce_columns,
)
from kmeans_dask.data.tables.dialects import ENCODING_REMEDY, Dialect, clean
from kmeans_dask.data.tables.parquet_files import ParquetFiles
from kmeans_dask.data.tables.pieces import Converted, PieceTask, Wanted
from kmeans_dask.data.tables.stray_rows import StrayRows
from kmeans_dask.data.tables.text_files import Held, TextFile
from kmeans_dask.errors import EmptyInputError
from kmeans_dask.events import Listener


class Conversion(NamedTuple):
    layout: Layout
    likely_id: str | None
    pieces: list[str]  #: Their files' names, without the endings.


def kept_columns(request: Request) -> list[str]:
    names = (request.id_column, *request.named.values(), *request.carry, *request.categories)
    return list(dict.fromkeys(clean(name) for name in names if name is not None))


def text_files(manifest: Manifest, request: Request) -> Iterator[TextFile]:
    """The files that have rows."""
    dialect = Dialect(**request.dialect, null_values=request.null_values)
    for stored in manifest.stored_files("a text table", request.trusts_marks):
        with contextlib.suppress(EmptyInputError):
            if (file := TextFile(stored, dialect, request.listener)).first_rows:
                yield file


def convert(
    manifest: Manifest, folder: str, request: Request, limit: float = math.inf
) -> Conversion:
    """It stops after the piece that brings the rows to `limit`."""
    dialect, files = Dialect(**request.dialect), text_files(manifest, request)
    if (first := next(files, None)) is None:
        # In the wrong encoding, a whole file can read as one line.
        doubt = "" if dialect.encoding == Dialect().encoding else f" {ENCODING_REMEDY}"
        raise EmptyInputError(f"{manifest} has no rows.{doubt}")
    if names := scarce_columns(first, request):
        _sample_further(first, names, manifest, request, limit)
    layout, n_rows, pieces = layout_of([first], request), 0, []

    def tasks() -> Iterator[PieceTask]:
        for number, file in enumerate(itertools.chain([first], files)):
            check_further_columns(first, file, layout, request)
            yield from _tasks_of(file, layout, kept_columns(request), f"{folder}/{number}", request)

    for task, converted in _in_order(tasks(), request):
        pieces += [task.target.rpartition("/")[2]] * bool(converted.n_rows)
        if (n_rows := n_rows + converted.n_rows) >= limit:
            break
    return Conversion(layout, likely_id(first, layout), pieces)


def _sample_further(
    first: TextFile, names: list[str], manifest: Manifest, request: Request, limit: float
) -> None:
    """Read on until those columns show enough values to be judged, and give them to `first`."""

    def tasks() -> Iterator[PieceTask]:
        # The conversion opens the files again, and tells the caller's listener about them.
        for file in text_files(manifest, replace(request, listener=Listener())):
            present = [name for name in names if name in file.places]
            yield from _tasks_of(file, Layout([], None), present, "", request)

    samples: dict[str, list[str | None]] = {name: [] for name in names}
    n_rows = 0
    for _, converted in _in_order(tasks(), request):
        for name, cells in (converted.samples or {}).items():
            if name in samples:
                samples[name] += cells
                if any(cells) and len(first.resample(name, samples[name])) >= ENOUGH_CELLS:
                    del samples[name]
        if not samples or (n_rows := n_rows + converted.n_rows) >= limit:
            break


def _tasks_of(
    file: TextFile, layout: Layout, kept: list[str], stem: str, request: Request
) -> Iterator[PieceTask]:
    """The last has no text of its own. It ends the file, and any row that is still open."""
    others = {name: file.place_of(name) for name in kept}
    roles = {role: clean(name) for role, name in request.named.items()}
    features = list(map(file.place_of, layout.names))
    categories = set(map(clean, request.categories))
    wanted = Wanted(file.syntax, layout, features, others, roles, categories)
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
    layer = npy_layer(Manifest.of_paths(name, "npy", [f"{stem}.npy" for stem in stems]), request)
    title = f"{name} (counting its rows from 0)"
    rows = GridSource(title, [layer], 1, conversion.layout.feature_names)
    rows.copy = copy
    if not kept_columns(request):
        return rows, None
    kept = Manifest.of_paths(name, "parquet", [f"{stem}.parquet" for stem in stems])
    members = _KeptColumns(kept, request.trusts_marks)
    members.copy = copy
    return rows, members
