"""Which of a group's arrays are likeliest to be the points."""

import re
from typing import Any, NamedTuple

from kmeans_dask.data.stores.conventions import dims_of

#: The attributes by which the CF conventions mark classes and bit fields.
_FLAGS = ("flag_values", "flag_masks", "flag_meanings")
#: Words in the names of Sentinel's, Landsat's and home-made class masks.
_MASK_WORDS = {
    *("mask", "fmask", "scl", "qa", "qa60", "flag", "flags", "label", "labels"),
    *("class", "classes", "classification", "landcover"),
}


class Suggestion(NamedTuple):
    settings: dict[str, object]
    reason: str


def likeliest(group: Any, candidates: dict[str, Any]) -> Suggestion:
    is_anndata = group.attrs.get("encoding-type") == "anndata" or any(
        name == "X" or name.startswith("obsm/") for name in candidates
    )
    if not candidates:
        return Suggestion({}, "")
    chosen = _in_anndata(candidates) if is_anndata else _in_raster(candidates)
    taken = chosen.settings.get("columns") or [chosen.settings.get("array")]
    assert isinstance(taken, list)
    others = [f"{name} {array.shape}" for name, array in candidates.items() if name not in taken]
    listed = f" The other arrays are {', '.join(others)}." if others else ""
    return chosen._replace(reason=chosen.reason + listed)


def _in_anndata(candidates: dict[str, Any]) -> Suggestion:
    if "X" in candidates:
        return Suggestion({"array": "X"}, "X is where AnnData keeps its data.")
    # The others have a row for each variable, or a column for each observation.
    by_row = {n: a for n, a in candidates.items() if n.startswith(("obsm/", "layers/"))}
    if not by_row:
        return Suggestion({}, "")
    name = max(by_row, key=lambda name: (name == "obsm/X_pca", by_row[name].size))
    return Suggestion({"array": name}, f"There is no dense X, so {name} stands for it.")


def _in_raster(candidates: dict[str, Any]) -> Suggestion:
    measured = {n: a for n, a in candidates.items() if not _is_mask(n, a)} or candidates
    masks = [name for name in candidates if name not in measured]
    note = (
        f" Left out as a class mask, by name, type or flags: {', '.join(masks)}." if masks else ""
    )
    largest = max(measured, key=lambda name: measured[name].size)
    dims = dims_of(measured[largest])
    alike = [name for name, array in measured.items() if dims and dims_of(array) == dims]
    if alike[1:]:
        return Suggestion({"columns": alike}, f"These variables share the dimensions {dims}.{note}")
    return Suggestion({"array": largest}, f"{largest} is the largest array.{note}")


def _is_mask(name: str, array: Any) -> bool:
    is_boolean = array.dtype.kind == "b" or array.attrs.get("dtype") == "bool"
    is_named = not _MASK_WORDS.isdisjoint(re.findall("[a-z0-9]+", name.lower()))
    return is_boolean or is_named or any(flag in array.attrs for flag in _FLAGS)
