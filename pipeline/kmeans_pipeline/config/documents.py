"""YAML text as plain values that remember where they came from."""

import io
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError
from ruamel.yaml.nodes import MappingNode, ScalarNode, SequenceNode

from kmeans_dask.errors import SettingError
from kmeans_dask.io.filesystems import refuse_secrets
from kmeans_pipeline.errors import JobError

Key = tuple[str | int, ...]

MOST_BYTES = 2**20
_MOST_DEPTH = 12
_REFERENCE = re.compile(r"\$(\$?)\{([^}]*)\}")
#: Keys that list a table's own text, which may look like a URL and is never opened as one.
_TABLE_TEXT = {"columns", "null_values", "log", "one_hot", "column_weights", "carry"}
_TYPED = {f"tag:yaml.org,2002:{name}" for name in ("int", "float", "bool", "null")}
_TEXT = {f"tag:yaml.org,2002:{name}" for name in ("str", "timestamp", "value", "merge")}


@dataclass(frozen=True)
class KeyLocation:
    where: str  #: For messages.
    folder: Path  #: Where a relative path starts.
    text: str | None = None  #: A scalar as it was typed, for keys that want `007` as text.


@dataclass
class Document:
    values: dict[str, Any] = field(default_factory=dict)
    origins: dict[Key, KeyLocation] = field(default_factory=dict)

    def overlay(self, other: "Document") -> None:
        """Mappings merge key by key. Anything else is replaced whole."""
        _merge(self.values, other.values)
        self.origins.update(other.origins)

    def where(self, key: Key) -> str:
        """The place of the key, or else of a key inside it, or else of the key around it."""
        inside = (origin for other, origin in self.origins.items() if other[: len(key)] == key)
        origin = self.origins.get(key) or next(inside, None)
        return origin.where if origin else self.where(key[:-1])

    def put(self, key: Key, value: Any) -> None:
        holder: Any = self.values
        for part in key[:-1]:
            holder = holder[part]
        holder[key[-1]] = value


def _merge(base: dict[str, Any], over: dict[str, Any]) -> None:
    for key, value in over.items():
        if isinstance(value, dict) and isinstance(base.get(key), dict):
            _merge(base[key], value)
        else:
            base[key] = value


def read_file(path: Path) -> Document:
    try:
        with path.open("rb") as file:
            data = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise JobError(f"Cannot read the job file {path}: {error.strerror}.") from error
    if len(data) > MOST_BYTES:
        raise JobError(f"{path} is over 1 MiB, the limit for a job file. Is it the data?")
    builder = _Builder(str(path), path.absolute().parent, len(data), numbered=True)
    values = builder.build(data, ())
    if not isinstance(values, dict):
        raise JobError(f"{path} should hold keys and values, such as `input:` and `model:`.")
    return Document(values, builder.origins)


def read_setting(setting: str) -> Document:
    """One `--set a.b=value`. The value is YAML, and a path starts at the working folder."""
    name, equals, text = setting.partition("=")
    key = tuple(name.strip().split("."))
    _check_for_secrets(name + equals, (), "--set")
    if not equals or not all(key):
        raise JobError(f"--set {setting} should look like --set model.n_clusters=8.")
    builder = _Builder(f"--set {name}", Path.cwd(), len(text), numbered=False)
    value = builder.build(text, key)
    for part in reversed(key):
        value = {part: value}
    return Document(value, builder.origins)


