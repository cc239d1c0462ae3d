"""Validation failures in the words of the job file.

Job files and `--set` flags, merged and validated into one `Job` with absolute paths.

Keys of a job that cannot have an effect beside its other keys. The estimators name their own.
"""

import difflib
import os
import reprlib
import typing
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from kmeans_dask import defaults
from kmeans_dask.errors import SettingError
from kmeans_dask.io.filesystems import absolute, is_path
from kmeans_dask.io.manifest import Manifest
from kmeans_pipeline.config.documents import (
    Document,
    Key,
    KeyLocation,
    dotted,
    read_file,
    read_setting,
    to_text,
)
from kmeans_pipeline.config.schema import Checked, Job
from kmeans_pipeline.errors import JobError

_MOST_SHOWN = 5


def keys_of(section: type[BaseModel] = Job, above: tuple[str, ...] = ()) -> Iterator[Any]:
    """Every (key, field, whether it is a section) of the schema."""
    for name, field in section.model_fields.items():
        optional = typing.get_origin(field.annotation) is not dict
        options = (field.annotation, *(typing.get_args(field.annotation) if optional else ()))
        inner = [o for o in options if isinstance(o, type) and issubclass(o, BaseModel)]
        yield (*above, name), field, bool(inner)
        if inner:
            yield from keys_of(inner[0], (*above, name))


def key_of(problem: Any, values: Any) -> Key:
    """The problem's place in the job, without the names that pydantic gives to a union's arms."""
    key: list[str | int] = []
    for part in problem["loc"]:
        listed = isinstance(values, list) and isinstance(part, int)
        if listed or (isinstance(values, dict) and part in values):
            key.append(part)
            values = values[part]
        elif problem["type"] == "missing":
            key.append(part)
    return tuple(key)


def _suggestion(key: Key) -> str:
    known = [name for name, _, _ in keys_of()]
    beside = [name[-1] for name in known if name[:-1] == key[:-1]] or ["min", "max"]
    word = str(key[-1])
    elsewhere = [dotted(name) for name in known if name[-1] == word.rpartition(".")[2]]
    alias = {"k": "model.n_clusters", "random_state": "seed"}.get(word)
    close = elsewhere or difflib.get_close_matches(word.lower(), beside, 1) or [alias]
    return f"Did you mean {close[0]}?" if close[0] else f"The keys here are {', '.join(beside)}."


def _describe(key: Key, problems: list[Any]) -> str:
    kind, name = problems[0]["type"], dotted(key) or "the job"
    if kind == "extra_forbidden":
        return f"unknown key {name}. {_suggestion(key)}"
    if kind == "missing":
        return f"{name} is required. Add it."
    if key == ("version",):
        return (
            f"version is {problems[0]['input']!r}, and this release reads 1. Upgrade kmeans-dask."
        )
    if problems[0]["loc"][-1:] == ("[key]",):
        close = difflib.get_close_matches(str(key[-1]), typing.get_args(Checked), 1, 0)
        return f"there is no check {key[-1]}. Did you mean {close[0]}?"
    given = reprlib.repr(problems[0]["input"])
    if kind == "value_error":
        reason = str(problems[0]["ctx"]["error"])
        return f"{name} {reason}, not {given}." if reason.startswith("should") else f"{reason}."
    if kind == "model_type":
        return f"{name} should hold indented keys, not {given}."
    wanted = dict.fromkeys(p["msg"].partition(" should ")[2] or p["msg"] for p in problems)
    choices = ", or ".join(wanted).replace("' or '", "', '").replace(", or be ", ", or ")
    return f"{name} should {choices}, not {given}."


def explain(problems: list[Any], document: Document) -> str:
    by_key: dict[Key, list[Any]] = {}
    for problem in problems:
        by_key.setdefault(key_of(problem, document.values), []).append(problem)
    # A mistyped key also makes the right one missing, and a bad item also fails its whole list.
    mistyped = any(problem["type"] == "extra_forbidden" for problem in problems)
    parents = {key[:n] for key in by_key for n in range(len(key))}
    lines = [
        f"{document.where(key)}: {_describe(key, found)}"
        for key, found in by_key.items()
        if key not in parents and not (mistyped and found[0]["type"] == "missing")
    ]
    more = [f"…and {len(lines) - _MOST_SHOWN} more."] if len(lines) > _MOST_SHOWN else []
    return "\n".join(lines[:_MOST_SHOWN] + more)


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
    start = KeyLocation(str(files[0]), files[0].absolute().parent)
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
    origin = KeyLocation("The command line", Path.cwd())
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


def idle_keys(job: Job, manifest: Manifest) -> Iterator[str]:
    """A warning for each. A key at its default is not one, since a resolved job lists them all."""
    model, given = job.model, job.input
    if model.algorithm != "minibatch" and model.batch_size != defaults.BATCH_SIZE:
        yield "model.batch_size has no effect without algorithm: minibatch. Leave it out."
    if model.init == "previous" and model.previous == "none":
        yield "model.init: previous has no effect with previous: none, so the start is `auto`."
    has_no_chunks = manifest.format != "zarr"
    may_name_a_store = given.weights or job.evaluate.reference
    if given.absent_chunks == "fill" and has_no_chunks and not may_name_a_store:
        yield "input.absent_chunks has no effect on an input that is not Zarr. Leave it out."
    if job.compute.spill == "none" and job.compute.spill_limit:
        yield "compute.spill_limit has no effect with spill: none. Leave it out."
