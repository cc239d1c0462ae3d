"""Whether stored bytes are whole, where their decoder would not notice that they are not."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from kmeans_dask.exact.arrays import Array, ceil_div

#: Where Blosc's header gives the length of the whole.
_BLOSC_LENGTH = slice(12, 16)
#: In a shard's index, the offset of a chunk that is not stored.
_NOT_STORED = 2**64 - 1


def is_whole_blosc(data: Array) -> bool:
    """Blosc trusts its header, and reads past the end of what it is given."""
    length = int.from_bytes(data[_BLOSC_LENGTH].tobytes(), "little")
    return _BLOSC_LENGTH.stop <= length <= len(data)


@dataclass(frozen=True)
class LengthCheck:
    """For the files of one array."""

    is_blosc: bool = False
    #: Entries of a shard's index, if it comes first. One that comes last is lost with the end.
    index_entries: int = 0

    @classmethod
    def of(cls, array: Any, file_shape: tuple[int, ...]) -> "LengthCheck":
        metadata = array.metadata.to_dict()
        if metadata["zarr_format"] == 2:
            return cls(any(codec.codec_id == "blosc" for codec in array.compressors))
        last = metadata["codecs"][-1]
        settings = last.get("configuration", {})
        if settings.get("index_location") != "start":
            return cls(last["name"] in ("blosc", "numcodecs.blosc"))
        is_regular = metadata["chunk_grid"]["name"] == "regular"
        counts = map(ceil_div, file_shape, settings["chunk_shape"])
        return cls(index_entries=math.prod(counts) if is_regular else 0)

    def passes(self, data: Array) -> bool:
        """Zarr takes an empty shard, or one's empty tail, for fill values."""
        if self.is_blosc:
            return is_whole_blosc(data)
        index_bytes = 16 * self.index_entries
        if len(data) <= index_bytes:
            return False
        index = np.frombuffer(data[:index_bytes].tobytes(), "<u8").reshape(-1, 2)
        stored = index[index[:, 0] != _NOT_STORED]
        return bool((stored.sum(axis=1) <= len(data)).all())
