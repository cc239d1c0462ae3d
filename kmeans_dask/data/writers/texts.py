"""Ids as a Zarr array of text, and the way back to their types."""

from typing import Any

import numcodecs
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from zarr.buffer import default_buffer_prototype
from zarr.core.sync import sync

from kmeans_dask.data.tables.cells import plain

_WHOLE = {"TINYINT": "int8", "SMALLINT": "int16", "INTEGER": "int32", "BIGINT": "int64"}
#: By the names that an array of ids keeps in its attribute `type`.
SQL_TYPES = {name: pa.type_for_alias(alias) for name, alias in _WHOLE.items()}
SQL_TYPES |= {f"U{name}": pa.type_for_alias(f"u{alias}") for name, alias in _WHOLE.items()}
SQL_TYPES |= {"DATE": pa.date32(), "TIMESTAMP": pa.timestamp("us"), "DOUBLE": pa.float64()}
SQL_TYPES |= {"TIMESTAMP_NS": pa.timestamp("ns"), "TIMESTAMP_MS": pa.timestamp("ms")}


def sql_type_of(kind: Any) -> str:
    return next((name for name, known in SQL_TYPES.items() if known == kind), "VARCHAR")


def as_stored_text(ids: Any) -> Any:
    """A missing one is empty."""
    if pa.types.is_nested(ids.type) or "binary" in str(plain(ids).type):
        from kmeans_dask.data.tables.database import connect

        with connect() as database:  # It knows how to print them all, UUIDs too.
            ids = pa.table(database.from_arrow(pa.table({"id": ids})).select("id::VARCHAR"))[0]
    return plain(ids).cast(pa.string()).fill_null("")


def write_texts(array: Any, number: int, texts: Any) -> None:
    """One chunk of an array from `create_array`. Zarr itself would make an object of each text.

    The codec vlen-utf8 gives the count, and then each text after its length in bytes.
    """
    [size] = array.chunks
    texts = pa.concat_arrays([*texts.chunks, pa.repeat("", size - len(texts))]).cast(pa.binary())
    lengths = pa.py_buffer(pc.binary_length(texts).to_numpy().astype("<u4"))
    prefixes = pa.Array.from_buffers(pa.binary(4), size, [None, lengths]).cast(pa.binary())
    entries = pc.binary_join_element_wise(prefixes, texts, b"")
    n_bytes = np.frombuffer(entries.buffers()[1], np.int32)[size]
    data = b"".join([size.to_bytes(4, "little"), entries.buffers()[2][:n_bytes]])
    data = numcodecs.CRC32C(location="end").encode(numcodecs.Blosc("lz4").encode(data))
    key = array.store_path / array.metadata.encode_chunk_key((number,))
    sync(key.set(default_buffer_prototype().buffer.from_bytes(bytes(data))))
