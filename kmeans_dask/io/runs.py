"""Finds the run, and its model, that a job's folder or a run's folder stands for."""

import contextlib
import json
import re
from typing import Any, NamedTuple

from kmeans_dask.errors import FormatError
from kmeans_dask.io.filesystems import Location, absolute, filesystem

#: The name of a run's folder: its start time, and then its fingerprint.
RUN_NAME = re.compile(r"\d{8}T\d{6}Z-[0-9a-f]{12}")


def read_json(fs: Any, path: str) -> dict[str, Any]:
    """Return the JSON object in a file, or an empty dict if the file is missing or damaged."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError, ValueError):
        return found if isinstance(found := json.loads(fs.cat_file(path)), dict) else {}
    return {}


class RunFolder(NamedTuple):
    """A run's folder, with the content of its manifest.json."""

    location: str
    manifest: dict[str, Any]


def run_in(folder: str) -> RunFolder | None:
    """Return the run in a folder, or None if the folder has no manifest from kmeans-dask."""
    manifest = read_json(*filesystem(f"{folder}/manifest.json"))
    return RunFolder(folder, manifest) if manifest.get("tool") == "kmeans-dask" else None


def published_run(job_folder: str) -> RunFolder | None:
    """Return a job's published run, or None if there is none or its folder has been removed."""
    fs, path = filesystem(job_folder)
    name, damaged_file = str(read_json(fs, f"{path}/latest.json").get("run")), "latest.json"
    if RUN_NAME.fullmatch(name):
        run = run_in(f"{job_folder}/{name}")
        if run or not (fs.exists(f"{path}/{name}") and fs.ls(f"{path}/{name}")):
            return run
        damaged_file = f"{name}/manifest.json"
    elif not fs.exists(f"{path}/latest.json"):
        return None
    raise FormatError(
        f"{job_folder}/{damaged_file} is damaged. Restore it from a copy, or remove "
        "latest.json to give the clusters new numbers."
    )


def run_at(location: Location) -> RunFolder | None:
    """Return the run in a run's folder, or the published run of a job's folder, or else None."""
    return run_in(absolute(location)) or published_run(absolute(location))


def find_model(location: Location) -> str:
    """Return a model's path, given that path itself, a run's folder or a job's folder."""
    return f"{run.location}/model.zarr" if (run := run_at(location)) else absolute(location)
