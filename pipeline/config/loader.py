"""Job files and `--set` flags, merged and validated into one `Job` with absolute paths."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from kmeans_dask.errors import SettingError
from kmeans_dask.locations import absolute, is_path
from pipeline.config.documents import Document, Key, Origin, read_file, read_setting, to_text
from pipeline.config.messages import explain, key_of, keys_of
from pipeline.config.schema import Job
from pipeline.errors import JobError

#: The keys that hold paths, and how each tells a path from a name or a word.
_PATHS: dict[tuple[str, str], Callable[[str], bool]] = {
    ("input", "path"): bool,
    ("output", "path"): bool,
    ("output", "metrics_file"): bool,
    ("model", "path"): bool,
    ("model", "previous"): lambda text: text not in ("latest", "none"),
    ("input", "weights"): is_path,
    ("evaluate", "reference"): is_path,
    ("compute", "spill"): lambda text: text not in ("auto", "none"),
}


def load_job(files: Sequence[Path], settings: Sequence[str] = ()) -> Job:
    start = Origin(str(files[0]), files[0].absolute().parent)
    document = Document(
        {"name": files[0].stem, "input": {}, "model": {}, "output": {"path": "runs"}},
        {("output", "path"): start},
    )
    sections = [key[0] for key, _, is_section in keys_of() if is_section and len(key) == 1]
    for part in [*map(read_file, files), *map(read_setting, settings)]:
        # A section whose keys are all commented out reads as null.
        part.values = {k: v for k, v in part.values.items() if v is not None or k not in sections}
        document.overlay(part)
    document.origins[()] = start
    job = _validated(document)
    for key, holds_a_path in _PATHS.items():
        text = getattr(getattr(job, key[0]), key[1])
        if text and holds_a_path(text):
            document.put(key, _resolved(text, key, document))
    job = _validated(document)
    written = {
        ("output", "path"): f"{job.output.path}/{job.name}",
        ("output", "metrics_file"): job.output.metrics_file,
        ("compute", "spill"): job.compute.spill,
    }
    for key, folder in written.items():
        if f"{folder}/".startswith(f"{job.input.path}/"):
            where, name = document.where(key), ".".join(key)
            raise JobError(f"{where}: {name} lies inside input.path. Choose another folder.")
    return job


def job_from(values: dict[str, Any]) -> Job:
    """A job that a command's flags describe, for commands that fit nothing."""
    origin = Origin("The command line", Path.cwd())
    return _validated(Document({"model": {"n_clusters": 1}} | values, {(): origin}))


def _resolved(text: str, key: Key, document: Document) -> str:
    try:
        if "://" in text:
            return absolute(text)
        folder = document.origins[key].folder.resolve()
        return absolute(os.path.normpath(folder / Path(text).expanduser()))
    except (SettingError, ValueError, RuntimeError) as error:
        raise JobError(f"{document.where(key)}: {error}") from None


def _validated(document: Document, retry: bool = True) -> Job:
    try:
        return Job.model_validate(document.values)
    except ValidationError as error:
        problems = error.errors()
    # `name: 2024` and `columns: [2023, 2024]` mean text.
    for problem in problems if retry else ():
        key = key_of(problem, document.values)
        origin = document.origins.get(key)
        if (
            problem["type"] == "string_type"
            and origin
            and origin.text
            and problem["input"] is not None
        ):
            document.put(key, origin.text)
    if retry:
        return _validated(document, retry=False)
    raise JobError(explain(problems, document))


def job_text(job: Job) -> str:
    """The job with every value written out. It runs from any folder."""
    return to_text(job.model_dump(exclude_none=True))
