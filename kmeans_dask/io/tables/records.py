"""Arrow IPC and JSON Lines tables. Each is converted once to Parquet, which is read in its place.

Neither a stream nor a line of JSON can be found by its row's number, as a row group can.
"""

import contextlib
import difflib
import functools
import io
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json
import pyarrow.parquet as pq

from kmeans_dask.errors import DataError, EmptyInputError
from kmeans_dask.io.atomic import make_folder
from kmeans_dask.io.copies import Copy
from kmeans_dask.io.manifest import Manifest, Snapshot, StoredFile, TableColumn
from kmeans_dask.io.options import ReadOptions
from kmeans_dask.io.resources import map_with_fallback
from kmeans_dask.io.tables import gathered
from kmeans_dask.io.tables.cells import TIME_TYPES, clean, is_text, plain, spelling_in, type_of_text
from kmeans_dask.io.tables.conversion import find_or_convert, kept_columns, write_columns
from kmeans_dask.io.tables.text import COMPRESSIONS, PIECE_BYTES
from kmeans_dask.progress import tracked

#: The bytes of JSON that one of Arrow's threads parses at least. It is Arrow's own default.
_JSON_BLOCK = 2**20


def _pieces(file: StoredFile) -> Iterator[Any]:
    """Yield the rows of an Arrow or JSON Lines file, as Arrow tables of a few MB."""
    with file.reading(), file.open() as stream:
        if file.kind == "jsonl":
            yield from _json_pieces(stream, file.name)
            return
        is_file, _ = stream.read(6) == b"ARROW1", stream.seek(0)
        reader = pa.ipc.open_file(stream) if is_file else pa.ipc.open_stream(stream)
        batches = map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader
        yield from map(pa.Table.from_batches, gathered(batches, 2 * PIECE_BYTES))


def _parsed(lines: Any, reading: Any) -> Any:
    """Parse JSON Lines. Arrow would turn some text into times, and large integers into floats."""
    table = pa.json.read_json(lines, reading)
    texts = [(field.name, pa.string()) for field in table.schema if field.type == pa.timestamp("s")]
    floats = (field.name for field in table.schema if field.type == pa.float64())
    large = [(name, pa.uint64()) for name in floats if (pc.max(table[name]).as_py() or 0) >= 2**63]
    for fields in filter(None, (texts + large, texts)):
        with contextlib.suppress(pa.ArrowInvalid):  # The large numbers are floats after all.
            parsing = pa.json.ParseOptions(explicit_schema=pa.schema(fields))
            return pa.json.read_json(lines, reading, parsing).select(table.column_names)
    return table


def _json_pieces(stream: Any, name: str) -> Iterator[Any]:
    """Yield the lines of a JSON Lines file as tables of a few MB, each with its own types."""
    if compression := COMPRESSIONS.get(name.lower().rpartition(".")[2]):
        stream = io.BufferedReader(pa.CompressedInputStream(stream, compression))
    first = 1
    while lines := stream.readlines(PIECE_BYTES):
        reading = pa.json.ReadOptions(block_size=max(_JSON_BLOCK, 2 * max(map(len, lines))))
        try:
            if (text := b"".join(lines)).strip():
                yield _parsed(pa.py_buffer(text), reading)
        except pa.ArrowInvalid as error:
            reason = str(error).partition(" in row ")[0]  # Arrow counts within a thread's block.
            raise DataError(
                f"{name}, lines {first} to {first + len(lines) - 1}: {reason.rstrip('.')}. Each "
                "line needs one JSON object, and each key one type of value. Correct the file."
            ) from error
        first += len(lines)


