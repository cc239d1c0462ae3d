"""Whole chunks of a Zarr array on disk, decoded straight into their place.

A streamed fit spends most of its time reading. Zarr takes each chunk through two `bytes` objects,
and on a Dask worker their page faults cost more than the decompression does.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numcodecs
import numpy as np
import zarr

from kmeans_dask.data.source import Region, region_shape
from kmeans_dask.data.stores.chunk_grid import is_rectilinear
from kmeans_dask.data.stores.lengths import is_whole_blosc
from kmeans_dask.exact.arrays import Array, ceil_div

#: The chains of codecs that Zarr, xarray and we write by default.
_CHAINS = {(*first, *last) for first in ((), ("zstd",), ("blosc",)) for last in ((), ("crc32c",))}
#: A codec does not say how much it wrote. It wrote too little if this is still at the end.
_UNWRITTEN = np.frombuffer(bytes.fromhex("9b1fe7c35a0d48b6"), np.uint8)


@dataclass(frozen=True)
class ChunkFiles:
    array: Any
    codecs: list[Any]

    @classmethod
    def of(cls, array: Any) -> "ChunkFiles | None":
        """None unless the array is in a folder, with native numbers in C order."""
        metadata, store = array.metadata.to_dict(), array.store
        if type(store) is not zarr.storage.LocalStore or array.dtype.kind not in "iuf":
            return None
        if not array.ndim or not array.size or is_rectilinear(array):
            return None
        if metadata["zarr_format"] == 2:
            plain = metadata["order"] == "C" and not array.filters and array.dtype.isnative
            names = tuple(codec.codec_id for codec in array.compressors)
        else:
            first, *rest = metadata["codecs"]
            little = first.get("configuration", {}).get("endian") != "big" and np.little_endian
            plain = first["name"] == "bytes" and little and array.dtype.isnative
            names = tuple(codec["name"] for codec in rest)
        if not plain or names not in _CHAINS or metadata.get("storage_transformers"):
            return None
        return cls(array, [numcodecs.get_codec({"id": name}) for name in names])

    def read(self, region: Region, is_unchanged: Callable[[str], bool] = bool) -> Array | None:
        """None unless the region is a sound run of chunks along the first axis. Zarr then knows."""
        unit, shape = self.array.chunks, region_shape(region)
        corner, offsets = np.divmod([side.start for side in region], unit)
        if offsets.any() or np.greater(shape, unit)[1:].any():
            return None
        out = np.empty((ceil_div(shape[0], unit[0]), *unit), self.array.dtype)
        for i, chunk in enumerate(out):
            key = self.array.metadata.encode_chunk_key((corner[0] + i, *corner[1:]))
            try:
                self._decode(Path(self.array.store.root, self.array.path, key), chunk)
            except (OSError, ValueError, RuntimeError, IndexError):
                return None
            if not is_unchanged(key):
                return None
        return out.reshape(-1, *unit[1:])[tuple(map(slice, shape))]

    def _decode(self, file: Path, chunk: Array) -> None:
        raw = chunk.reshape(-1).view(np.uint8)
        if not self.codecs:
            with file.open("rb", buffering=0) as stream:
                whole = stream.readinto(raw.data) == len(raw) and not stream.read(1)
        else:
            data, end = np.fromfile(file, np.uint8), raw[-len(_UNWRITTEN) :]
            end[:] = _UNWRITTEN[: len(end)]
            for codec in self.codecs[:0:-1]:
                data = codec.decode(data)
            if self.codecs[0].codec_id == "blosc" and not is_whole_blosc(np.asarray(data)):
                raise ValueError(f"{file} is cut short.")
            self.codecs[0].decode(data, raw)
            whole = (end != _UNWRITTEN[: len(end)]).any()
        if not whole:
            raise ValueError(f"{file} does not hold one whole chunk.")
