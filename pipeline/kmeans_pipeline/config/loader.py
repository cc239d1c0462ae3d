"""Merges job files and `--set` flags into one validated `Job` whose paths are absolute.

Pydantic's errors are reworded here, so that each names the file, the line and the key.
"""

import difflib
import os
import reprlib
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from zoneinfo import ZoneInfo

from pydantic import BaseModel, ValidationError

from kmeans_dask import defaults
from kmeans_dask.errors import SettingError
from kmeans_dask.io.filesystems import absolute, is_path
from kmeans_dask.io.manifest import Manifest
from kmeans_pipeline.config import documents
from kmeans_pipeline.config.documents import Document, Key, KeyLocation, dotted
from kmeans_pipeline.config.schema import LAYOUT_KEYS, Checked, Job
from kmeans_pipeline.errors import JobError

#: The keys that can hold a path. Each has a test that tells a path from a column name or a keyword.
_PATH_KEYS: dict[tuple[str, ...], Callable[[str], bool]] = {
    ("input", "path"): bool,
    ("output", "path"): bool,
    ("output", "metrics_file"): bool,
    ("model", "path"): bool,
    ("model", "previous"): lambda text: text not in ("latest", "none"),
    ("curate", "exclude", "near"): bool,
    ("input", "weights"): is_path,
    ("evaluate", "reference"): is_path,
    ("compute", "spill"): lambda text: text not in ("auto", "none"),
}
#: The section of each key that a command's flag sets, unless that section is `input`.
_SECTION_OF_FLAG = {"scheduler": "compute", "reference": "evaluate"}
_SECTION_OF_FLAG |= dict.fromkeys(("export", "carry", *LAYOUT_KEYS), "output")
#: The most validation errors that one message lists, so that it stays easy to read.
_MAX_ERRORS_SHOWN = 5


#: A job file, or its content.
JobSource = str | os.PathLike[str] | Mapping[str, Any]


def load_job(
    sources: JobSource | Sequence[JobSource], overrides: Mapping[str, Any] | Sequence[str] = ()
) -> Job:
    """Read and merge job files or dicts, and return the validated job with absolute paths.

    Later sources override earlier ones, and `overrides` override them all. Those are values by
    their dotted keys, or the `KEY=VALUE` of `--set` flags. Raise JobError if the job is not valid.
    """
    if isinstance(sources, str | os.PathLike | Mapping):
        sources = [sources]
    if not sources:
        raise JobError("No job is given. Give a job file, or its content as a dict.")
    layers = [
        documents.read_values(source, "The job")
        if isinstance(source, Mapping)
        else documents.read_file(Path(source))
        for source in sources
    ]
    if isinstance(overrides, Mapping):
        for name, given in overrides.items():
            layers.append(documents.read_values(given, "overrides", tuple(str(name).split("."))))
    else:
        settings = [overrides] if isinstance(overrides, str) else overrides
        layers += map(documents.read_setting, settings)
    first_file = layers[0].origins[()]
    name = "job" if isinstance(sources[0], Mapping) else Path(sources[0]).stem
    base = {"name": name, "input": {}, "model": {}, "output": {"path": "runs"}}
    document = Document(base, {("output", "path"): first_file})
    sections = [key[0] for key, _, is_section in keys_of() if is_section and len(key) == 1]
    for layer in layers:
        # A section whose keys are all commented out reads as null, and overrides nothing.
        values = {k: v for k, v in layer.values.items() if v is not None or k not in sections}
        document = document.overlaid(Document(values, layer.origins))
    document.origins[()] = first_file
    job = _validate(document)
    for key, holds_a_path in _PATH_KEYS.items():
        value: Any = job
        for name in key:
            value = getattr(value, name, None)
        if isinstance(value, list):
            document.put(key, [_absolute_path(text, key, document) for text in value])
        elif value and holds_a_path(value):
            document.put(key, _absolute_path(value, key, document))
    if job.input.uses_date and not job.date:
        zone = job.schedule.timezone if job.schedule else "UTC"
        now = datetime.now(UTC if zone == "UTC" else ZoneInfo(zone))
        document.put(("date",), now.date().isoformat())
    job = _validate(document)
    written_paths = {
        ("output", "path"): f"{job.output.path}/{job.name}",
        ("output", "metrics_file"): job.output.metrics_file,
        ("compute", "spill"): job.compute.spill,
    }
    for key, path in written_paths.items():
        if f"{path}/".startswith(tuple(f"{own}/" for own in job.input.paths)):
            where, name = document.where(key), dotted(key)
            raise JobError(f"{where}: {name} lies inside input.path. Choose another folder.")
    return job


