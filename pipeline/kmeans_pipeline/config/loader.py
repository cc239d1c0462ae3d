"""Reads job files and `--set` flags, and merges them into one validated `Job` with absolute paths.

Reading YAML gives plain Python values, and records the file and line of each key. It also fills in
`${NAME}` from the environment, and refuses duplicate keys, URLs that hold secrets, and aliases that
expand without bound. Pydantic's errors are reworded, so each names the file, the line and the key.
"""

import difflib
import io
import json
import os
import re
import reprlib
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import UTC, date, datetime
from pathlib import Path
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

from pydantic import BaseModel, ValidationError
from ruamel.yaml import YAML, MappingNode, ScalarNode, SequenceNode
from ruamel.yaml.error import YAMLError

from kmeans_dask import defaults
from kmeans_dask.errors import SettingError
from kmeans_dask.io.filesystems import absolute, is_path, refuse_secrets
from kmeans_dask.io.manifest import Manifest
from kmeans_pipeline.config.schema import LAYOUT_KEYS, Checked, Job
from kmeans_pipeline.errors import JobError

#: The path to a value in a job, such as ("input", "columns", 0).
Key = tuple[str | int, ...]

#: Limits that are far above any real job. They stop a data file or an alias loop early.
_MAX_BYTES, _MAX_DEPTH = 2**20, 12
#: Matches `${NAME}` and `${NAME:-default}`. The groups are the extra `$` of the escape `$${NAME}`,
#: the name, and the default.
_VARIABLE = re.compile(r"\$(\$?)\{([^}]*?)(?::-([^}]*))?\}")
#: Keys that hold a table's column names, and keys that hold its cells. Such text may look like a
#: URL with a secret, but is never opened as one.
_COLUMN_KEYS = {"columns", "log", "one_hot", "column_weights", "carry", "examples", "keep"}
_CELL_KEYS = {"null_values", "where"}
#: The YAML tags of scalars that become numbers, booleans or None, and of those that stay text.
_TYPED_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("int", "float", "bool", "null")}
_TEXT_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("str", "timestamp", "value", "merge")}


class KeyLocation(NamedTuple):
    """The place where a key of a job was given."""

    where: str  #: The place as an error message names it, such as "job.yaml, line 3".
    folder: Path  #: The folder from which a relative path in the key's value starts.
    text: str | None = None  #: A scalar value as it was typed, so that `007` can stay text.
    variables: tuple[str, ...] = ()  #: The environment variables that the value refers to.


class Document(NamedTuple):
    """The values of a job before validation, with the place where each key was given."""

    values: dict[str, Any]
    origins: dict[Key, KeyLocation]

    def where(self, key: Key) -> str:
        """Return where `key` was given, such as "job.yaml, line 3", for an error message.

        If that is not recorded, use the place of a key inside it, or else that of its parent.
        """
        inside = (origin for other, origin in self.origins.items() if other[: len(key)] == key)
        origin = self.origins.get(key) or next(inside, None)
        return origin.where if origin else self.where(key[:-1])

    def put(self, key: Key, value: Any) -> None:
        """Set the value of `key`. Its parent mapping or list must exist."""
        parent: Any = self.values
        for name in key[:-1]:
            parent = parent[name]
        parent[key[-1]] = value


def _merged(base: Any, override: Any) -> Any:
    """Return `base` with `override` on top. Mappings merge by key, and other values replace."""
    if not (isinstance(base, dict) and isinstance(override, dict)):
        return override
    return base | {key: _merged(base.get(key), value) for key, value in override.items()}


def read_file(path: Path) -> Document:
    """Read one job file. Relative paths in it start from the file's own folder."""
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise JobError(f"Cannot read the job file {path}: {error.strerror}.") from error
    if len(data) > _MAX_BYTES:
        raise JobError(f"{path} is over 1 MiB, the limit for a job file. Is it a data file?")
    document = _parse(data, str(path), path.absolute().parent)
    if not isinstance(document.values, dict):
        raise JobError(f"{path} should hold keys and values, such as `input:` and `model:`.")
    return document