def _convert_file(wanted: set[str], limit: float, task: tuple[StoredFile, str]) -> dict[str, int]:
    """Write a file as Parquet files. Return their numbers of rows, by their paths.

    `task` has the file, and the start of those paths. `wanted` has the names of the columns to
    keep, in lower case, or is empty for all. It stops once it has `limit` rows.
    """
    (file, stem), written = task, dict[str, int]()
    for table in filter(len, _pieces(file)):
        names = [f.name for f in table.schema if "struct<>" not in str(f.type)]  # Parquet has none.
        if wanted:  # For a misspelt name, the nearest is kept, to be suggested later.
            spellings = [clean(name).lower() for name in names]
            absent = wanted.difference(spellings)
            kept = wanted.union(*(difflib.get_close_matches(n, spellings, 1) for n in absent))
            names = [name for name in names if clean(name).lower() in kept] or names[:1]
        target = f"{stem}-{len(written)}.parquet"
        write_columns({name: plain(table[name]) for name in names}, target)
        written[target] = len(table)
        if (limit := limit - len(table)) <= 0:
            break
    return written


def _convert(manifest: Manifest, options: ReadOptions, limit: float, folder: str) -> list[Any]:
    """Convert a table into `folder`, and return the name of each piece with its place.

    The place is the number of its file in the manifest, and that of its first row in that file.
    """
    names = [*(options.columns or ()), *kept_columns(options)]
    names += manifest.condition.columns if manifest.condition else []
    wanted = {clean(name).lower() for name in names} if options.columns else set()
    files = manifest.stored_files(manifest.format, options.trusts_marks)
    tasks = ((file, f"{folder}/{number}") for number, file in enumerate(files))
    make_folder(folder, parents=True)
    convert, pieces = functools.partial(_convert_file, wanted, limit), []
    done = map_with_fallback(options.map_on_workers, convert, tasks)
    for number, written in enumerate(tracked(done, "Converting", len(files), "files")):
        first_row = 0
        for path, n_rows in written.items():
            pieces.append([path.rpartition("/")[2], number, first_row])
            first_row += n_rows
        if (limit := limit - first_row) <= 0:
            break
    if not pieces:
        raise EmptyInputError(f"{manifest} has no rows.")
    return pieces


def as_parquet(manifest: Manifest, options: ReadOptions, limit: float) -> tuple[Copy, Manifest]:
    """Return an up-to-date copy of the table, and the manifest of the copy's Parquet files.

    The copy has at least `limit` of the chosen rows, or all of them.
    """
    condition = manifest.condition
    convert = functools.partial(_convert, manifest, options, math.inf if condition else limit)
    copy, pieces = find_or_convert(manifest, options, convert)
    paths = [f"{copy.location}/{name}" for name, _, _ in pieces]
    own, sources = Manifest.of_paths(manifest.name, "parquet", paths), manifest.locations
    entries, schema, times = [], pa.schema([]), dict[str, Any]()
    for entry, file, (_, number, row) in zip(own.files, own.stored_files(""), pieces, strict=True):
        partition, origin = manifest.files[number].partition, (sources[number], row)
        entries.append(entry._replace(partition=partition, origin=origin))
        try:
            with file.open() as stream:
                both = [schema, pq.read_schema(stream)]
                if condition and manifest.format == "jsonl":
                    times |= _text_types(stream, both[1], set(condition.columns) - times.keys())
            schema = pa.unify_schemas(both, promote_options="permissive")
        except (pa.ArrowTypeError, pa.ArrowInvalid) as error:
            raise DataError(
                f"{origin[0]}, from row {row} on: {error}. Give the column one type in every row, "
                "or leave it out with `columns`."
            ) from error
    types = dict(zip(schema.names, schema.types, strict=True))
    for key, kind in manifest.partition_types.items():
        types.setdefault(key, pa.type_for_alias(kind))
    # As in a Delta table, a piece may lack a column, or have it in a narrower type.
    columns = tuple(TableColumn(name, kind, None, (name,)) for name, kind in types.items())
    own = replace(own, files=tuple(entries), snapshot=Snapshot(0, columns))
    return copy, replace(own, condition=condition and replace(condition, times=times))


def _text_types(stream: Any, schema: Any, names: set[str]) -> Iterator[tuple[str, Any]]:
    """Yield each name whose column in a piece is text, with the type of time it holds, or text."""
    texts = [field.name for field in schema if is_text(field.type)]
    for name in names:
        if (own := spelling_in(schema.names, name)) in texts:
            yield name, type_of_text(plain(pq.read_table(stream, columns=[own])[0]), TIME_TYPES)
