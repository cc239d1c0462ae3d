"""Writing tables as one Zarr group, for `kmeans_dask.ingest`. Workers write the group's chunks."""

import contextlib
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numcodecs
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from zarr.buffer import default_buffer_prototype
from zarr.core.sync import sync

from kmeans_dask.errors import DataError
from kmeans_dask.io import atomic, copies, dataset, joining, resources
from kmeans_dask.io.formats.tables import parquet_files
from kmeans_dask.io.manifest import Manifest
from kmeans_dask.io.options import ReadOptions
from kmeans_dask.io.tables.cells import SQL_TYPES, ids_as_text
from kmeans_dask.io.tables.conversion import convert, open_copy
from kmeans_dask.io.tables.features import choose_features, likely_id
from kmeans_dask.io.tables.parquet import ParquetRows
from kmeans_dask.io.zarr.groups import IDS, POINTS, ROLES
from kmeans_dask.io.zarr.writing import create_array, new_group
from kmeans_dask.progress import tracked

#: The kind of group that `ingest` writes. It is stored, and a group replaces only its own kind.
_GROUP_KIND = "a converted table"
#: The fewest chunks that one task writes, so that the cost of starting a reader is small.
_TASK_CHUNKS = 4
#: The most ids in a chunk. A chunk is encoded and decoded whole: 16 MB if each id has a kilobyte.
_ID_ROWS = 2**14


class Ingested(NamedTuple):
    """What `ingest` wrote.

    Attributes
    ----------
    n_rows : int
        The number of rows in the group.
    columns : list of str
        The names of the table's columns that became the features.
    id_column : str or None
        The `id_column` that was given. Otherwise a column that could serve as one, if there is any.
    """

    n_rows: int
    columns: list[str]
    id_column: str | None


#: One opened table among the inputs of `ingest`, which is consecutive files of one format. By the
#: name of a Zarr array, it has the source of the features, weights or known labels, or the ids.
_Table = dict[str, Any]


def write_store(
    manifests: list[Manifest], path: str, options: ReadOptions, limit: int | None
) -> Ingested:
    """Write the first `limit` rows of the tables, or all rows, as a Zarr group at `path`.

    Text is first converted into a scratch folder beside the group, where workers can reach it.
    """
    scratch = f"{path.rpartition('/')[0]}/{atomic.scratch_name()}"
    with new_group(path, _GROUP_KIND) as group, contextlib.ExitStack() as stack:
        stack.callback(atomic.remove_folder, scratch)
        for manifest in manifests:
            stack.enter_context(manifest.unchanged())
        opened = _open_tables(manifests, scratch, options, limit or math.inf)
        tables, contents = zip(*opened, strict=True)
        n_rows = min(sum(content.n_rows for content in contents), limit or 2**63)
        arrays = _create_arrays(group, tables, n_rows, options)
        least = _TASK_CHUNKS * arrays[POINTS].chunks[0]
        cuts = tables[0][POINTS].task_cuts() if len(tables) == 1 else None
        for side in {array.chunks[0] for array in arrays.values()}:
            alike = {name: array for name, array in arrays.items() if array.chunks[0] == side}
            tasks = resources.task_slices(n_rows, least, cuts, side)
            write = functools.partial(_write_rows, tables, alike)
            done = resources.map_with_fallback(options.map_on_workers, write, tasks)
            list(tracked(done, "Writing the store", len(tasks), "parts"))
    return contents[0]._replace(n_rows=n_rows)


def _open_tables(
    manifests: list[Manifest], scratch: str, options: ReadOptions, limit: float
) -> Iterator[tuple[_Table, Ingested]]:
    """Yield the tables to ingest, each with what it holds, until they have `limit` rows together.

    The first table decides the feature columns. Text is converted into the folder `scratch`.
    """
    for number, manifest in enumerate(manifests):
        folder = f"{scratch}/{number}"
        if manifest.format == "csv":
            features, guess, _ = conversion = convert(manifest, folder, options, limit)
            rows, lookup = open_copy(manifest.name, copies.Copy(folder), conversion, options)
        else:
            lookup = files = parquet_files(manifest, replace(options, convert_in=folder), limit)
            features = choose_features(samples := files.samples(options.null_values), options)
            rows, guess = ParquetRows(files, features, options), likely_id(samples[0], features)
        table: _Table = {POINTS: rows}
        if lookup:
            lookup.null_values = options.null_values
            for role, name in options.named.items():
                table[role] = lookup.numbers(name, role, rows.shape)
            table |= {} if options.id_column is None else {IDS: lookup.column(options.id_column)}
        yield table, Ingested(rows.n_rows, features.names, options.id_column or guess)
        options = replace(options, columns=tuple(features.names))
        if (limit := limit - rows.n_rows) <= 0:
            return


