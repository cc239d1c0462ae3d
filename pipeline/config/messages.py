"""Validation failures in the words of the job file."""

import difflib
import reprlib
import typing
from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel

from pipeline.config.documents import Document, Key, dotted
from pipeline.config.schema import Checked, Job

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
