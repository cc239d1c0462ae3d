"""Nested dicts, lists, numbers, text and arrays, as one Zarr group."""

from typing import Any

import numpy as np

from kmeans_dask.data.stores.confirmed import ConfirmedArray
from kmeans_dask.data.writers.groups import create_array, new_group, open_group
from kmeans_dask.errors import FormatError
from kmeans_dask.locations import Location


def save_tree(location: Location, kind: str, tree: dict[str, Any]) -> None:
    """Arrays become members of the group, and the rest its attribute `content`."""
    with new_group(location, kind) as group:

        def store(value: Any, name: str) -> Any:
            if isinstance(value, np.ndarray):
                create_array(group, name, value.shape, value.dtype, value.shape)[...] = value
                return {"$array": name}
            if isinstance(value, dict):
                return {key: store(v, f"{name}.{key}".lstrip(".")) for key, v in value.items()}
            if isinstance(value, list | tuple):
                return [store(item, f"{name}.{i}") for i, item in enumerate(value)]
            value = value.item() if isinstance(value, np.generic) else value
            unwritable = isinstance(value, float) and not np.isfinite(value)
            return {"$float": repr(value)} if unwritable else value

        group.update_attributes({"content": store(tree, "")})


def load_tree(location: Location, kind: str) -> dict[str, Any]:
    group = open_group(location, kind)

    def fetch(value: Any) -> Any:
        if isinstance(value, list):
            return [fetch(item) for item in value]
        if not isinstance(value, dict):
            return value
        if "$array" in value:
            stored = ConfirmedArray(group[value["$array"]], trust_marks=False)
            if stored.inventory.first_absent:
                raise ValueError(f"the array {value['$array']} has lost its data")
            return np.asarray(stored.read(tuple(slice(0, side) for side in stored.array.shape)))
        if "$float" in value:
            return float(value["$float"])
        return {key: fetch(item) for key, item in value.items()}

    try:
        return fetch(group.attrs["content"])
    except (KeyError, ValueError, RuntimeError) as error:
        raise FormatError(f"{location} is damaged ({error}). Restore it from a copy.") from error