def job_from(flags: dict[str, Any], **values: Any) -> Job:
    """Return the validated job with these `values`, which need not include a `model`.

    Each of a command's `flags` sets the key that has its name.
    """
    for name, value in flags.items():
        home = _SECTION_OF_FLAG.get(name, "input")
        section = values if name == "date" else values.setdefault(home, {})
        section[name] = value
    origin = KeyLocation("The command line", Path.cwd())
    return _validate(Document({"model": {"n_clusters": 1}} | values, {(): origin}))


def job_text(job: Job) -> str:
    """Return the job as YAML, with every default written out. That file runs from any folder."""
    return documents.to_text(job.model_dump(exclude_none=True))


def keys_of(section: type[BaseModel] = Job, parent: tuple[str, ...] = ()) -> Iterator[Any]:
    """Yield every key that a job may have, as (key, pydantic field, whether it is a section).

    A key is a tuple, such as ("input", "path"). `section` and its key `parent` are for the
    recursion into nested sections.
    """
    for name, field in section.model_fields.items():
        is_dict = typing.get_origin(field.annotation) is dict
        types = (field.annotation, *(() if is_dict else typing.get_args(field.annotation)))
        inner = [kind for kind in types if isinstance(kind, type) and issubclass(kind, BaseModel)]
        yield (*parent, name), field, bool(inner)
        if inner:
            yield from keys_of(inner[0], (*parent, name))


def unused_key_warnings(job: Job, manifest: Manifest) -> Iterator[str]:
    """Yield a warning for each key of the job that has no effect, given the job's other keys.

    A key with its default value gets no warning, because a run's saved job.yaml lists every key.
    The estimators warn about their own settings.
    """
    model = job.model
    if model.algorithm != "minibatch" and model.batch_size != defaults.BATCH_SIZE:
        yield "model.batch_size has no effect without algorithm: minibatch. Leave it out."
    if model.init == "previous" and model.previous == "none":
        yield "model.init: previous has no effect with previous: none. The fit uses init: auto."
    if job.date and not job.input.uses_date:
        yield "date has no effect unless input.where uses $date. Leave it out."
    may_read_zarr = manifest.format == "zarr" or job.input.weights or job.evaluate.reference
    if job.input.absent_chunks == "fill" and not may_read_zarr:
        yield "input.absent_chunks has no effect on an input that is not Zarr. Leave it out."
    if job.compute.spill == "none" and job.compute.spill_limit:
        yield "compute.spill_limit has no effect with spill: none. Leave it out."


def _absolute_path(text: str, key: Key, document: Document) -> str:
    """Return the path `text` as an absolute path or URL.

    A relative path starts from the folder of the job file that gave `key`, or from the working
    folder if `--set` gave it.
    """
    try:
        if "://" in text:
            return absolute(text)
        folder = document.origins[key].folder.resolve()
        return absolute(os.path.normpath(folder / Path(text).expanduser()))
    except (SettingError, ValueError, RuntimeError) as error:
        raise JobError(f"{document.where(key)}: {error}") from None


