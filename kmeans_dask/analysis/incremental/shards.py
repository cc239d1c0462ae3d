"""What is kept of each labelled file: a folder in a cache, which serves one release only."""

import io
import json
import re
import zipfile
from typing import Any, NamedTuple

import numpy as np

from kmeans_dask.algorithms.lowest import Entries
from kmeans_dask.algorithms.profile import Profile
from kmeans_dask.algorithms.sampling import Sample
from kmeans_dask.analysis.incremental.samples import Kept
from kmeans_dask.analysis.incremental.tallies import Stage, Tallies
from kmeans_dask.analysis.scores import Spreads
from kmeans_dask.data.listing import list_all, names_in
from kmeans_dask.data.versions import FORMAT_VERSION
from kmeans_dask.exact.moments import Magnitudes, Moments
from kmeans_dask.exact.sums import ExactSum
from kmeans_dask.locations import filesystem
from kmeans_dask.locations.writing import remove_folder

#: A shard's name is a digest of its file, the model and the settings.
NAME = re.compile(r"file-[0-9a-f]{24}")
#: In a shard's folder. The record is written last.
RESULTS, COLUMNS, _RECORD = "results.parquet", "columns.parquet", "record.npz"


class Layout(NamedTuple):
    """What describes a file's rows."""

    dtype: str
    feature_names: list[str] | None
    chose_columns: bool  #: Whether those are its own, and not an earlier file's.
    masked: bool
    roles: list[str]  #: Those of `Dataset.sources`.
    id_name: str | None
    carried: list[str]
    former_types: list[str | None]  #: Of the ids and of the carried columns.


class Shard(NamedTuple):
    n_rows: int
    first_row: int  #: In the whole input, when it was labelled.
    layout: Layout
    tallies: Tallies
    kept: Kept


_RECORDS = (Shard, Layout, Tallies, Stage, Kept, Sample, Entries, Spreads, Profile)
_TYPES = {kind.__name__: kind for kind in (*_RECORDS, Moments, Magnitudes, ExactSum)}


def save_shard(folder: str, shard: Shard) -> None:
    """Its many small arrays share one member, since each member takes long to open."""
    blob = bytearray()

    def plain(value: Any) -> Any:
        if isinstance(value, np.ndarray | np.generic):
            blob.extend(bytes(-len(blob) % 8))
            start = len(blob)
            blob.extend(value.tobytes())
            return {"array": [value.shape, value.dtype.str, start]}
        if type(value).__name__ in _TYPES:
            fields = (
                value if isinstance(value, tuple) else map(vars(value).get, value.__match_args__)
            )
            return {type(value).__name__: list(map(plain, fields))}
        return list(map(plain, value)) if isinstance(value, list) else value

    record = {"format": FORMAT_VERSION, "sizes": _sizes_in(folder), "shard": plain(shard)}
    out, (fs, path) = io.BytesIO(), filesystem(folder)
    text = np.frombuffer(json.dumps(record).encode(), np.uint8)
    np.savez(out, record=text, blob=np.frombuffer(blob, np.uint8))
    fs.pipe_file(f"{path}/{_RECORD}", out.getvalue())


def load_shard(folder: str) -> Shard | None:
    """None unless it is whole."""
    fs, path = filesystem(folder)
    try:
        with np.load(io.BytesIO(fs.cat_file(f"{path}/{_RECORD}"))) as archive:
            record, blob = json.loads(archive["record"].tobytes()), archive["blob"]
    except (FileNotFoundError, zipfile.BadZipFile, ValueError, EOFError, KeyError):
        return None

    def restored(value: Any) -> Any:
        if not isinstance(value, dict):
            return list(map(restored, value)) if isinstance(value, list) else value
        [(kind, fields)] = value.items()
        if kind == "array":
            shape, dtype, start = fields
            return np.ndarray(shape, dtype, blob, start).copy()
        return _TYPES[kind](*map(restored, fields))

    return restored(record["shard"]) if record["sizes"] == _sizes_in(folder) else None


def remove_others(cache: str, folders: list[str]) -> None:
    fs, path = filesystem(cache)
    wanted = {folder.rpartition("/")[2] for folder in folders}
    for name in filter(NAME.fullmatch, names_in(fs, path) - wanted):
        remove_folder(f"{cache}/{name}")


def _sizes_in(folder: str) -> dict[str, int | None]:
    return {name: file.size for name, file in list_all(folder).files.items() if name != _RECORD}
