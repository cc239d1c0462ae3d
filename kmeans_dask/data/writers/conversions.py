"""The Zarr copy through which a table is read."""

import hashlib
import json
import re

from kmeans_dask import __version__
from kmeans_dask.data.copies import Copy
from kmeans_dask.data.request import Request
from kmeans_dask.data.stores.nodes import IDS
from kmeans_dask.data.tables.files import Dialect
from kmeans_dask.data.tables.listing import Snapshot
from kmeans_dask.data.writers.groups import is_group_of, names_in, new_group, open_group
from kmeans_dask.data.writers.ingest import CONVERTED_TABLE, Conversion
from kmeans_dask.locations import Location, absolute, filesystem

#: A copy, and the drafts of one that a kill may leave.
_COPIES = re.compile(r"\.?input-[0-9a-f]{12}\.zarr(\.[0-9a-f]{8}\.partial(\.old)?)?")
#: The attribute in which a copy keeps the digest of what it was made from.
_ORIGIN = "kmeans_dask_origin"


def converted(table: Location, request: Request) -> Copy:
    """A copy in `request.convert_in` is used for as long as it is true, and replaces older ones."""
    snapshot = Snapshot.take([table], request.fingerprint == "content")
    roles = ({} if request.id_column is None else {IDS: request.id_column}) | request.named
    dialect = Dialect(**request.dialect)
    conversion = Conversion(snapshot, request.columns, roles, dialect, request.listener)
    origin = _origin_of(conversion)
    if request.convert_in is not None:
        copy = Copy(f"{absolute(request.convert_in)}/input-{origin[:12]}.zarr")
        if _is_whole_copy(copy.location, origin):
            request.listener.notice("The table has not changed since it was converted.")
            return copy
    if request.convert_in is not None and request.keep_copy:
        _remove_copies(request.convert_in)
    else:
        copy = Copy.temporary()
    with new_group(copy.location, CONVERTED_TABLE) as group:
        conversion.fill(group)
        group.update_attributes({_ORIGIN: origin})
    return copy


def _origin_of(conversion: Conversion) -> str:
    snapshot = conversion.snapshot
    settings = [conversion.columns, conversion.roles, vars(conversion.dialect)]
    origin = [snapshot.files, snapshot.content or snapshot.stamp, settings, __version__]
    return hashlib.sha256(json.dumps(origin, sort_keys=True).encode()).hexdigest()


def _is_whole_copy(location: str, origin: str) -> bool:
    if not is_group_of(location, CONVERTED_TABLE):
        return False
    group = open_group(location, CONVERTED_TABLE)
    if group.attrs.get(_ORIGIN) != origin:
        return False
    return all(array.nchunks_initialized == array.nchunks for array in group.array_values())


def _remove_copies(folder: str) -> None:
    fs, path = filesystem(folder)
    for name in filter(_COPIES.fullmatch, names_in(fs, path) if fs.exists(path) else ()):
        fs.rm(f"{path}/{name}", recursive=True)