def _validate(document: Document, is_retry: bool = False) -> Job:
    """Return the document as a `Job`, or raise JobError with the place of each mistake.

    Where a key needs text but YAML read a number or a boolean, `document` is corrected in place.
    """
    try:
        return Job.model_validate(document.values)
    except ValidationError as error:
        problems = error.errors()
    if is_retry:
        raise JobError(_explain(problems, document))
    # YAML reads `name: 2024` as a number. Where the schema wants text, retry with the typed text.
    for problem in problems:
        origin = document.origins.get(key := _key_of(problem, document.values))
        wants_text = problem["type"] == "string_type" and problem["input"] is not None
        if wants_text and origin and origin.text:
            document.put(key, origin.text)
    return _validate(document, is_retry=True)


def _key_of(problem: Any, values: Any) -> Key:
    """Return the job key of a pydantic error, without the names that pydantic adds for unions.

    `values` are the job's values that failed validation.
    """
    key: list[str | int] = []
    for name in problem["loc"]:
        is_list_item = isinstance(values, list) and isinstance(name, int)
        if is_list_item or (isinstance(values, dict) and name in values):
            key.append(name)
            values = values[name]
        elif problem["type"] == "missing":
            key.append(name)
    return tuple(key)


def _explain(problems: list[Any], document: Document) -> str:
    """Return the error message for pydantic's errors, with one line for each wrong key."""
    by_key: dict[Key, list[Any]] = {}
    for problem in problems:
        by_key.setdefault(_key_of(problem, document.values), []).append(problem)
    # Leave out errors that follow from others: a mistyped key also makes the right key missing,
    # and a wrong item also makes its whole list wrong.
    has_unknown_key = any(problem["type"] == "extra_forbidden" for problem in problems)
    parents = {key[:n] for key in by_key for n in range(len(key))}
    lines = [
        f"{document.where(key)}: {_describe(key, found)}"
        for key, found in by_key.items()
        if key not in parents and not (has_unknown_key and found[0]["type"] == "missing")
    ]
    if len(lines) > _MAX_ERRORS_SHOWN:
        lines[_MAX_ERRORS_SHOWN:] = [f"…and {len(lines) - _MAX_ERRORS_SHOWN} more."]
    return "\n".join(lines)


def _describe(key: Key, problems: list[Any]) -> str:
    """Return a sentence on what is wrong with one key. A union type gives several `problems`."""
    first, name = problems[0], dotted(key) or "the job"
    if first["type"] == "extra_forbidden":
        return f"unknown key {name}. {_hint_for_unknown(key)}"
    if first["type"] == "missing":
        return f"{name} is required. Add it."
    if key == ("version",):
        return f"version is {first['input']!r}, and this release reads 1. Upgrade kmeans-dask."
    if first["loc"][-1:] == ("[key]",):
        close = difflib.get_close_matches(str(key[-1]), typing.get_args(Checked), 1, 0)
        return f"there is no check {key[-1]}. Did you mean {close[0]}?"
    may_be_secret = key[:2] == ("compute", "cluster") and key[2:] != ("kind",)
    given = "what is given" if may_be_secret else reprlib.repr(first["input"])
    if first["type"] == "value_error":
        reason = str(first["ctx"]["error"])
        return f"{name} {reason}, not {given}." if reason.startswith("should") else f"{reason}."
    if first["type"] == "model_type":
        return f"{name} should hold indented keys, not {given}."
    wanted = dict.fromkeys(p["msg"].partition(" should ")[2] or p["msg"] for p in problems)
    choices = ", or ".join(wanted).replace("' or '", "', '").replace(", or be ", ", or ")
    return f"{name} should {choices}, not {given}."


def _hint_for_unknown(key: Key) -> str:
    """Return a sentence that names the key that was probably meant, or lists the valid keys."""
    known = [name for name, _, _ in keys_of()]
    siblings = [name[-1] for name in known if name[:-1] == key[:-1]] or ["min", "max"]
    word = str(key[-1])
    elsewhere = [dotted(name) for name in known if name[-1] == word.rpartition(".")[2]]
    alias = {"k": "model.n_clusters", "random_state": "seed"}.get(word)
    meant = (elsewhere or difflib.get_close_matches(word.lower(), siblings, 1) or [alias])[0]
    return f"Did you mean {meant}?" if meant else f"The keys here are {', '.join(siblings)}."
