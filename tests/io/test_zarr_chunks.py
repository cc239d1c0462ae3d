"""The short way to a stored chunk gives what Zarr gives, or leaves the read to Zarr."""

import functools
import itertools

import numcodecs
import numpy as np
import pytest
import zarr
from zarr.codecs import BloscCodec, BytesCodec, Crc32cCodec, GzipCodec, TransposeCodec, ZstdCodec

from kmeans_dask.io.source import regions, regular_blocks
from kmeans_dask.io.zarr.chunks import fast_codecs, read_files
from support import store

VALUES = np.random.default_rng(0).integers(1, 120, (23, 4, 5))
SHORT = [
    {},
    {"compressors": None},
    {"compressors": [Crc32cCodec()]},
    {"compressors": [BloscCodec(), Crc32cCodec()]},
    {"compressors": [ZstdCodec(checksum=True)], "chunk_key_encoding": {"name": "v2"}},
    {"zarr_format": 2},
    {"zarr_format": 2, "compressors": numcodecs.Blosc()},
]
LONG = [
    {"compressors": [GzipCodec()]},
    {"serializer": BytesCodec(endian="big")},
    {"filters": [TransposeCodec(order=(1, 0, 2))]},
    {"shards": (8, 4, 5)},
    {"zarr_format": 2, "order": "F"},
    {"zarr_format": 2, "filters": [numcodecs.Delta("f4")]},
]


def reader_of(path, dtype="f4", chunks=(4, 4, 5), **layout):
    array = zarr.open(store(path, VALUES.astype(dtype), chunks=chunks, **layout))
    codecs = fast_codecs(array)
    return None if codecs is None else functools.partial(read_files, array, codecs)


@pytest.mark.parametrize("layout", SHORT)
def test_whole_chunks_are_read(layout, tmp_path):
    for dtype, chunks in itertools.product(("u1", "f2", "f8"), ((4, 4, 5), (30, 3, 9), (1, 1, 5))):
        read = reader_of(tmp_path / "x.zarr", dtype, chunks, **layout)
        for region in regions(regular_blocks(VALUES.shape, (2 * chunks[0], *chunks[1:]), 1)):
            np.testing.assert_array_equal(read(region), VALUES[region])
    assert read((slice(0, 1), slice(0, 4), slice(0, 5))) is None
    assert read((slice(0, 1), slice(0, 1), slice(1, 5))) is None


@pytest.mark.parametrize("layout", LONG)
def test_other_layouts_are_left_to_zarr(layout, tmp_path):
    assert reader_of(tmp_path / "x.zarr", **layout) is None
    assert reader_of(tmp_path / "x.zarr", ">f4", zarr_format=2) is None


@pytest.mark.parametrize("layout", SHORT[:4])
def test_an_absent_empty_short_or_long_chunk_is_left_to_zarr(layout, tmp_path):
    read, first = reader_of(tmp_path / "x", **layout), (slice(0, 4), slice(0, 4), slice(0, 5))
    chunk = tmp_path / "x/c/0/0/0"
    for rows in (3, 5):
        reader_of(tmp_path / "other", chunks=(rows, 4, 5), **layout)
        (tmp_path / "other/c/0/0/0").replace(chunk)
        assert read(first) is None
    chunk.write_bytes(b"")
    assert read(first) is None
    chunk.unlink()
    assert read(first) is None
