"""Reads and writes the YAML of jobs.

Reading gives plain Python values, and records the file and line of each key for error messages. It
also fills in `${NAME}` from the environment, and refuses duplicate keys, URLs that hold secrets,
and aliases that expand without bound.
"""

import datetime
import io
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError
from ruamel.yaml.nodes import MappingNode, ScalarNode, SequenceNode

from kmeans_dask.errors import SettingError
from kmeans_dask.io.filesystems import refuse_secrets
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

    def overlaid(self, other: "Document") -> "Document":
        """Return a copy with `other` on top. Mappings merge by key, and other values replace."""
        return Document(_merged(self.values, other.values), self.origins | other.origins)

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


def read_values(values: Any, source_name: str, root: Key = ()) -> Document:
    """Read Python values as if they were in a file: a whole job, or the value of the key `root`."""

    def plain(value: Any) -> Any:
        if isinstance(value, Mapping):
            return dict(value)
        if isinstance(value, os.PathLike | datetime.date):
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

    yaml, out = YAML(typ="rt"), io.StringIO()
    yaml.width = 4096
    yaml.dump(escaped(values), out)
    return out.getvalue()
