"""The library's keys in Dask's configuration."""

import os
from pathlib import Path
from typing import NamedTuple

import dask
from dask.utils import parse_bytes

from kmeans_dask import defaults
from kmeans_dask.devices import DEVICES, SPARSE_DEVICES
from kmeans_dask.devices.interface import Device
from kmeans_dask.errors import SettingError
from kmeans_dask.locations import is_url, refuse_secrets


def current_device(is_sparse: bool = False) -> Device:
    name = dask.config.get("kmeans-dask.device", next(iter(DEVICES)))
    devices, rows = (SPARSE_DEVICES, " for sparse rows") if is_sparse else (DEVICES, "")
    if name not in devices:
        raise SettingError(
            f"kmeans-dask.device must be one of {list(devices)}{rows}, not {name!r}."
        )
    return devices[name]


def memory_limit() -> int | None:
    return _size("kmeans-dask.memory-limit") or None


class SpillSettings(NamedTuple):
    is_allowed: bool
    folder: str | None = None  #: None for each process's own.
    limit: int | None = None  #: In each process.


def spill() -> SpillSettings:
    where = dask.config.get("kmeans-dask.spill", defaults.SPILL)
    limit = _size("kmeans-dask.spill-limit")
    # Dask reads the word "none" in an environment variable as None.
    if where in (None, False, "none") or limit == 0:
        return SpillSettings(is_allowed=False)
    refuse_secrets(str(where))
    if not where or not isinstance(where, str | os.PathLike) or is_url(os.fspath(where)):
        raise SettingError(
            f"kmeans-dask.spill must be auto, none or a folder on each worker, not {where!r}."
        )
    folder = None if where == "auto" else str(Path(where).expanduser().absolute())
    return SpillSettings(True, folder, limit)


def _size(key: str) -> int | None:
    if (value := dask.config.get(key, None)) is None:
        return None
    try:
        n_bytes = parse_bytes(value)
    except (AttributeError, ValueError):
        n_bytes = -1
    if n_bytes < 0:
        raise SettingError(f"{key} must be a size such as 4GB, not {value!r}.")
    return n_bytes