def read_setting(setting: str) -> Document:
    """Read one `--set a.b=value`. The value is YAML, and paths start from the working folder."""
    name, equals, text = setting.partition("=")
    key = tuple(name.strip().split("."))
    _refuse_secrets(name + equals, (), "--set")
    if not equals or not all(key):
        raise JobError(f"--set {setting} should look like --set model.n_clusters=8.")
    return _parse(text, f"--set {name}", Path.cwd(), key)


def _read_values(values: Any, source_name: str, root: Key = ()) -> Document:
    """Read Python values as if they were in a file: a whole job, or the value of the key `root`."""

    def plain(value: Any) -> Any:
        if isinstance(value, Mapping):
            return dict(value)
        if isinstance(value, os.PathLike | date):
            return str(value)
        if hasattr(value, "tolist") or isinstance(value, range):
            return list(value) if isinstance(value, range) else value.tolist()
        raise TypeError(f"it has a {type(value).__name__}")

    try:
        text = json.dumps(values, default=plain, ensure_ascii=False)
    except (TypeError, ValueError) as error:
        raise JobError(f"{source_name} should hold plain values, as YAML does: {error}.") from None
    return _parse(text, source_name, Path.cwd(), root)


def _parse(source: bytes | str, source_name: str, folder: Path, root: Key = ()) -> Document:
    """Parse YAML text into a `Document`.

    `source` is a whole job file or, if `root` is given, only the value of that key. `source_name`
    names it in errors, and relative paths in it start from `folder`.

    It walks ruamel.yaml's nodes, because that library's own loaders expand aliases without limit.
    """
    yaml = YAML(typ="safe", pure=True)
    origins = {root: KeyLocation(source_name, folder)}
    values_left = 10_000 + len(source)  # Without aliases, each value takes at least one byte.

    def place_of(mark: Any) -> str:
        has_lines = mark and isinstance(source, bytes)
        return f"{source_name}, line {mark.line + 1}" if has_lines else source_name

    def value_of(node: Any, key: Key, depth: int) -> Any:
        nonlocal values_left
        values_left -= 1
        where = place_of(node.start_mark)
        if values_left < 0 or depth > _MAX_DEPTH:
            raise JobError(f"{where}: aliases or nesting expand too far. Write the values out.")
        if isinstance(node, SequenceNode):
            return [value_of(item, (*key, i), depth + 1) for i, item in enumerate(node.value)]
        if isinstance(node, MappingNode):
            return mapping_of(node, key, depth)
        text = _VARIABLE.sub(lambda match: _from_environment(match, where), node.value)
        _refuse_secrets(text, key, where)
        names = (name for escape, name, _ in _VARIABLE.findall(node.value) if not escape)
        origins[key] = KeyLocation(where, folder, text, tuple(names))
        return _typed_scalar(yaml, node, text, where)

    def mapping_of(node: MappingNode, key: Key, depth: int) -> dict[str, Any]:
        values: dict[str, Any] = {}
        lines: dict[str, int] = {}
        # YAML's merge key `<<` is read first, so that the mapping's own keys override it.
        for name_node, item in sorted(node.value, key=lambda pair: pair[0].value != "<<"):
            name, where = name_node.value, place_of(name_node.start_mark)
            if not isinstance(name, str):
                raise JobError(f"{where}: a key should be a plain word.")
            _refuse_secrets(name, key, where)
            if name in lines:
                problem = f"duplicate key {dotted((*key, name))}, first given on line {lines[name]}"
                raise JobError(f"{where}: {problem}. Keep one.")
            lines[name] = name_node.start_mark.line + 1
            if name == "<<" and isinstance(item, MappingNode):
                values |= value_of(item, key, depth + 1)
            else:
                origins[*key, name] = KeyLocation(where, folder)
                values[name] = value_of(item, (*key, name), depth + 1)
        return values

    try:
        top = yaml.compose(io.BytesIO(source) if isinstance(source, bytes) else source)
    except YAMLError as error:
        problem = getattr(error, "problem", None) or "it is not UTF-8 text; save it as UTF-8"
        problem += "; indent with spaces, not tabs" if "'\\t'" in problem else ""
        where = place_of(getattr(error, "problem_mark", None))
        raise JobError(f"{where}: not valid YAML: {problem}.") from error
    except RecursionError as error:
        raise JobError(f"{source_name} is nested too deeply to be a job.") from error
    value: Any = None if top is None else value_of(top, root, 0)
    for name in reversed(root):
        value = {name: value}
    return Document(value, origins)