class _Builder:
    def __init__(self, name: str, folder: Path, size: int, numbered: bool) -> None:
        self.name, self.folder, self.numbered = name, folder, numbered
        self.origins: dict[Key, KeyLocation] = {}
        self.budget = 10_000 + size  # Without aliases, each value takes a byte or more.
        self.yaml = YAML(typ="safe", pure=True)

    def at(self, mark: Any) -> str:
        return f"{self.name}, line {mark.line + 1}" if self.numbered and mark else self.name

    def build(self, text: str | bytes, key: Key) -> Any:
        try:
            node = self.yaml.compose(io.BytesIO(text) if isinstance(text, bytes) else text)
        except YAMLError as error:
            problem = getattr(error, "problem", None) or "it is not UTF-8 text; save it as UTF-8"
            problem += "; indent with spaces, not tabs" if "'\\t'" in problem else ""
            where = self.at(getattr(error, "problem_mark", None))
            raise JobError(f"{where}: not valid YAML: {problem}.") from error
        except RecursionError as error:
            raise JobError(f"{self.name} is nested too deeply to be a job.") from error
        self.origins[key] = KeyLocation(self.name, self.folder)
        return None if node is None else self.value(node, key, 0)

    def value(self, node: Any, key: Key, depth: int) -> Any:
        self.budget -= 1
        if self.budget < 0 or depth > _MOST_DEPTH:
            raise JobError(
                f"{self.at(node.start_mark)}: aliases or nesting expand too far. "
                "Write the values out."
            )
        if isinstance(node, ScalarNode):
            return self.scalar(node, key)
        if isinstance(node, SequenceNode):
            return [self.value(item, (*key, i), depth + 1) for i, item in enumerate(node.value)]
        return self.mapping(node, key, depth)

    def mapping(self, node: MappingNode, key: Key, depth: int) -> dict[str, Any]:
        values: dict[str, Any] = {}
        lines: dict[str, int] = {}
        for name_node, item in sorted(node.value, key=lambda pair: pair[0].value != "<<"):
            name, where = name_node.value, self.at(name_node.start_mark)
            if not isinstance(name, str):
                raise JobError(f"{where}: a key should be a plain word.")
            _check_for_secrets(name, key, where)
            if name in lines:
                raise JobError(
                    f"{where}: duplicate key {dotted((*key, name))}, first given on line "
                    f"{lines[name]}. Keep one."
                )
            lines[name] = name_node.start_mark.line + 1
            if name == "<<" and isinstance(item, MappingNode):
                values |= self.value(item, key, depth + 1)
            else:
                self.origins[*key, name] = KeyLocation(where, self.folder)
                values[name] = self.value(item, (*key, name), depth + 1)
        return values

    def scalar(self, node: ScalarNode, key: Key) -> Any:
        where = self.at(node.start_mark)
        text = _REFERENCE.sub(lambda match: _from_environment(match, where), node.value)
        _check_for_secrets(text, key, where)
        self.origins[key] = KeyLocation(where, self.folder, text)
        tag = str(node.tag)
        if text != node.value and not node.style:
            tag = str(self.yaml.resolver.resolve(ScalarNode, text, (True, False)))
        if tag in _TEXT:
            return text
        try:
            if tag in _TYPED:
                return self.yaml.constructor.construct_object(ScalarNode(tag, text))
        except (ValueError, KeyError):
            return text
        raise JobError(f"{where}: the tag {tag} has no meaning in a job. Remove it.")


def _check_for_secrets(text: str, key: Key, where: str) -> None:
    """It comes before validation, whose messages repeat the values."""
    try:
        if _TABLE_TEXT.isdisjoint(key):
            refuse_secrets(text)
    except SettingError as error:
        raise JobError(f"{where}: {error}") from None


def _from_environment(match: re.Match[str], where: str) -> str:
    if match[1]:
        return match[0][1:]
    name, has_default, default = match[2].partition(":-")
    if os.environ.get(name) or has_default:
        return os.environ.get(name) or default
    raise JobError(
        f"{where}: the environment variable {name} is not set. Set it, or give a default as "
        f"${{{name}:-value}}."
    )


def dotted(key: Key) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in key)[1:]


def to_text(values: dict[str, Any]) -> str:
    """YAML that reads back as `values`."""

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


def variables_in(text: str) -> list[str]:
    """The environment variables that a job's text refers to."""
    return [found[2].partition(":-")[0] for found in _REFERENCE.finditer(text) if not found[1]]