def _create_arrays(
    group: Any, tables: Sequence[_Table], n_rows: int, options: ReadOptions
) -> dict[str, Any]:
    """Create the group's arrays, and return by name those that the workers must fill."""
    sources, roles = [table[POINTS] for table in tables], dict(options.named)
    width, names = sources[0].n_features, sources[0].feature_names
    if any((rows.n_features, rows.feature_names) != (width, names) for rows in sources):
        raise DataError(f"The files of {sources[0].name} hold vectors of different lengths.")

    def create(name: str, dtype: Any, attributes: Any = None, **chunks: int) -> Any:
        """Create an array. `chunks` has a chunk's length along each of its dimensions."""
        shape = tuple(n_rows if dim == "row" else width for dim in chunks)
        described = {"dimension_names": tuple(chunks), "attributes": attributes}
        return create_array(group, name, shape, dtype, tuple(chunks.values()), **described)

    side = min(dataset.most_chunk_rows(width), n_rows)  # A fit then reads each stored chunk whole.
    dtype = np.result_type(np.float32, *(rows.dtype for rows in sources))
    arrays = {POINTS: create(POINTS, dtype, row=side, feature=width)}
    arrays |= {role: create(role, float, row=side) for role in roles}
    if ids := tables[0].get(IDS):
        kind = ""  # The ids of a text table have no type of their own.
        if ids.former_type != "":
            own = ids.reader()(slice(0, 1)).type
            kind = next((name for name, known in SQL_TYPES.items() if known == own), "VARCHAR")
        arrays[IDS] = create(IDS, str, {"type": kind}, row=min(side, _ID_ROWS))
        roles[IDS] = ids.name
    if names:
        create("feature", str, feature=width)[...] = np.array(names, object)
    group.update_attributes({ROLES: {name: role for role, name in roles.items()}})
    return arrays


def _write_rows(tables: Sequence[_Table], arrays: dict[str, Any], rows: slice) -> None:
    """Copy a row range of the joined tables into the Zarr `arrays`, which are given by name.

    The arrays must have equally long chunks, and `rows` must cover whole chunks.
    """
    first = next(iter(arrays.values()))
    if root := getattr(first.store, "root", None):
        root.stat()  # If this worker cannot see the folder, Zarr would make another one.
    side = first.chunks[0]
    starts = [0, *itertools.accumulate(table[POINTS].n_rows for table in tables)]
    # Very wide Parquet is read quickly only in its own blocks, which are longer than a chunk.
    step = max(1, tables[0][POINTS].block_sizes(side)[0][0] // side) * side
    for name, array in arrays.items():
        readers = [table[name].reader() for table in tables]
        for block in resources.slices(rows, step if name == POINTS else side):
            parts = joining.pieces_of(starts, block)
            if name == IDS:
                texts = [ids_as_text(readers[number](own)) for number, own in parts]
                _write_text_chunk(array, block.start // side, texts)
            else:
                pieces = [readers[number]((own,)) for number, own in parts]
                values = np.concatenate(pieces) if pieces[1:] else pieces[0]
                array[block] = values.reshape(-1, *array.shape[1:])


def _write_text_chunk(array: Any, number: int, pieces: list[Any]) -> None:
    """Write Arrow arrays of text as chunk `number` of a Zarr array that `create_array` made.

    The chunk is encoded straight from Arrow's buffers, because Zarr's own encoder would need a
    Python object for each text. Its codec vlen-utf8 stores the number of texts, and then each text
    after its length in bytes.
    """
    [size] = array.chunks
    padding = pa.repeat("", size - sum(map(len, pieces)))
    texts = pa.concat_arrays([*pieces, padding]).cast(pa.binary())
    lengths = pa.py_buffer(pc.binary_length(texts).to_numpy().astype("<u4"))
    prefixes = pa.Array.from_buffers(pa.binary(4), size, [None, lengths]).cast(pa.binary())
    entries = pc.binary_join_element_wise(prefixes, texts, b"")
    n_bytes = np.frombuffer(entries.buffers()[1], np.int32)[size]
    data = b"".join([size.to_bytes(4, "little"), entries.buffers()[2][:n_bytes]])
    data = numcodecs.CRC32C(location="end").encode(numcodecs.Blosc("lz4").encode(data))
    key = array.store_path / array.metadata.encode_chunk_key((number,))
    sync(key.set(default_buffer_prototype().buffer.from_bytes(bytes(data))))
