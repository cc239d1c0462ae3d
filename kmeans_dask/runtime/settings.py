"""The library's keys in Dask's configuration."""

import dask
from dask.utils import parse_bytes

from kmeans_dask.devices import DEVICES
from kmeans_dask.devices.interface import Device
from kmeans_dask.errors import SettingError


def current_device() -> Device:
    name = dask.config.get("kmeans-dask.device", next(iter(DEVICES)))
    if name not in DEVICES:
        raise SettingError(f"kmeans-dask.device must be one of {list(DEVICES)}, not {name!r}.")
    return DEVICES[name]


def memory_limit() -> int | None:
    limit = dask.config.get("kmeans-dask.memory-limit", None)
    return parse_bytes(limit) if limit else None