def _typed_scalar(yaml: YAML, node: ScalarNode, text: str, where: str) -> Any:
    """Convert a YAML scalar to a number, a boolean, None or a string.

    `text` is the value of `node` with its environment variables already filled in. `where` names
    its place in errors.
    """
    tag = str(node.tag)
    if text != node.value and not node.style:  # An unquoted `${K}` takes the type of its value.
        tag = str(yaml.resolver.resolve(ScalarNode, text, (True, False)))
    if tag in _TEXT_TAGS:
        return text
    if tag not in _TYPED_TAGS:
        raise JobError(f"{where}: a job does not support the YAML tag {tag}. Remove it.")
    try:
        return yaml.constructor.construct_object(ScalarNode(tag, text))
    except (ValueError, KeyError):
        return text


def _refuse_secrets(text: str, key: Key, where: str) -> None:
    """Raise if `text` holds a URL with a secret, before a validation message can repeat it.

    Text under a `key` that lists a table's columns or cells is not checked. `where` names the place
    of the text in the error.
    """
    try:
        if (_COLUMN_KEYS | _CELL_KEYS).isdisjoint(key):
            refuse_secrets(text)
    except SettingError as error:
        raise JobError(f"{where}: {error}") from None


def _from_environment(match: re.Match[str], where: str) -> str:
    """Return the text that replaces one `${NAME}`, `${NAME:-default}` or `$${NAME}`.

    The last form is an escape, and gives the literal `${NAME}`. A variable that is unset or empty
    and has no default raises JobError, which names the place `where`.
    """
    is_escaped, name, default = match.groups()
    if (value := match[0][1:] if is_escaped else os.environ.get(name) or default) is None:
        remedy = f"Set it, or give a default as ${{{name}:-value}}."
        raise JobError(f"{where}: the environment variable {name} is not set. {remedy}")
    return value


def dotted(key: Key) -> str:
    """Return a key as messages write it, such as `input.columns[0]`."""
    return "".join(f"[{name}]" if isinstance(name, int) else f".{name}" for name in key)[1:]


def to_text(values: dict[str, Any]) -> str:
    """Return YAML that `read_file` reads back as `values`. Any `${NAME}` in them is escaped."""

    def escaped(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: escaped(item) for key, item in value.items()}
        if isinstance(value, list):
            return [escaped(item) for item in value]
        return re.sub(r"\$\{[^}]*\}", r"$\g<0>", value) if isinstance(value, str) else value

    return dump_yaml(escaped(values))


def dump_yaml(values: dict[str, Any], version: tuple[int, int] | None = None) -> str:
    """Return `values` as YAML, without folding long lines. A `version` is declared at its top."""
    yaml, out = YAML(), io.StringIO()
    yaml.width, yaml.version = 4096, version
    yaml.dump(values, out)
    return out.getvalue()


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
        _read_values(source, "The job") if isinstance(source, Mapping) else read_file(Path(source))
        for source in sources
    ]
    if isinstance(overrides, Mapping):
        for name, given in overrides.items():
            layers.append(_read_values(given, "overrides", tuple(str(name).split("."))))
    else:
        layers += map(read_setting, [overrides] if isinstance(overrides, str) else overrides)
    first_file = layers[0].origins[()]
    name = "job" if isinstance(sources[0], Mapping) else Path(sources[0]).stem
    base = {"name": name, "input": {}, "model": {}, "output": {"path": "runs"}}
    document = Document(base, {("output", "path"): first_file})
    sections = [key[0] for key, _, is_section in keys_of() if is_section and len(key) == 1]
    for layer in layers:
        # A section whose keys are all commented out reads as null, and overrides nothing.
        values = {k: v for k, v in layer.values.items() if v is not None or k not in sections}
        document = Document(_merged(document.values, values), document.origins | layer.origins)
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
    return to_text(job.model_dump(exclude_none=True))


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
