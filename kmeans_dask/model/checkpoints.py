"""A fit's state as bytes: an uncompressed NumPy archive, whose CRCs expose damage."""

import dataclasses
import io
import json
import zipfile
from typing import Any

import numpy as np

from kmeans_dask.data.versions import FORMAT_VERSION, check_version
from kmeans_dask.errors import FormatError
from kmeans_dask.model.progress import Descent, FitState, Origin

_DAMAGE = zipfile.BadZipFile, KeyError, TypeError, ValueError, EOFError, OSError, RuntimeError


def dump_state(state: FitState) -> bytes:
    """A state from `fit(callback=)` as bytes to store, which `load_state` reads."""
    arrays: dict[str, Any] = {"format": FORMAT_VERSION, "start": state.start}
    arrays["best_inertia"] = state.best_inertia
    if state.origin:
        arrays["origin"] = json.dumps(dataclasses.asdict(state.origin))
    for name, descent in (("current", state.current), ("best", state.best)):
        if descent is not None:
            arrays |= {f"{name}.{key}": value for key, value in descent.to_arrays().items()}
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)
    return buffer.getvalue()


def load_state(data: bytes) -> FitState:
    """The state for `fit(resume=)`, from the bytes of `dump_state`. Damage raises `FormatError`."""
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            files = {name.removesuffix(".npy"): archive.read(name) for name in archive.namelist()}
        arrays = {name: np.load(io.BytesIO(raw), allow_pickle=False) for name, raw in files.items()}
        check_version(int(arrays["format"]), "The checkpoint")
        parts: dict[str, dict[str, Any]] = {}
        for name, array in arrays.items():
            owner, _, key = name.rpartition(".")
            parts.setdefault(owner, {})[key] = array
        start = int(arrays["start"])
        best = Descent.from_arrays(parts["best"]) if start else None
        current = Descent.from_arrays(parts["current"])
        origin = Origin(**json.loads(str(arrays["origin"]))) if "origin" in arrays else None
        return FitState(start, current, best, float(arrays["best_inertia"]), origin)
    except FormatError:
        raise
    except _DAMAGE as error:
        raise FormatError(f"The checkpoint is damaged ({error}).") from error
